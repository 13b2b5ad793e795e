"""A pass's logits, and the few numbers of them that go to the host."""

from math import isnan

import torch
from torch import Tensor

from hf_hybrid_spec.engine.runner import Forward
from hf_hybrid_spec.policy.draft import ROOT, Draft, Id, TopK

TOP = 8
_BLOCK = 64


def top_k(logits: Tensor, count: int = TOP) -> tuple[list[int], list[TopK]]:
    """For each row of [rows, vocab]: `argmax`, and the top tokens with a softmax among themselves.

    Looking only inside the blocks with the highest maxima is several times quicker than `topk`
    over the vocabulary. One transfer fetches everything, so a GPU is waited for once.
    A row that holds NaN has no top tokens.
    """
    rows, vocab = logits.shape
    if vocab % _BLOCK:
        logits = torch.nn.functional.pad(logits, (0, -vocab % _BLOCK), value=-torch.inf)
    blocks = logits.reshape(rows, -1, _BLOCK)
    maxima = blocks.amax(2)
    # `topk` breaks ties arbitrarily; `argmax`, like plain decoding, takes the first.
    chosen = torch.cat([maxima.argmax(1, True), maxima.topk(min(count, maxima.shape[1]))[1]], 1)
    near = blocks.gather(1, chosen[:, :, None].expand(-1, -1, _BLOCK))
    best = chosen[:, :1] * _BLOCK + near[:, 0].argmax(1, True)
    values, places = near[:, 1:].flatten(1).topk(count := min(count, vocab))
    tokens = chosen[:, 1:].gather(1, places // _BLOCK) * _BLOCK + places % _BLOCK
    probabilities = values.float().softmax(1).view(torch.int32)
    packed = torch.cat([best.int(), tokens.int(), probabilities], 1).cpu().numpy()
    ids, shares = packed[:, 1 : count + 1].tolist(), packed[:, count + 1 :].view("f4").tolist()
    tops = [
        {} if isnan(p[0]) else dict(zip(t, p, strict=True))
        for t, p in zip(ids, shares, strict=True)
    ]
    return packed[:, 0].tolist(), tops


class TargetLogits:
    """What the target expects after each row's last token (ROOT) and after each drafted node."""

    def __init__(self, forward: Forward, drafts: dict[Id, Draft]) -> None:
        self._forward, self._starts = forward, forward.starts
        self._best, self._tops = top_k(forward.logits)
        self.has_nan = not all(all(self.tops(id, len(own)).values()) for id, own in drafts.items())

    def at(self, id: Id, node: int) -> Tensor:
        return self._forward.at(id, node - ROOT)

    def best(self, id: Id, node: int) -> int:
        return self._best[self._starts[id] + node - ROOT]

    def tops(self, id: Id, nodes: int) -> dict[int, TopK]:
        start = self._starts[id]
        return dict(enumerate(self._tops[start : start + nodes + 1], ROOT))
