"""A pass's logits, and the few numbers of them that go to the host."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.engine.draws import Draws
from hf_hybrid_spec.engine.runner import Forward
from hf_hybrid_spec.engine.transfer import rows_of
from hf_hybrid_spec.policy.draft import ROOT, Draft, Id, TopK
from hf_hybrid_spec.policy.tops import LAYOUT, PAD, TOP, PackedTops, top_tokens

# Looking only inside the blocks with the highest maxima is several times quicker than `topk` over
# the vocabulary.
_BLOCK, _CPU_BLOCK = 64, 256
_FITS_FLOAT32 = (torch.float32, torch.bfloat16, torch.float16)


class Summary(NamedTuple):
    """What the host needs to know of each row of a pass's logits."""

    best: list[int]  # its `argmax`
    finite: list[bool]  # whether its maximum is; if not, it has no top tokens
    tops: bytes  # packed
    drawn: Sequence[int] = ()  # tokens that were fetched with the rest


def top_k(logits: Tensor, count: int = TOP) -> tuple[list[int], list[TopK]]:
    """For each row of [rows, vocab]: `argmax`, and the top tokens with a softmax among themselves.

    There are at most TOP of those, and none in a row that holds NaN.
    """
    summary = _summarize(logits, count)
    return summary.best, list(PackedTops(summary.tops).values())


def _summarize(logits: Tensor, count: int) -> Summary:
    count = min(count, TOP, logits.shape[1])
    if logits.is_cpu and logits.dtype in _FITS_FLOAT32:
        return _on_cpu(logits.detach().float(), count)
    return _on_device(logits, count)


def _on_cpu(logits: Tensor, count: int) -> Summary:
    """PyTorch's threads read the logits once. The rest is too little to be worth its overhead."""
    values, vocab = logits.numpy(), logits.shape[1]
    block = min(_CPU_BLOCK, vocab)
    maxima = logits.unfold(1, block, block).amax(2).numpy()
    if vocab % block:
        maxima = np.column_stack([maxima, values[:, -(vocab % block) :].max(1)])
    rows, chosen = np.arange(len(values)), maxima.argmax(1)
    starts = np.minimum(chosen * block, vocab - block)  # a short last block borrows lower logits
    best = (starts + logits.unfold(1, block, 1).numpy()[rows, starts].argmax(1)).tolist()
    finite = np.isfinite(maxima[rows, chosen]).tolist()
    return Summary(best, finite, top_tokens(values, maxima, block, count))


def _on_device(logits: Tensor, count: int, drawn: Tensor | None = None) -> Summary:
    """One transfer fetches everything, so a GPU is waited for once."""
    rows, vocab = logits.shape
    count = min(count, vocab)
    if vocab % _BLOCK:
        logits = torch.nn.functional.pad(logits, (0, -vocab % _BLOCK), value=-torch.inf)
    blocks = logits.reshape(rows, -1, _BLOCK)
    maxima = blocks.amax(2)
    # `topk` breaks ties arbitrarily; `argmax`, like plain decoding, takes the first.
    chosen = torch.cat([maxima.argmax(1, True), maxima.topk(min(count, maxima.shape[1]))[1]], 1)
    near = blocks.gather(1, chosen[:, :, None].expand(-1, -1, _BLOCK))
    best = chosen[:, :1] * _BLOCK + near[:, 0].argmax(1, True)
    values, places = near[:, 1:].flatten(1).topk(count)
    tokens = chosen[:, 1:].gather(1, places // _BLOCK) * _BLOCK + places % _BLOCK
    probabilities = values.float().softmax(1).view(torch.int32)
    packed = torch.cat([best.int(), tokens.int(), probabilities], 1).flatten()
    if drawn is not None:
        packed = torch.cat([packed, drawn.to(packed)])
    fetched, rest = np.split(packed.cpu().numpy(), [rows * (1 + 2 * count)])
    fetched = fetched.reshape(rows, -1)
    finite = ~np.isnan(fetched[:, count + 1].view("f4"))
    tops = np.zeros((rows, 2, TOP), np.int32)
    tops[:, 0] = PAD
    tops[finite, :, :count] = fetched[finite, 1:].reshape(-1, 2, count)
    return Summary(fetched[:, 0].tolist(), finite.tolist(), tops.tobytes(), rest.tolist())


class TargetLogits:
    """What the target expects after each row's last token (ROOT) and after each drafted node."""

    def __init__(
        self, forward: Forward, drafts: dict[Id, Draft], draws: Draws | None = None
    ) -> None:
        self._forward, self._starts, self._draws = forward, forward.starts, draws
        if draws is None:
            places, summary = list[int](), _summarize(forward.logits, TOP)
        else:
            places, tokens = draws(forward)
            summary = _on_device(forward.logits, TOP, tokens)
        self._best, finite, self._tops, drawn = summary
        # Places that are only padding do not count.
        self.has_nan = not all(finite) and not all(
            all(finite[self._starts[id] :][: len(draft) + 1]) for id, draft in drafts.items()
        )
        self.drawn_rows = set[Id]()  # whose `best` is their sampler's choice
        if self.has_nan:
            self.keep_draws(0)
        elif draws is not None:
            self.drawn_rows.update(draws.sizes)
            for place, token in zip(places, drawn, strict=True):
                self._best[place] = token

    def keep_draws(self, count: int) -> None:
        """Say how many tokens were emitted, for a row that draws from the global stream."""
        draws, self._draws = self._draws, None
        if draws is not None:
            draws.keep(count)

    def at(self, nodes: Iterable[tuple[Id, int]]) -> Tensor:
        """A copy of the logits after these nodes of the rows' drafts. ROOT is a row's first."""
        places = (self._starts[id] + node - ROOT for id, node in nodes)
        return rows_of(self._forward.logits, places)

    def best(self, id: Id, node: int) -> int:
        return self._best[self._starts[id] + node - ROOT]

    def tops(self, id: Id, nodes: int) -> PackedTops:
        """The likeliest tokens after ROOT and after each of a row's `nodes`."""
        start = self._starts[id]
        return PackedTops(self._tops[start * LAYOUT.size : (start + nodes + 1) * LAYOUT.size])
