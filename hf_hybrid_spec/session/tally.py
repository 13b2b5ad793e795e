"""A generator's statistics over its calls and threads."""

import copy
import math
import threading
from collections import Counter
from itertools import count
from typing import Any

from hf_hybrid_spec.engine.stats import GenerationStats, Recorder
from hf_hybrid_spec.target.notices import FallbackWarning, warn

_clock = count()


class _LastCall(threading.local):
    stats: GenerationStats | None = None
    ended = math.inf


class Tally:
    def __init__(self) -> None:
        self.in_thread = _LastCall()
        self.lock = threading.Lock()
        self.sums = GenerationStats(calls=0)
        self.streamed: tuple[int, GenerationStats] | None = None  # with the time that it began

    def __reduce__(self) -> tuple[Any, ...]:
        return Tally, ()

    def last(self) -> GenerationStats | None:
        """A streamed call runs in a thread of its own, and is of interest to the one that reads.

        That is taken to be any thread which has been without a call for the whole of it.
        """
        last, streamed = self.in_thread, self.streamed
        if streamed is not None and (last.stats is None or streamed[0] > last.ended):
            return streamed[1]
        return last.stats

    def total(self) -> GenerationStats:
        with self.lock:
            return copy.deepcopy(self.sums)


class Record(Recorder):
    """The statistics of a user's call, however many calls of Transformers' generate() it makes."""

    def __init__(self, tally: Tally, streamed: bool) -> None:
        super().__init__()
        self._tally, self._streamed, self._began = tally, streamed, next(_clock)
        self._counted = GenerationStats(calls=0)
        tally.in_thread.stats, tally.in_thread.ended = self.stats, math.inf

    def announce(self, reason: str) -> None:
        """Note why the call goes without drafts, and warn of the first such reason."""
        if self.stats.fallback_reason is None:
            self.stats.fallback_reason = reason
            warn(f"hf_hybrid_spec is not speeding up this call: {reason}.", FallbackWarning)

    def advise(self, sentences: list[str]) -> None:
        self.stats.advice = list(dict.fromkeys(self.stats.advice + sentences))

    def show(self) -> None:
        """Bring the tally up to date. A streamer's reader may ask before the call has returned."""
        tally, reason = self._tally, self.stats.fallback_reason
        self.stats.fallbacks = Counter([] if reason is None else [reason])
        with tally.lock:
            tally.sums.add(self._counted, -1)
            tally.sums.add(self.stats)
            if self._streamed:
                tally.streamed = self._began, self.stats
        self._counted = GenerationStats(calls=0)
        self._counted.add(self.stats)

    def close(self) -> None:
        self.show()
        self._tally.in_thread.ended = next(_clock)
