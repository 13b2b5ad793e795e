"""Running a kernel under Triton's interpreter, for tests, with every access checked.

On a GPU, one access out of bounds ends the process's use of the device for good. The interpreter
checks none by itself, and normally has to be chosen before Triton is first imported.
"""

import threading
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from hf_hybrid_spec.target.patches import patched

_ACCESSES = {"create_masked_load": 0, "create_masked_store": 1}  # and where each takes its mask
_lock = threading.Lock()  # the interpreter's state is global


def interpret(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if not all(tensor.is_contiguous() for tensor in tensors):
        raise ValueError("Our kernels take only contiguous tensors.")
    extents = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
    builder = vars(interpreter.interpreter_builder)
    checks = [((builder, name), partial(_checked, name, extents)) for name in _ACCESSES]
    with _lock, patched(checks), np.errstate(all="ignore"):
        refuse_call, options = JITFunction.__call__, builder["options"]
        try:
            builder["options"] = replace(options, sanitize_overflow=False)  # it doubles the time
            JITFunction.__call__ = _call_interpreted
            _interpreted(kernel.fn)[grid](*args, **kwargs)
        finally:
            JITFunction.__call__, builder["options"] = refuse_call, options


@cache
def _interpreted(function: Any) -> Any:
    return interpreter.InterpretedFunction(function)


def _call_interpreted(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Parts of Triton's language, such as `tl.max`, are themselves compiled functions."""
    return _interpreted(function.fn)(*args, **kwargs)


def _checked(name: str, extents: list[tuple[int, int]], _: None, pointers: Any, *rest: Any) -> Any:
    addresses = pointers.data[np.broadcast_to(rest[_ACCESSES[name]].data, pointers.data.shape) != 0]
    if addresses.size:
        lowest, highest = int(addresses.min()), int(addresses.max())
        if not any(start <= lowest and highest < end for start, end in extents):
            raise IndexError("A kernel reaches outside the tensors that it was given.")
    builder = interpreter.interpreter_builder
    return getattr(type(builder), name)(builder, pointers, *rest)
