"""Which of a pool's slots are in use. A slot holds one token's keys and values, for all layers.

Nothing is counted. A slot is in use for as long as a living `Claim` names it, and those that no
claim names are found when the free ones run out. So sharing is free, and no slot can leak.
"""

import threading
from collections.abc import Callable, Sequence
from weakref import WeakSet

import numpy as np

ZEROS = 0  # the slot that stands for a key which is not there; it is never written
SCRATCH = 1  # the slot that padding writes to; it is never read
RESERVED = 2


class Claim:
    """The slots of consecutive tokens. Only its table makes or changes one."""

    def __init__(self, slots: np.ndarray) -> None:
        self.array = slots  # with room to grow
        self.length = len(slots)

    @property
    def slots(self) -> np.ndarray:
        return self.array[: self.length]


class SlotTable:
    """Threads may share one."""

    def __init__(self) -> None:
        self.capacity = RESERVED
        self.free = 0  # how many slots are known to be free
        self._stack = np.empty(RESERVED, np.int32)  # those slots, with the next to be taken last
        self._claims = WeakSet[Claim]()
        self._lock = threading.RLock()

    def claim(self, parts: Sequence[tuple[Claim, slice]] = ()) -> Claim:
        """A new claim that shares these parts of others."""
        with self._lock:
            shared = [claim.slots[part] for claim, part in parts]
            new = Claim(np.concatenate([np.empty(0, np.int32), *shared]))
            self._claims.add(new)
        return new

    def extend(self, counts: dict[Claim, int]) -> bool:
        """Add so many free slots to each claim, if there are enough for all."""
        with self._lock:
            if sum(counts.values()) > self.free:
                return False
            for claim, count in counts.items():
                end = claim.length + count
                if end > len(claim.array):
                    claim.array = np.resize(claim.array, 2 * end)
                claim.array[claim.length : end] = self._stack[self.free - count : self.free][::-1]
                claim.length = end
                self.free -= count
        return True

    def keep(self, claim: Claim, start: int, kept: list[int]) -> None:
        """Of a claim's slots from `start` on, which no other shares, free all but the `kept`."""
        with self._lock:
            slots = claim.slots[start:].tolist()
            staying = [slots[index] for index in kept]
            leaving = sorted(set(slots).difference(staying), reverse=True)
            claim.length = start + len(staying)
            claim.array[start : claim.length] = staying
            self._stack[self.free : self.free + len(leaving)] = leaving
            self.free += len(leaving)

    def sweep(self) -> int:
        """Find all slots that no claim names, and return how many there are."""
        with self._lock:
            unused = np.flatnonzero(~self._in_use())
            self.free = len(unused)
            self._stack = np.empty(self.capacity, np.int32)
            self._stack[: self.free] = unused[::-1]
            return self.free

    def grow(self, capacity: int) -> None:
        with self._lock:
            self.capacity = capacity
            self.sweep()

    def shrink(self, capacity: int, move: Callable[[np.ndarray, np.ndarray], None]) -> None:
        """Come down to `capacity`, or to the slots in use if those are more.

        `move` copies the contents of some slots to free ones, and the claims then follow.
        """
        with self._lock:
            in_use = self._in_use()
            capacity = min(max(capacity, int(in_use.sum())), self.capacity)
            sources = capacity + np.flatnonzero(in_use[capacity:])
            targets = np.flatnonzero(~in_use)[: len(sources)]
            if len(sources):
                move(sources, targets)
                renumbered = np.arange(self.capacity, dtype=np.int32)
                renumbered[sources] = targets
                for claim in self._claims:
                    claim.array = renumbered[claim.slots]
            self.capacity = capacity
            self.sweep()

    def _in_use(self) -> np.ndarray:
        in_use = np.zeros(self.capacity, bool)
        in_use[:RESERVED] = True
        for claim in self._claims:
            in_use[claim.slots] = True
        return in_use
