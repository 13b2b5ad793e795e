"""Token recycling: the target's own likeliest tokens, drafted when their context recurs."""

import struct
from collections.abc import Iterable
from ctypes import addressof, create_string_buffer
from typing import Any

import numpy as np

from hf_hybrid_spec.policy.draft import ROOT, Outcome, TopK
from hf_hybrid_spec.policy.native import structs
from hf_hybrid_spec.policy.native.library import int32s, library
from hf_hybrid_spec.policy.tops import LAYOUT, PAD, PackedTops, pack, unpack

Context = tuple[int, int, int]  # the last three tokens, the nearest last
Entry = tuple[tuple[int, ...], TopK]  # a run of tokens, and what followed it
MAX_ENTRIES = 60_000
_KEY = struct.Struct("3i")
_RECORD_BYTES = _KEY.size + LAYOUT.size
_ENTRY_BYTES = _RECORD_BYTES + 3 * 4  # with its links


def records_of(entries: Iterable[Entry]) -> bytes:
    return b"".join(_KEY.pack(*(*run, PAD, PAD, PAD)[:3]) + pack(top) for run, top in entries)


class RecycledTokens:
    """The latest likeliest tokens after each run of one, two and three tokens.

    The table is in native/recycled.h.
    """

    def __init__(self, max_entries: int = MAX_ENTRIES, records: bytes = b"") -> None:
        self._native = library()
        count = len(records) // _RECORD_BYTES
        capacity = min(max(max_entries, count, 1), MAX_ENTRIES)
        self._table = structs.Recycled(capacity=capacity, mask=2 ** capacity.bit_length() - 1)
        self.address = addressof(self._table)
        entries = np.empty((1 + capacity, _ENTRY_BYTES), np.uint8)
        entries[0] = 0
        self._table.point(entries=entries, buckets=np.zeros(self._table.mask + 1, np.int32))
        self.load(records)

    def __reduce__(self) -> tuple[Any, ...]:
        return RecycledTokens, (self._table.capacity, self.records())

    def __len__(self) -> int:
        return self._table.count

    def after(self, context: Context) -> tuple[TopK, TopK, TopK]:
        """What followed the last token, the last two, and all three."""
        return self.after_last(context, 1), self.after_last(context, 2), self.after_last(context, 3)

    def after_last(self, context: Context, length: int) -> TopK:
        top = create_string_buffer(LAYOUT.size)
        self._native.recycled_read(self.address, _KEY.pack(*context), min(length, 3), top)
        return unpack(top.raw)

    def entries(self) -> list[Entry]:
        """Every run of tokens with what followed it, oldest first."""
        records = self.records()
        return [
            (
                tuple(token for token in _KEY.unpack_from(records, at) if token != PAD),
                unpack(records, at + _KEY.size),
            )
            for at in range(0, len(records), _RECORD_BYTES)
        ]

    def update(self, context: Context, outcome: Outcome) -> None:
        """Record the target's likeliest tokens from a pass whose draft came after `context`."""
        draft, size = outcome.draft, len(outcome.draft)
        if len(draft.parents) != size:
            raise ValueError("A draft needs one parent for each token.")
        # The accepted nodes are written again last, so that text which was really written wins.
        nodes = [*range(size), ROOT, *outcome.path]
        numbers = int32s([*context, *draft.tokens, *draft.parents, *nodes])
        tops = PackedTops.of(outcome.tops, size).data
        self._native.recycled_update(self.address, numbers, size, len(nodes), tops)

    def load(self, records: bytes) -> None:
        """Add another table's `records`, as the newest."""
        self._native.recycled_load(self.address, records, len(records) // _RECORD_BYTES)

    def records(self) -> bytes:
        records = np.empty((self._table.capacity, _RECORD_BYTES), np.uint8)
        return records[: self._native.recycled_dump(self.address, records.ctypes.data)].tobytes()
