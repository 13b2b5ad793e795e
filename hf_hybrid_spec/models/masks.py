"""Attention masks under which each node of a tree sees the cache and its own ancestors."""

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.policy.draft import ROOT, Draft


def first_visible(lengths: list[int], window: int | None) -> int:
    """The earliest column that any row can still attend to."""
    return 0 if window is None else max(min(lengths) - window + 1, 0)


class TreeMasks:
    """Builds additive masks: a boolean one is silently wrong under eager attention.

    A 4D mask replaces the model's own, so the padding and the sliding window are built in.
    """

    def __init__(self, attention_mask: Tensor | None, dtype: torch.dtype, device: torch.device):
        self._dtype, self._device = dtype, device
        self._hidden: np.ndarray | None = None  # [rows, prompt columns]
        if attention_mask is not None and not attention_mask.all():
            self._hidden = (attention_mask == 0).cpu().numpy()

    @property
    def padded(self) -> bool:
        return self._hidden is not None

    def select(self, rows: list[int]) -> None:
        if self._hidden is not None:
            self._hidden = self._hidden[rows]

    def build(self, feeds: list[Draft], lengths: list[int], window: int | None) -> Tensor:
        """[rows, 1, nodes, columns], over the columns from `first_visible` to the pass's end."""
        width = max(map(len, feeds))
        start, end = first_visible(lengths, window), max(lengths) + width
        # Every node sees the columns before `first`, so only the rest is worked out.
        first = start if window is not None or self.padded else min(lengths)
        hidden = np.ones((len(feeds), width, end - first), bool)
        for row, (feed, length) in enumerate(zip(feeds, lengths, strict=True)):
            cached, nodes = hidden[row, :, : length - first], hidden[row, :, length - first :]
            cached[:] = False
            for node, parent in enumerate(feed.parents + [ROOT] * (width - len(feed))):
                if parent != ROOT:
                    nodes[node] = nodes[parent]
                nodes[node, node] = False
            if self._hidden is not None:
                padding = self._hidden[row, first:]
                cached[:, : len(padding)] = padding
            if window is not None:
                own = length + np.array(feed.depths() + [0] * (width - len(feed)))
                columns = np.concatenate([np.arange(first, length), own])
                hidden[row, :, : len(columns)] |= own[:, None] - columns >= window
        shape = (len(feeds), 1, width, end - start)
        mask = torch.zeros(shape, dtype=self._dtype, device=self._device)
        hide = torch.from_numpy(hidden).to(self._device)
        mask[:, 0, :, first - start :].masked_fill_(hide, torch.finfo(self._dtype).min)
        return mask
