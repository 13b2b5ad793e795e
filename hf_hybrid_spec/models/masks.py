"""Attention masks under which each node of a tree sees the cache and its own ancestors."""

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.policy.draft import ROOT, Draft


def first_visible(lengths: list[int], window: int | None) -> int:
    """The earliest slot that any row can still attend to."""
    return 0 if window is None else max(min(lengths) - window + 1, 0)


def tree_mask(
    feeds: list[Draft],
    lengths: list[int],
    window: int | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """[rows, 1, nodes, slots], over the slots from `first_visible` to the pass's end.

    It is additive: a boolean one is silently wrong under eager attention. A 4D mask replaces the
    model's own, so the sliding window is built in. A short feed is padded with children of ROOT.
    """
    width = max(map(len, feeds))
    start, end = first_visible(lengths, window), max(lengths) + width
    # Every node sees the slots before `first`, so only the rest is worked out.
    first = min(lengths) if window is None else start
    hidden = np.ones((len(feeds), width, end - first), bool)
    for row, (feed, length) in enumerate(zip(feeds, lengths, strict=True)):
        hidden[row, :, : length - first] = False
        nodes = hidden[row, :, length - first :]
        for node, parent in enumerate(feed.parents + [ROOT] * (width - len(feed))):
            if parent != ROOT:
                nodes[node] = nodes[parent]
            nodes[node, node] = False
        if window is not None:
            own = length + np.array(feed.depths() + [0] * (width - len(feed)))
            columns = np.concatenate([np.arange(first, length), own])
            hidden[row, :, : len(columns)] |= own[:, None] - columns >= window
    mask = torch.zeros((len(feeds), 1, width, end - start), dtype=dtype, device=device)
    hide = torch.from_numpy(hidden).to(device)
    mask[:, 0, :, first - start :].masked_fill_(hide, torch.finfo(dtype).min)
    return mask
