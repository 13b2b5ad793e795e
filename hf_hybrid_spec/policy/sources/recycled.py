"""Token recycling: the target's own likeliest tokens, drafted when their context recurs."""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from hf_hybrid_spec.policy.draft import TopK

Context = tuple[int, int, int]  # the last three tokens, the nearest last
MAX_ENTRIES = 60_000  # an entry takes up to about a kilobyte
_NOTHING: TopK = {}


class RecycledTokens:
    """The latest likeliest tokens after each run of one, two and three tokens."""

    def __init__(
        self, max_entries: int = MAX_ENTRIES, entries: Iterable[tuple[tuple[int, ...], TopK]] = ()
    ) -> None:
        self._max_entries = min(max_entries, MAX_ENTRIES)
        self._entries: OrderedDict[tuple[int, ...], TopK] = OrderedDict(entries)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return RecycledTokens, (self._max_entries, self.entries())

    def __len__(self) -> int:
        return len(self._entries)

    def after(self, context: Context) -> tuple[TopK, TopK, TopK]:
        """What followed the last token, the last two, and all three."""
        get = self._entries.get
        return get(context[2:], _NOTHING), get(context[1:], _NOTHING), get(context, _NOTHING)

    def entries(self) -> list[tuple[tuple[int, ...], TopK]]:
        """Oldest first, as the constructor takes them."""
        with self._lock:
            return list(self._entries.items())

    def update(self, seen: Iterable[tuple[Context, TopK]]) -> None:
        entries = self._entries
        with self._lock:
            for context, top in seen:
                for key in (context[2:], context[1:], context):
                    entries[key] = top
                    entries.move_to_end(key)
            while len(entries) > self._max_entries:
                entries.popitem(last=False)
