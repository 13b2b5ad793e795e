"""What the two ways to run a draft network share: its cache's rows, and the table of a step."""

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.drafters.kind import Pairing
from hf_hybrid_spec.drafters.state_drafter import StateDrafter
from hf_hybrid_spec.drafters.states.cache import RowCache
from hf_hybrid_spec.drafters.states.network import DraftNetwork
from hf_hybrid_spec.drafters.states.step import ROW_FIELDS, DraftStep, Extent, aligned
from hf_hybrid_spec.engine.transfer import Upload
from hf_hybrid_spec.policy.draft import Id

MAX_NEW = 64  # states of a row in a step that it shares, since the others are padded to as many
SPARE = 128  # slots for a step's nodes, or for its block
_CHUNK = 512  # states in one pass over a prompt, which bounds the size of its mask


class NetworkDrafter(StateDrafter):
    def __init__(self, network: DraftNetwork, pairing: Pairing, cache: RowCache) -> None:
        super().__init__(network.module, network.device, network.dtype, network.tap, pairing)
        self.network, self.cache, self.depth = network, cache, network.depth
        self.spare = aligned(
            max(SPARE, network.depth + 1 if network.is_blockwise else 0), self.device
        )
        self._rows: dict[Id, int] = {}  # in the cache
        self._lengths: dict[Id, int] = {}

    def backlog(self) -> int:
        return super().backlog() if self.network.reads_in_full else 0

    def read_apart(self, id: Id, parts: list[Tensor]) -> list[Tensor]:
        if id not in self._rows:
            self._rows[id] = min(set(range(len(self._rows) + 1)).difference(self._rows.values()))
            self._lengths[id] = 0
            self.cache.wipe(self._rows[id])
        if sum(map(len, parts)) <= MAX_NEW:
            return parts
        states = torch.cat(parts)
        unread = len(states)
        for chunk in states[:-1].split(_CHUNK):
            unread -= len(chunk)
            self.network.read(self.new_step({id: [chunk]}, unread))
        return [states[-1:].clone()]

    def end(self, id: Id) -> None:
        self._rows.pop(id, None)
        self._lengths.pop(id, None)

    def in_cache_order(self, states: dict[Id, list[Tensor]]) -> dict[Id, list[Tensor]]:
        return {id: states[id] for id in sorted(states, key=self._rows.__getitem__)}

    def new_step(self, states: dict[Id, list[Tensor]], unread: int = 0) -> DraftStep:
        """A step that fits these rows exactly. `unread` further states of theirs will follow."""
        shortest = min(self._lengths[id] for id in states)
        table = self.next_table(states, unread=unread)
        rows = [self._rows[id] for id in states]
        is_run = rows == list(range(rows[0], rows[-1] + 1))
        text = aligned(self.longest(states), self.device)
        extent = Extent(
            shortest, text, self.spare, slice(rows[0], rows[-1] + 1) if is_run else None
        )
        self.reserve(extent)
        return DraftStep(self.cache, extent, Upload(table, self.device).get(), self.joined(states))

    def next_table(
        self, states: dict[Id, list[Tensor]], width: int = 0, unread: int = 0
    ) -> np.ndarray:
        """A `DraftStep`'s table, of at least `width` tokens a row. They then count as cached."""
        counts = {id: sum(map(len, parts)) for id, parts in states.items()}
        table = np.empty((len(states), ROW_FIELDS + max(width, *counts.values())), np.int64)
        first = 0
        for line, (id, count) in zip(table, counts.items(), strict=True):
            text = self.sequences[id].request.tokens
            anchor = len(text) - 1 - unread
            line[:ROW_FIELDS] = self._rows[id], self._lengths[id], count, first, anchor
            line[ROW_FIELDS:] = text[anchor]
            line[ROW_FIELDS:][:count] = text[anchor + 1 - count : anchor + 1]
            self._lengths[id] += count
            first += count
        return table

    def longest(self, states: dict[Id, list[Tensor]]) -> int:
        return max(self._lengths[id] for id in states)

    def reserve(self, extent: Extent) -> None:
        self.cache.reserve(max(self._rows.values()) + 1, extent.text + extent.spare)

    def joined(self, states: dict[Id, list[Tensor]]) -> Tensor:
        parts = [part for row in states.values() for part in row]
        return torch.cat(parts).to(self.device, self.dtype)
