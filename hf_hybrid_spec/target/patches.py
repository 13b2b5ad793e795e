"""Standing in, for the length of a call, for something that a user's model holds."""

import operator
import threading
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from typing import Any

from torch import nn

# Where `Module.compile` puts its function. Unlike `forward`, copies and pickles leave it out.
CALL = "_compiled_call_impl"
_lock = threading.RLock()

Place = tuple[MutableMapping[Any, Any], Any]  # a dictionary and a key


class Patch:
    """Calls `function` with what it replaced, or None, and then the arguments."""

    def __init__(self, function: Callable[..., Any], original: Any) -> None:
        self.function = function
        self.original = original
        self.users: set[object] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that is copied meanwhile gets the original."""
        return operator.getitem, ([self.original], 0)


def unpatched(value: Any) -> Any:
    return value.original if type(value) is Patch else value


def is_compiled(module: nn.Module) -> bool:
    compiled_call = unpatched(vars(module).get(CALL))
    return compiled_call is not None or hasattr(module.forward, "get_compiler_config")


@contextmanager
def patched(patches: Iterable[tuple[Place, Callable[..., Any]]]) -> Iterator[None]:
    """Puts a `Patch` of each function in its place, until the last user of that place leaves.

    Threads share a place's patch, so its function must look at the thread that it runs in.
    """
    user = object()
    applied: list[tuple[Place, Patch]] = []

    def undo() -> None:
        with _lock:
            for (holder, key), patch in applied:
                patch.users.discard(user)
                if not patch.users and holder.get(key) is patch:
                    if patch.original is None:
                        del holder[key]
                    else:
                        holder[key] = patch.original

    try:
        with _lock:
            for (holder, key), function in patches:
                held = holder.get(key)
                patch = held if type(held) is Patch else Patch(function, held)
                applied.append(((holder, key), patch))
                patch.users.add(user)
                holder[key] = patch
        yield
        undo()
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt):  # it may have come just before a release
            with suppress(RuntimeError):
                _lock.release()
        undo()
        raise
