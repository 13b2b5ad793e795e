"""Loading the compiled code.

A call keeps the GIL, so other threads and Ctrl-C see it either whole or not begun. That is all the
locking that shared indexes, recycled tokens and calibrations have.
"""

import functools
import sysconfig
import threading
from array import array
from collections.abc import Callable, Iterable
from ctypes import PYFUNCTYPE, c_bool, c_double, c_int, c_void_p
from types import SimpleNamespace
from typing import Any

from hf_hybrid_spec.machine import libraries
from hf_hybrid_spec.policy.native import structs

_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "index_sort": (None, c_void_p),
    "index_inherit": (None, c_void_p, c_void_p, c_int),
    "index_matches": (c_int, c_void_p, c_void_p, c_int, c_int, c_void_p),
    "recycled_read": (None, c_void_p, c_void_p, c_int, c_void_p),
    "recycled_load": (None, c_void_p, c_void_p, c_int),
    "recycled_dump": (c_int, c_void_p, c_void_p),
    "recycled_update": (None, c_void_p, c_void_p, c_int, c_int, c_void_p),
    "top_tokens": (None, c_void_p, c_int, c_int, c_void_p, c_int, c_int, c_void_p),
    "draw_tokens": (None, c_void_p, c_int, c_int, c_void_p, c_void_p, c_void_p),
    "logistic_update": (None, c_void_p, c_void_p, c_int),
    "plant": (None, c_void_p, c_int, c_void_p, c_void_p, c_bool),
    "expand": (None, c_void_p, c_void_p, c_void_p, c_double),
    "grow": (c_bool, c_void_p, c_void_p, c_void_p),
    "add_hint": (None, c_void_p, c_void_p, c_void_p, c_void_p, c_void_p, c_int, c_int),
    "forbid": (None, c_void_p, c_void_p),
    "grow_plan": (c_bool, c_void_p),
    "missing_shapes": (c_int, c_void_p),
    "unscored_features": (None, c_void_p, c_void_p),
    "score": (None, c_void_p),
    "merge_view": (None, c_void_p, c_void_p, c_void_p, c_void_p, c_int, c_int),
    "learn": (None, c_void_p, c_int, c_void_p, c_int),
    "rank_nodes": (c_int, c_void_p, c_int, c_int, c_bool, c_void_p),
    "write_draft": (c_int, c_void_p, c_int, c_void_p, c_int, c_void_p),
    "write_planned": (c_int, c_void_p, c_int, c_void_p),
    "allocate": (None, c_void_p),
    "replan": (None, c_void_p),
}
_lock = threading.Lock()


@functools.cache
def library() -> SimpleNamespace:
    """The compiled library's functions, as attributes."""
    compiled = libraries.load("drafting", vars(structs))
    functions: dict[str, Callable[..., Any]] = {
        name: PYFUNCTYPE(*types)((name, compiled)) for name, types in _SIGNATURES.items()
    }
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        functions = {
            name: functools.partial(_locked, function) for name, function in functions.items()
        }
    return SimpleNamespace(**functions)


def int32s(values: Iterable[int]) -> bytes:
    return array("i", values).tobytes()


def _locked(function: Callable[..., Any], *arguments: Any) -> Any:
    with _lock:
        return function(*arguments)
