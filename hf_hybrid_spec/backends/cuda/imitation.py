"""CUDA graphs as a CPU can imitate them, for tests.

A replay runs just the recorded operations, on the very memory that they were recorded with. It
first traces the pass again, and fails if that would now use another address or Python value.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from hf_hybrid_spec.backends.cuda.waits import WaitWatch, forbidding_waits


class StaleGraph(AssertionError):
    """A real graph would have given a wrong result."""


class _Step(NamedTuple):
    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    results: list[Tensor]  # the memory that it fills anew


class _Tracing(threading.local):
    trace: "_Trace | None" = None


_thread = _Tracing()
_addressed = WeakValueDictionary[int, Tensor]()


def address_of(tensor: Tensor) -> int:
    """For a kernel that finds the tensor through a table, which it may until that is freed."""
    if tensor.is_cpu:
        _addressed[id(tensor)] = tensor
    return tensor.data_ptr()


def addressed() -> list[Tensor]:
    return list(_addressed.values())


def launch(function: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Run a kernel, or only note it if a pass is being recorded."""
    if _thread.trace is None:
        function(*args, **kwargs)
    else:
        _thread.trace.note(function, args, kwargs, [])


class _Trace(WaitWatch):
    """As in a capture, nothing is written to memory that was there before."""

    def __init__(self, device: torch.device, work: Callable[[], list[Tensor]]) -> None:
        super().__init__(device)
        self.steps: list[_Step] = []
        self.descriptions: list[Any] = []  # of the steps, equal for two traces of the same graph
        self._made: dict[int, int] = {}  # by its address, the number of each new storage
        try:
            _thread.trace = self
            with forbidding_waits(device, self):
                self.outputs = work()
        finally:
            _thread.trace = None

    def run(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a quantized weight turns this into operations on plain tensors
        if torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            self.note(func, args, kwargs, [])
            is_outside = isinstance(args[0], Tensor) and _address(args[0]) not in self._made
            return args[0] if is_outside and "out" not in kwargs else func(*args, **kwargs)
        result = func(*args, **kwargs)
        given = set(map(_address, _tensors((args, kwargs))))
        results = _tensors(result)
        if not given.issuperset(map(_address, results)):  # otherwise it has only made views
            self.note(func, args, kwargs, results)
        return result

    def note(self, function: Any, args: Any, kwargs: Any, results: list[Tensor]) -> None:
        for tensor in results:
            self._made.setdefault(_address(tensor), len(self._made))
        with torch._C._DisableTorchDispatch():
            # These aliases keep their memory and their shape, whatever becomes of the tensors.
            aliases = tree_map_only(Tensor, Tensor.detach, (args, kwargs, results))
        self.steps.append(_Step(function, *aliases))
        self.descriptions.append([function, *map(self._describe, tree_leaves((args, kwargs)))])

    def _describe(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return repr(value)
        memory = self._made.get(_address(value), _address(value))
        return memory, value.storage_offset(), value.shape, value.stride(), value.dtype


class ImitatedGraph:
    def __init__(self, device: torch.device, work: Callable[[], list[Tensor]]) -> None:
        self._trace = _Trace(device, work)

    def replay(self, work: Callable[[], list[Tensor]]) -> list[Tensor]:
        recorded = self._trace
        now = _Trace(recorded.device, work).descriptions
        for old, new in zip([*recorded.descriptions, None], [*now, None], strict=False):
            if old != new:
                raise StaleGraph(f"The graph holds {old}, but the pass would now run {new}.")
        with torch.autocast(recorded.device.type, enabled=False):  # its casts are among the steps
            for function, args, kwargs, results in recorded.steps:
                fresh = function(*args, **kwargs)
                for result, values in zip(results, _tensors(fresh), strict=False):
                    result.copy_(values)
        return recorded.outputs


class ImitatedRecorder(NamedTuple):
    device: torch.device

    def record(self, work: Callable[[], list[Tensor]]) -> ImitatedGraph:
        return ImitatedGraph(self.device, work)


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
