"""Attention masks under which each node of a tree sees the cache and its own ancestors."""

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.engine.transfer import Upload
from hf_hybrid_spec.policy.draft import ROOT, Draft

# CUDA's memory-efficient attention pads an unaligned mask in every layer, and cuDNN's makes a plan
# for each new shape.
_ALIGNMENT = 64


def first_visible(lengths: list[int], window: int | None) -> int:
    """The earliest slot that any row can still attend to."""
    return 0 if window is None else max(min(lengths) - window + 1, 0)


def visible_slots(
    lengths: list[int], width: int, window: int | None, device: torch.device
) -> range:
    """The slots that a masked pass attends over. On an accelerator, their number is aligned."""
    start = first_visible(lengths, window)
    stop = max(lengths) + width
    return range(start, stop if device.type == "cpu" else stop + (start - stop) % _ALIGNMENT)


class TreeMask:
    """Five numbers for each node go to the device, which works out the mask from them.

    A 4D mask replaces the model's own, so the sliding window is built in. With `columns`, the
    length of each row's whole text, `window` is the size of a chunk of it instead. A short tree is
    padded with children of ROOT.
    """

    def __init__(
        self,
        trees: list[Draft],
        width: int,
        lengths: list[int],
        window: int | None,
        device: torch.device,
        columns: list[int] | None = None,
    ) -> None:
        table = np.zeros((5, len(trees), width), np.int64)
        ends = np.array(lengths)[:, None]
        padded = (Draft([0] * width, tree.parents + [ROOT] * (width - len(tree))) for tree in trees)
        table[:3] = np.array([(*tree.ranges(), tree.depths()) for tree in padded]).swapaxes(0, 1)
        depths = table[2]
        if window is not None:
            reach = window - 1 if columns is None else (depths.T + columns).T % window
            table[3] = ends + depths - reach
        table[2] += ends
        table[4] = ends + np.arange(width)
        self._table = Upload(table[:, :, None], device)
        self._is_local = window is not None

    def build(self, visible: range, dtype: torch.dtype, nodes: Tensor | None = None) -> Tensor:
        """The mask [rows, 1, nodes, visible slots], for all nodes or for `nodes` [rows, some].

        It is additive: a boolean one is silently wrong under eager attention.
        """
        # Each [rows, 1, 1, width]. A node would lie at `kept` if it were accepted, and sees nothing
        # before `first`.
        number, beyond, kept, first, slots = self._table.get().unsqueeze(2)
        asking, first = (
            (field if nodes is None else field.gather(3, nodes[:, None, None])).mT
            for field in (number, first)
        )
        cache = torch.arange(visible.start, visible.stop, device=slots.device)
        unseen = cache >= slots[..., :1]
        unrelated = (asking < number) | (asking >= beyond)
        if self._is_local:
            unseen = unseen | (cache < first)
            unrelated = unrelated | (kept < first)
        lowest = torch.finfo(dtype).min
        shape = unrelated.shape
        mask = unseen.to(dtype).mul_(lowest).expand(*shape[:3], -1)
        places = (slots - visible.start).expand(shape)
        return mask.scatter(3, places, unrelated.to(dtype).mul_(lowest))
