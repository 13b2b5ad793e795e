"""An index that finds where the end of a context has occurred before, and what followed."""

from collections.abc import Sequence
from ctypes import addressof
from typing import Any, NamedTuple

import numpy as np

from hf_hybrid_spec.policy.native import structs
from hf_hybrid_spec.policy.native.library import int32s, library

DEPTH = 64  # the longest match that is told apart, and the longest continuation
END = -1  # closes a document and pads the token array; it is never matched or drafted


class Match(NamedTuple):
    length: int  # how many of the context's last tokens stand before this place
    age: int  # tokens from this place to the end of the index
    following: list[int]  # DEPTH tokens, of which those from the first END on mean nothing


class Storage(structs.Index):
    """Arrays of a fixed size. Whoever hands `address` to native code must keep this alive."""

    def __init__(self, capacity: int) -> None:
        self.padded = np.full(DEPTH + capacity + DEPTH, END, np.int32)
        self.text = self.padded[DEPTH:-DEPTH]
        self.address = addressof(self)
        order, scratch = np.empty((2, capacity), np.int32)
        self.point(tokens=self.text, order=order, scratch=scratch)


class SuffixIndex:
    """A suffix array that takes 12 to 15 bytes a token; native/suffix_index.h searches it.

    New tokens are sorted in by the next search. One thread at a time may write while others
    search: a change takes effect with its last assignment, so an interrupted one does no harm.
    """

    def __init__(self, tokens: Sequence[int] | np.ndarray = ()) -> None:
        self.storage = Storage(_capacity_for(len(tokens)))
        self.extend(tokens)

    def __reduce__(self) -> tuple[Any, ...]:
        return SuffixIndex, (self.tokens,)

    def __len__(self) -> int:
        storage = self.storage
        return storage.size - storage.start

    @property
    def tokens(self) -> np.ndarray:
        storage = self.storage
        return storage.text[storage.start : storage.size]

    def copy(self) -> "SuffixIndex":
        twin = SuffixIndex()
        twin.storage = self._moved(0)
        return twin

    def extend(self, new: Sequence[int] | np.ndarray) -> None:
        storage = self.storage
        if storage.size + len(new) > len(storage.text):
            storage = self.storage = self._moved(len(new))
        end = storage.size + len(new)
        storage.text[storage.size : end] = new
        storage.size = end

    def forget(self, count: int) -> None:
        """Drop the first `count` tokens, and the rest of the document that the last is in."""
        tokens = self.tokens
        for start in range(count - 1, len(tokens), 1024):
            ends = tokens[start : start + 1024] == END
            if ends.any():
                self.storage.start += start + int(ends.argmax()) + 1
                return
        self.storage.start += len(tokens)

    def sort(self) -> None:
        """Sort the new tokens in now, which the next search would otherwise do."""
        storage = self.storage
        library().index_sort(storage.address)

    def matches(self, context: Sequence[int], limit: int) -> list[Match]:
        """The `limit` longest matches that have a continuation, longest and then newest first."""
        storage = self.storage
        tail = context[-DEPTH:]
        found = np.empty((limit, 3), np.int32)
        count = library().index_matches(
            storage.address, int32s(tail), len(tail), limit, found.ctypes.data
        )
        places, lengths, ages = found[:count].T
        following = storage.padded[places[:, None] + np.arange(DEPTH, 2 * DEPTH)]
        return list(map(Match, lengths.tolist(), ages.tolist(), following.tolist()))

    def _moved(self, room: int) -> Storage:
        """New storage with room for this many more tokens, and without those that are forgotten."""
        old = self.storage
        start, end = old.start, old.size
        new = Storage(_capacity_for(end - start + room))
        new.size = end - start
        # The order depends on the DEPTH tokens before the first place, so they come along.
        new.padded[: DEPTH + new.size] = old.padded[start : DEPTH + end]
        library().index_inherit(new.address, old.address, start)
        return new


def _capacity_for(size: int) -> int:
    if size > 2**30:  # places are 32-bit
        raise MemoryError(f"A suffix index cannot hold {size:,} tokens; lower `max_tokens`.")
    return size + size // 4 + 256
