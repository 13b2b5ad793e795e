"""All that is known about a loaded model. It outlives calls and generators, but not the model.

Nothing is stored on the model itself, so that is saved, copied and freed as it was before.
"""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

_MAX_VERDICTS = 64  # for a model that goes to and fro between adapters, or training and eval
_T = TypeVar("_T")


@dataclass
class Knowledge:
    """No value may refer to the model, which would keep it alive."""

    generator: Any = None  # the one that is attached
    warnings: set[str] = field(default_factory=set)  # given in calls with a standing generator
    checksum_seconds: float = 0.0
    # What is made once for a model: cost curves, a pool of slots, and copies on other devices.
    made: dict[Hashable, Any] = field(default_factory=dict)
    _verdicts: dict[Hashable, tuple[bool | None, int]] = field(default_factory=dict)  # and uses
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        return self.made[key] if key in self.made else self.made.setdefault(key, make())

    def verdict(self, question: Hashable, test: Callable[[], bool | None]) -> bool:
        """A test that gave None is run again on the 2nd, 4th, 8th... use: its cause may pass."""
        with self._lock:
            passed, uses = self._verdicts.pop(question, (None, 0))
            if passed is None and (uses + 1).bit_count() == 1:
                passed = test()
            self._verdicts[question] = passed, uses + 1
            if len(self._verdicts) > _MAX_VERDICTS:
                del self._verdicts[next(iter(self._verdicts))]
            return bool(passed)


_known: WeakKeyDictionary[Any, Knowledge] = WeakKeyDictionary()


def knowledge_of(model: Any) -> Knowledge:
    return _known.get(model) or _known.setdefault(model, Knowledge())
