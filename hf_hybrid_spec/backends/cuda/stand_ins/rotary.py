"""The function that turns queries and keys by their positions, in each model's own file."""

import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.backends.cuda.kernels import heads
from hf_hybrid_spec.backends.cuda.stand_ins.knowing import is_plain
from hf_hybrid_spec.target.patches import patched
from hf_hybrid_spec.target.rotary import rotated

_FUNCTION = "apply_rotary_pos_emb"
_HEAD_AXIS = "unsqueeze_dim"  # its option that says which axis has the heads


class _Turning(threading.local):
    is_ours = False


_thread = _Turning()


@contextmanager
def standing_in(kinds: Iterable[type]) -> Iterator[None]:
    """For the files that define these classes of modules."""
    files = (sys.modules.get(name) for name in {kind.__module__ for kind in kinds})
    spaces = [vars(file) for file in files if file is not None and _FUNCTION in vars(file)]
    with patched(((space, _FUNCTION), _turn) for space in spaces):
        try:
            _thread.is_ours = True
            yield
        finally:
            _thread.is_ours = False


def _turn(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    results = None
    if not torch.compiler.is_dynamo_compiling() and _thread.is_ours:
        with torch._C.DisableTorchFunction():
            results = _turned(original, args, kwargs)
    if results is None:
        return original(*args, **kwargs)
    return results[0] if len(results) == 1 else tuple(results)


def _turned(original: Callable[..., Any], args: Any, kwargs: Any) -> list[Tensor] | None:
    """It takes one or two tensors of heads, and then the cosines and the sines."""
    head_axis = kwargs.get(_HEAD_AXIS, 1)
    if len(args) not in (3, 4) or kwargs.keys() - {_HEAD_AXIS} or head_axis not in (1, 2):
        return None
    if not all(isinstance(value, Tensor) and is_plain(value) for value in args):
        return None
    *tensors, cos, sin = args
    if cos.ndim != 3 or len(cos) != 1 or (cos.shape, cos.dtype) != (sin.shape, sin.dtype):
        return None
    _, tokens, angles = cos.shape
    size = tensors[0].shape[-1]
    for tensor in tensors:
        if tensor.ndim != 4 or tensor.select(head_axis, 0).shape != (1, tokens, size):
            return None
    if (turned := _turned_size(original, len(tensors), size, angles, *kwargs.items())) is None:
        return None
    by_token = [tensor.movedim(head_axis, 2)[0] for tensor in tensors]
    results = heads.rotated(by_token, cos[0], sin[0], turned)
    return [result[None].movedim(2, head_axis) for result in results]


@functools.cache
def _turned_size(
    function: Callable[..., Any], count: int, size: int, angles: int, *options: tuple[str, Any]
) -> int | None:
    """How much of a head it turns, half with half. None if it does anything else.

    Its result is linear in each argument, so random ones tell it from any other such function.
    """
    generator = torch.Generator().manual_seed(0)
    drawn = functools.partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
    head_axis = dict(options).get(_HEAD_AXIS, 1)
    tensors = [drawn(1, 3, 2, size).movedim(2, head_axis) for _ in range(count)]
    cos, sin = drawn(2, 1, 3, angles)
    try:
        given = function(*tensors, cos, sin, **dict(options))
    except RuntimeError:  # it takes its axes in another order
        return None
    results = [given] if isinstance(given, Tensor) else given
    if len(results) != count or (count == 1) != isinstance(given, Tensor):
        return None
    for turned in angles, 2 * angles:
        if turned % 2 == 0 and turned <= size:
            tables = cos.tile(turned // angles), sin.tile(turned // angles)
            expected = [rotated(tensor, tables, head_axis) for tensor in tensors]
            if all(map(_is_close, results, expected)):
                return turned
    return None


def _is_close(result: Tensor, expected: Tensor) -> bool:
    return result.shape == expected.shape and result.allclose(expected, atol=1e-5)
