"""One step of some rows, as a draft network sees it: tensors on its device, and nothing else.

So the same code runs pass by pass on a CPU, and inside one CUDA graph. A row's text fills its first
slots. Drafted nodes go to the spare slots, which start at the same place in every row.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_hybrid_spec.drafters.states.cache import RowCache

ROW_FIELDS = 5  # of a step's table, before the tokens
_ALIGNMENT = 64  # CUDA's memory-efficient attention would pad any other mask in every layer


def aligned(slots: int, device: torch.device) -> int:
    return slots if device.type == "cpu" else slots + -slots % _ALIGNMENT


class Extent(NamedTuple):
    """The part of the cache that a step works on."""

    shortest: int  # no row had fewer slots before the step
    text: int  # no row has more after it
    spare: int
    rows: slice | None = None  # if they lie side by side; others are copied for the step


class Mask(NamedTuple):
    values: Tensor  # additive, [rows, 1, queries, slots]
    start: int  # the first of those slots


class Level(NamedTuple):
    """The drafted nodes of one pass. A short path repeats its last entry."""

    paths: Tensor  # [rows, nodes, deepest]: the tokens that lead to each, and its own
    depths: Tensor  # [rows, nodes]
    lineage: Tensor  # as `paths`, with the number of each token's spare slot
    first: int = 0  # the spare slot of each row's first node
    least_depth: int = 0
    inputs: Tensor | None = None  # [rows, nodes, ...]: the outputs of their parents
    wanted: Tensor | None = None  # of all rows' nodes, those that are not padding

    @property
    def tokens(self) -> Tensor:
        return self.paths[..., -1]

    def pick(self, by_node: Tensor) -> Tensor:
        """The wanted nodes' entries [places, ...] of `by_node` [rows, nodes, ...]."""
        flat = by_node.flatten(0, 1)
        return flat if self.wanted is None else flat[self.wanted]

    def rows_and_depths(self) -> tuple[Tensor, Tensor]:
        """Those of the wanted nodes, each [places]."""
        rows = torch.arange(len(self.depths), device=self.depths.device)
        return self.pick(rows[:, None].expand_as(self.depths)), self.pick(self.depths)


