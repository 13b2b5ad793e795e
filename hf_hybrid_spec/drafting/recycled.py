"""Token recycling: the target's own likeliest tokens, drafted when their context recurs."""

import threading
from collections import OrderedDict
from collections.abc import Iterable

from hf_hybrid_spec.drafting.draft import Top

Context = tuple[int, int, int]  # the last three tokens, the nearest last
MOST_ENTRIES = 60_000  # an entry takes up to about a kilobyte
_NOTHING: Top = {}


class RecycledTokens:
    """The latest likeliest tokens after each run of one, two and three tokens."""

    def __init__(
        self, max_entries: int = MOST_ENTRIES, entries: Iterable[tuple[tuple[int, ...], Top]] = ()
    ) -> None:
        self._max_entries = min(max_entries, MOST_ENTRIES)
        self._entries: OrderedDict[tuple[int, ...], Top] = OrderedDict(entries)
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def after(self, context: Context) -> tuple[Top, Top, Top]:
        """What followed the last token, the last two, and all three."""
        get = self._entries.get
        return get(context[2:], _NOTHING), get(context[1:], _NOTHING), get(context, _NOTHING)

    def entries(self) -> list[tuple[tuple[int, ...], Top]]:
        """Oldest first, as the constructor takes them."""
        with self._lock:
            return list(self._entries.items())

    def update(self, seen: Iterable[tuple[Context, Top]]) -> None:
        entries = self._entries
        with self._lock:
            for context, top in seen:
                for key in (context[2:], context[1:], context):
                    entries[key] = top
                    entries.move_to_end(key)
            while len(entries) > self._max_entries:
                entries.popitem(last=False)
