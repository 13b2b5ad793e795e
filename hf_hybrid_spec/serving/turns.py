"""Keeping the passes of two threads apart, for a model that changes itself in a pass."""

import threading
from typing import Any

from hf_hybrid_spec.backends.limits import rescales_positions


class Turns:
    """A lock that the waiting one of two threads gets next. For most models it does nothing.

    Dynamic RoPE and LongRoPE write each pass's frequencies into the model. A long request would
    otherwise change them in the middle of its neighbours' pass.
    """

    def __init__(self, model: Any) -> None:
        self._is_needed = rescales_positions(model.config.get_text_config(decoder=True))
        self._queue = threading.Lock()
        self._model = threading.Lock()

    def __enter__(self) -> None:
        if self._is_needed:
            with self._queue:
                self._model.acquire()

    def __exit__(self, *_: object) -> None:
        if self._is_needed:
            self._model.release()

    def let_other_go(self) -> None:
        """Give a waiting thread a turn. The thread whose turn it is calls this between passes."""
        self.__exit__()
        self.__enter__()
