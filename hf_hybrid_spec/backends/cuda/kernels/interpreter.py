"""Running a kernel under Triton's interpreter, for tests, with every access checked.

On a GPU, one access out of bounds ends the process's use of the device for good. The interpreter
checks none by itself, and normally has to be chosen before Triton is first imported.
"""

import threading
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from hf_hybrid_spec.backends.cuda.imitation import addressed
from hf_hybrid_spec.target.patches import patched

_ACCESSES = {"create_masked_load": 0, "create_masked_store": 1}  # and where each takes its mask
_PRODUCTS_AT_ONCE = 16  # that a tensor core adds to a sum
_lock = threading.Lock()  # the interpreter's state is global


def interpret(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    extents = np.array([_extent(tensor) for tensor in (*given, *addressed())], np.uint64)
    builder = vars(interpreter.interpreter_builder)
    checks = [((builder, name), partial(_checked, name, extents)) for name in _ACCESSES]
    prepared = {kernel.fn.__module__}

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        """The interpreter would prepare the language anew for each call of a function."""
        interpreted, home = _interpreted(function.fn), function.fn.__module__
        run = interpreted.rewrite() if home in prepared else interpreted
        prepared.add(home)
        return run(*args, **kwargs)

    with _lock, patched([*checks, ((builder, "create_dot"), _dot)]), np.errstate(all="ignore"):
        refuse_call, options = JITFunction.__call__, builder["options"]
        try:
            builder["options"] = replace(options, sanitize_overflow=False)  # it doubles the time
            JITFunction.__call__ = call
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                _interpreted(kernel.fn)[grid](*args, **kwargs)
        finally:
            JITFunction.__call__, builder["options"] = refuse_call, options


@cache
def _interpreted(function: Any) -> Any:
    return interpreter.InterpretedFunction(function)


def _extent(tensor: Tensor) -> tuple[int, int]:
    """The address of its first element, and the one past its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    elements = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + elements * tensor.itemsize


def _checked(name: str, extents: np.ndarray, _: None, pointers: Any, *rest: Any) -> Any:
    mask = rest[_ACCESSES[name]]
    mask.data = mask.data != 0  # the interpreter turns a comparison of scalars into integers
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
    starts, ends = extents.T
    while addresses.size:  # one access may reach into the memories of several rows
        lowest = addresses.min()
        end = ends[starts <= lowest].max(initial=0)
        if end <= lowest:
            raise IndexError("A kernel reaches outside the tensors that it was given.")
        addresses = addresses[addresses >= end]
    builder = interpreter.interpreter_builder
    return getattr(type(builder), name)(builder, pointers, *rest)


def _dot(_: None, left: Any, right: Any, total: Any, *options: Any) -> Any:
    """A product that sums in the order of a tensor core. NumPy's order depends on the shapes."""
    rows, columns, result = left.data.astype(np.float64), right.data.astype(np.float64), total.data
    for start in range(0, len(columns), _PRODUCTS_AT_ONCE):
        step = slice(start, start + _PRODUCTS_AT_ONCE)
        result = (result + rows[:, step] @ columns[step]).astype(np.float32)
    return type(total)(result, total.dtype.scalar)
