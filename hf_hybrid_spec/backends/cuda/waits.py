"""Noticing what a CUDA graph cannot record, before a capture fails on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_READS = {"item", "is_nonzero", "equal", "allclose"}  # beside those that PyTorch tags
_HOST_METHODS = {Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_COPIES = {"_to_copy", "to", "copy_"}


class Unrecordable(Exception):
    """Its message says why a pass cannot be a graph, in words for the user."""


class WaitWatch(TorchDispatchMode):
    """Raises on an operation that reads from the device, uploads to it, or draws at random."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if _reads(func, name, args, kwargs):
            raise Unrecordable(f"its pass reads a value back from the device, in `{name}`")
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
            raise Unrecordable(f"its pass draws random numbers, in `{name}`")
        result = self.run(func, types, args, kwargs)
        is_new_data = name == "lift_fresh" and args[0].device == self.device
        if is_new_data or (name in _COPIES and _crosses(name, args, result)):
            raise Unrecordable("its pass moves a tensor between the host and the device")
        return result

    def run(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


class _MethodWatch(TorchFunctionMode):
    """On a CPU, these methods reach no operation."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HOST_METHODS:
            raise Unrecordable(f"its pass reads a value back from the device, in `{func.__name__}`")
        if func is Tensor.__setitem__ and _fills_by_mask(*args):
            args[0].masked_fill_(*args[1:])
            return None
        return func(*args, **kwargs or {})


def _fills_by_mask(tensor: Tensor, index: Any, value: Any) -> bool:
    """PyTorch runs such an assignment as `masked_fill_`, but only below what a watch can see."""
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
    return is_mask and index.shape == tensor.shape and type(value) in (bool, int, float)


@contextmanager
def forbidding_waits(device: torch.device, watch: WaitWatch | None = None) -> Iterator[None]:
    with _MethodWatch(), watch or WaitWatch(device):
        yield


def _reads(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name in _INDEXING:  # a mask is turned into indices, of which the host must know the number
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "repeat_interleave" and kwargs.get("output_size") is not None:
        return False
    if name == "one_hot":
        return len(args) < 2
    if name == "int8_vectorwise_quant":  # with a threshold, bitsandbytes looks for outliers
        return bool(args[1:] and args[1])
    tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
    return name in _READS or any(tag in func.tags for tag in tags)


def _crosses(name: str, args: Any, result: Any) -> bool:
    source = args[1] if name == "copy_" else args[0]
    return isinstance(result, Tensor) and source.device != result.device
