"""A model's graphs, one for each shape of pass that has earned it, and the buffer they all read."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Protocol

import torch
from torch import Tensor

from hf_hybrid_spec.backends.cuda.capture import CudaRecorder
from hf_hybrid_spec.backends.cuda.imitation import ImitatedRecorder
from hf_hybrid_spec.target.notices import log_once

# A pass is padded to one of these numbers of tokens. A wider one keeps a GPU busy as it is.
BUCKETS = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512)
# Recording takes the host about as long as two passes without a graph, so it waits for that many.
PASSES_TO_EARN = 2
_MAX_GRAPHS = 64
_FIRST_BUFFER = 2**18  # integers
_logger = logging.getLogger(__name__)

Work = Callable[[], list[Tensor]]


class RecordedPass(Protocol):
    def replay(self, work: Work) -> list[Tensor]:
        """The outputs, until the next replay of any graph. An imitation checks itself by `work`."""


class GraphRecorder(Protocol):
    def record(self, work: Work) -> RecordedPass:
        """Record `work` without doing it. It must just have been done, by this thread."""


def bucket_of(tokens: int) -> int:
    return next((bucket for bucket in BUCKETS if bucket >= tokens), tokens)


class Graphs:
    """Nothing here refers to the model. The pool's lock guards it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffer = torch.empty(0, dtype=torch.int32)
        self._fingerprint: Hashable = None
        self.recordings = self.replays = 0  # in all its life
        self.clear()

    def clear(self) -> None:
        self._graphs: dict[Hashable, RecordedPass | None] = {}  # None: it could not be recorded
        self._passes = Counter[Hashable]()
        self._recorder: GraphRecorder | None = None

    def load(self, packed: Tensor, fingerprint: Hashable) -> Tensor:
        """Put a pass into the buffer, and return that. Graphs of another `fingerprint` go."""
        if fingerprint != self._fingerprint:
            self.clear()
            self._fingerprint = fingerprint
        if len(packed) > len(self._buffer):
            self.clear()
            self._buffer = packed.new_zeros(max(2 * len(packed), _FIRST_BUFFER))
        self._buffer[: len(packed)].copy_(packed)
        return self._buffer

    def run(self, key: Hashable, work: Work) -> tuple[list[Tensor], bool]:
        """The outputs of `work`, and whether later passes of this `key` will be quicker."""
        if key in self._graphs:
            graph = self._graphs[key] = self._graphs.pop(key)  # the last to be used goes last
            return work() if graph is None else self._replay(graph, work), False
        outputs = work()
        self._passes[key] += 1
        if self._passes[key] >= PASSES_TO_EARN:
            del self._passes[key]
            self._graphs[key] = self._record_if_possible(work)
            if len(self._graphs) > _MAX_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
        return outputs, True

    def run_recorded(self, key: Hashable, work: Work) -> tuple[list[Tensor], bool]:
        """As `run`, but the outputs come from a graph, or else this raises."""
        graph = self._graphs.get(key)
        if graph is None:
            work()
            graph = self._graphs[key] = self._record(work)
        return self._replay(graph, work), True

    def _replay(self, graph: RecordedPass, work: Work) -> list[Tensor]:
        self.replays += 1
        return [output.clone() for output in graph.replay(work)]

    def _record(self, work: Work) -> RecordedPass:
        if self._recorder is None:
            is_cuda = self._device.type == "cuda"
            self._recorder = (CudaRecorder if is_cuda else ImitatedRecorder)(self._device)
        graph = self._recorder.record(work)
        self.recordings += 1
        return graph

    def _record_if_possible(self, work: Work) -> RecordedPass | None:
        try:
            return self._record(work)
        except Exception as error:
            _logger.debug("A capture failed.", exc_info=True)
            cause = type(error).__name__
            log_once(f"a CUDA graph could not be recorded ({cause}), so some passes run without.")
            return None