class DraftStep:
    """The rows' new states, each with the token that follows it.

    A row with fewer repeats its last, so the last column is always that of the draft's root.
    """

    def __init__(self, cache: RowCache, extent: Extent, table: Tensor, states: Tensor) -> None:
        """`states` [tokens, width] has those of all rows. For each row, `table` has

        its row in the cache, its length there, how many new states it has and where they start,
        the position of the token after the last, and then the tokens.
        """
        self._cache, self._extent = cache, extent
        self._rows, cached, counts, firsts, self.anchors = table[:, :ROW_FIELDS].split(1, 1)
        self.tokens = table[:, ROW_FIELDS:]
        offsets = self.range(self.tokens.shape[1]).minimum(counts - 1)
        self.states = states[firsts + offsets]
        self.slots = cached + offsets
        self.ends = cached + counts
        self._tensors: dict[int, Tensor] = {}

    def range(self, *bounds: int) -> Tensor:
        return torch.arange(*bounds, device=self.tokens.device)

    @property
    def positions(self) -> Tensor:
        """Those of the new states in the target's text, which may begin before the cache does."""
        return self.slots + (self.anchors - self.ends)

    def spare_slots(self, first: int, count: int) -> Tensor:
        start = self._extent.text + first
        return self.range(start, start + count).expand(len(self.tokens), -1)

    def text_slots(self, window: int | None) -> Tensor:
        """The slots that a mask must cover, if no query looks further back than `window`."""
        start = 0 if window is None else max(self._extent.shortest - window, 0)
        count = aligned(self._extent.text - start, self.tokens.device)
        return self.range(self._extent.text - count, self._extent.text)

    def mask(self, sees_text: Tensor, sees_spare: Tensor | None = None) -> Mask:
        """Both are [rows, queries, slots]: over `text_slots`, and over the first spare slots."""
        seen = sees_text
        if sees_spare is not None:
            count = sees_spare.shape[2]
            padded = torch.nn.functional.pad(sees_spare, (0, aligned(count, seen.device) - count))
            seen = torch.cat([sees_text, padded.expand(*seen.shape[:2], -1)], 2)
        dtype = self.states.dtype
        values = torch.full_like(seen, torch.finfo(dtype).min, dtype=dtype).masked_fill_(seen, 0)
        return Mask(values[:, None], self._extent.text - sees_text.shape[2])

    def causal_mask(self, queries: Tensor, window: int | None, lowest: int = 0) -> Mask:
        """For the tokens in these slots [rows, queries]. The slots below `lowest` hold nothing."""
        slots, places = self.text_slots(window), queries[..., None]
        return self.mask((slots <= places) & (slots >= _floor(places, window, lowest)))

    def level_mask(self, level: Level, window: int | None, lowest: int = 0) -> Mask:
        """Each node sees its row's text and its lineage, as if that had been accepted."""
        rows, nodes, deepest = level.lineage.shape
        slots, ends = self.text_slots(window), self.ends[..., None]
        places = ends + level.depths[..., None] - 1
        floor = _floor(places, window, lowest)
        is_near = (ends + self.range(deepest)).minimum(places) >= floor
        sees_spare = is_near.new_zeros((rows, nodes, level.first + nodes))
        sees_spare.scatter_(2, level.lineage, is_near)
        return self.mask((slots < ends) & (slots >= floor), sees_spare)

    def write(self, index: int, states: Tensor, slots: Tensor, is_kept: bool = True) -> Tensor:
        """Put `states` [rows, heads, tokens, size] into these slots, and return all slots."""
        stored, extent = self._cache.tensor(index, states), self._extent
        if index not in self._tensors:
            rows = self._rows[:, 0] if extent.rows is None else extent.rows
            self._tensors[index] = stored[rows, :, : extent.text + extent.spare]
        states = states.to(stored.dtype)
        if is_kept and extent.rows is None:
            stored[self._rows, :, slots] = states.transpose(1, 2)
        return self._tensors[index].scatter_(2, slots[:, None, :, None].expand_as(states), states)

    def read(self, layer: int, mask: Mask) -> tuple[Tensor, Tensor]:
        """The keys and the values of a layer that the mask covers."""
        covered = slice(mask.start, mask.start + mask.values.shape[3])
        return self._tensors[2 * layer][:, :, covered], self._tensors[2 * layer + 1][:, :, covered]

    def make_spare(self, count: int) -> None:
        """See that there are so many spare slots, after the rows' new states have been read."""
        lack = aligned(count, self.tokens.device) - self._extent.spare
        if lack > 0:
            more = lack + self._extent.spare
            self._extent = self._extent._replace(spare=self._extent.spare + more)
            for index, tensor in self._tensors.items():
                self._tensors[index] = torch.nn.functional.pad(tensor, (0, 0, 0, more))


def _floor(places: Tensor, window: int | None, lowest: int) -> Tensor:
    """The first slot that a query sees. It sees its own in any case."""
    if window is None:
        return places.clamp(max=lowest)
    return (places - window + 1).clamp(min=lowest).minimum(places)


class CacheView(NamedTuple):
    """What a network's layers are given as their cache, for one pass."""

    step: DraftStep
    slots: Tensor  # [rows, tokens]: where the pass's keys and values go
    masks: Mapping[int, Mask]  # by layer
    is_kept: bool = True  # whether any of the slots are the text's

    def update(
        self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        self.step.write(2 * layer, keys, self.slots, self.is_kept)
        self.step.write(2 * layer + 1, values, self.slots, self.is_kept)
        return self.step.read(layer, self.masks[layer])
