"""Taking over the calls of some modules, in one thread, while others run the model as it is."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from hf_hybrid_spec.target.patches import CALL, patched

Interceptor = Callable[..., Any]  # gets the call that it takes over, and then the arguments


class _Intercepted(threading.local):
    tables: tuple[Mapping[nn.Module, Interceptor], ...] = ()


_thread = _Intercepted()


@contextmanager
def intercepting(interceptors: Mapping[nn.Module, Interceptor]) -> Iterator[None]:
    """In nested blocks, the innermost one gets a call first."""
    before = _thread.tables
    with patched(((vars(module), CALL), partial(call, module)) for module in interceptors):
        try:
            _thread.tables = *before, interceptors
            yield
        finally:
            _thread.tables = before


def call(module: nn.Module, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a module through this thread's interceptors. Any other patch of a call ends here."""
    function = compiled or module._call_impl
    for table in _thread.tables:
        if module in table:
            function = partial(table[module], function)
    return function(*args, **kwargs)
