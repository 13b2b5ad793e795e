"""A pass's logits, and the few numbers of them that go to the host."""

import torch
from torch import Tensor

from hf_hybrid_spec.policy.draft import ROOT, TopK

TOP = 8
_BLOCK = 64


def likeliest(logits: Tensor, count: int = TOP) -> tuple[list[int], list[TopK]]:
    """For each row of [rows, vocab]: `argmax`, and the top tokens with a softmax among themselves.

    Looking only inside the blocks with the highest maxima is several times quicker than `topk`
    over the vocabulary. One transfer fetches everything, so a GPU is waited for once.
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
    probabilities = values.float().softmax(1).nan_to_num().view(torch.int32)
    packed = torch.cat([best.int(), tokens.int(), probabilities], 1).cpu().numpy()
    ids, shares = packed[:, 1 : count + 1].tolist(), packed[:, count + 1 :].view("f4").tolist()
    return packed[:, 0].tolist(), list(map(dict, map(zip, ids, shares)))


class Verdict:
    """What the target expects after each row's last token (ROOT) and after each drafted node."""

    def __init__(self, rows: list[int], logits: Tensor) -> None:
        self.logits = logits  # [rows, 1 + nodes, vocab]
        self._index = {row: index for index, row in enumerate(rows)}
        self._width = logits.shape[1]
        self._best, self._tops = likeliest(logits.flatten(0, 1))

    def at(self, row: int, node: int) -> Tensor:
        return self.logits[self._index[row], node - ROOT]

    def best(self, row: int, node: int) -> int:
        return self._best[self._index[row] * self._width + node - ROOT]

    def tops(self, row: int, nodes: int) -> dict[int, TopK]:
        start = self._index[row] * self._width
        return dict(enumerate(self._tops[start : start + nodes + 1], ROOT))
