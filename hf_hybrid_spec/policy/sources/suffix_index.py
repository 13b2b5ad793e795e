"""An index that finds where the end of a context has occurred before, and what followed."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

DEPTH = 64  # the longest match that is told apart, and the longest continuation
END = -1  # closes a document and pads the token array; it is never matched or drafted
_UNKNOWN = -2  # pads a short context, so that it does not match the padding
_TOKEN = np.dtype("<i4")
_PADDING = np.full(DEPTH, END, _TOKEN)


class Match(NamedTuple):
    length: int  # how many of the context's last tokens stand before this place
    age: int  # tokens from this place to the end of the index
    following: list[int]  # DEPTH tokens, of which those from the first END on mean nothing


@dataclass(frozen=True)
class SuffixIndex:
    """A suffix array over the reversed text: each place, sorted by the tokens before it.

    Appending never reorders the places already there, and the longest matches of a context are
    its neighbours in that order. It takes 8 bytes a token. It is immutable, so threads can read
    it without a lock and an interrupted update loses nothing.
    """

    _tokens: np.ndarray = field(default_factory=lambda: np.concatenate([_PADDING, _PADDING]))
    _order: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))

    def __len__(self) -> int:
        return len(self._order)

    @property
    def tokens(self) -> np.ndarray:
        return self._tokens[DEPTH:-DEPTH]

    def extended(self, new: Sequence[int]) -> "SuffixIndex":
        tokens = np.concatenate([self._tokens[:-DEPTH], np.array(new, _TOKEN), _PADDING])
        if len(new) > 32 + len(self) // 16:
            return SuffixIndex(tokens, _sort_places(tokens))
        grown = SuffixIndex(tokens, self._order)
        places = sorted(range(DEPTH + len(self), len(tokens) - DEPTH), key=grown._key)
        ranks = [grown._rank(grown._key(place)) for place in places]
        return SuffixIndex(tokens, np.insert(self._order, ranks, places) if new else self._order)

    def without_first(self, count: int) -> "SuffixIndex":
        """Drop `count` tokens, which must end with a document's END."""
        tokens = np.concatenate([_PADDING, self._tokens[DEPTH + count :]])
        return SuffixIndex(tokens, self._order[self._order >= DEPTH + count] - count)

    def matches(self, context: Sequence[int], limit: int) -> list[Match]:
        """The `limit` longest matches that have a continuation, longest and then newest first."""
        tail = np.full(DEPTH, _UNKNOWN, _TOKEN)
        tail[DEPTH - min(len(context), DEPTH) :] = context[-DEPTH:]
        rank = self._rank(tail.tobytes()[::-1])
        places = self._order[max(rank - limit, 0) : rank + limit]
        same = np.zeros((len(places), DEPTH + 1), bool)  # the last column ends a full match
        shape, step = (len(self._tokens) - DEPTH + 1, DEPTH), _TOKEN.itemsize
        windows = np.ndarray(shape, _TOKEN, self._tokens, strides=(step, step))  # rows copy quickly
        np.equal(windows[places - DEPTH], tail, out=same[:, DEPTH - 1 :: -1])
        lengths = same.argmin(1) * (self._tokens[places] != END)
        best = np.lexsort((-places, -lengths))[: min(limit, np.count_nonzero(lengths))]
        places = places[best]
        ages = DEPTH + len(self) - places
        return list(map(Match, lengths[best].tolist(), ages.tolist(), windows[places].tolist()))

    def _key(self, place: int) -> bytes:
        # Reversing little-endian bytes gives the nearest token first, in bytes that sort like it.
        return self._tokens[place - DEPTH : place].tobytes()[::-1]

    def _rank(self, key: bytes) -> int:
        return bisect_right(self._order.data, key, key=self._key)


def _sort_places(tokens: np.ndarray) -> np.ndarray:
    """Sort by prefix doubling, whose time does not depend on how repetitive the text is."""
    rank = np.unique(tokens[:-DEPTH].view("<u4"), return_inverse=True)[1]
    span = 1  # rank[i] orders the `span` tokens that end at i, read backwards
    while span < DEPTH:
        rank = np.unique(rank * len(rank) + np.roll(rank, span), return_inverse=True)[1]
        span *= 2
    return (np.argsort(rank[DEPTH - 1 : -1], kind="stable") + DEPTH).astype(np.int32)
