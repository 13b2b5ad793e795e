"""Keeping the passes of several threads apart."""

import threading


class Turns:
    """A lock that a waiting thread gets before its last holder does again."""

    def __init__(self, is_needed: bool = True) -> None:
        self._is_needed = is_needed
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
