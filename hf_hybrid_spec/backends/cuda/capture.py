"""Recording a pass as a CUDA graph, in a way that other threads and later calls do not notice.

`torch.cuda.graph` waits for the whole device and empties the allocator's cache. If the capture
fails, it also leaves the thread on another stream. So the graph's own methods are called here.
"""

import functools
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

_LOW_MEMORY = 2**31  # bytes; during a capture, the allocator cannot free the blocks that it caches
_lock = threading.Lock()  # PyTorch allows a process one capture at a time
_failed: list[Any] = []  # graphs to which PyTorch's allocators may still point


class CudaGraph(NamedTuple):
    graph: Any
    outputs: list[Tensor]

    def replay(self, work: Callable[[], list[Tensor]]) -> list[Tensor]:
        self.graph.replay()
        return self.outputs


class CudaRecorder:
    """Its graphs share their memory, so a replay may overwrite the outputs of any of them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory = torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], list[Tensor]]) -> CudaGraph:
        with _lock:
            if torch.cuda.mem_get_info(self._device)[0] < _LOW_MEMORY:
                torch.cuda.empty_cache()
            try:
                with (
                    torch.cuda.stream(_stream_of(self._device)),
                    _new_workspaces(),
                    _no_collection(),
                ):
                    return self._capture(work)
            except BaseException:
                self._memory = (
                    torch.cuda.graph_pool_handle()
                )  # one without a graph cannot be reused
                raise

    def _capture(self, work: Callable[[], list[Tensor]]) -> CudaGraph:
        graph = torch.cuda.CUDAGraph()
        with ExitStack() as capture:
            with _spare_random_state(self._device):
                # In this mode, other threads may go on allocating and waiting for their streams.
                graph.capture_begin(self._memory, capture_error_mode="thread_local")
                capture.callback(self._end_capture, graph)
            return CudaGraph(graph, work())

    def _end_capture(self, graph: Any) -> None:
        """In older releases of PyTorch, a failure here leaves the allocator capturing."""
        try:
            graph.capture_end()
        except RuntimeError:
            _failed.append(graph)
            for name in "_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool":
                with suppress(AttributeError, RuntimeError):  # it was renamed, or is not needed
                    getattr(torch._C, name)(self._device.index, self._memory)
            raise


@functools.cache
def _stream_of(device: torch.device) -> Any:
    """Graphs share memory only if one stream has captured them.

    PyTorch hands out a few streams in turn. Those of high priority are seldom anyone else's.
    """
    return torch.cuda.Stream(device, priority=-1)


@contextmanager
def _spare_random_state(device: torch.device) -> Iterator[None]:
    """A capture that begins in this block takes hold of a copy of the device's random state.

    Older releases of PyTorch forbid all threads to draw from that state until the capture ends,
    and for good if it fails. Our graphs draw nothing.
    """
    generator = torch.cuda.default_generators[device.index]
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(state)


@contextmanager
def _new_workspaces() -> Iterator[None]:
    """Make cuBLAS take its workspace from the graphs' memory, and let go of it afterwards.

    `torch.compile` does the same when it records, and would so free any other that a graph used.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _no_collection() -> Iterator[None]:
    """Garbage may hold a graph, and to destroy one would spoil the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
