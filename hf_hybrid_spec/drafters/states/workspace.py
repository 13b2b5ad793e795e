"""A draft network's graphs with the memory that they point to, which outlive a call."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.backends.cuda.graphs import Graphs, Work
from hf_hybrid_spec.backends.cuda.waits import Unrecordable, forbidding_waits
from hf_hybrid_spec.drafters.states.cache import RowCache
from hf_hybrid_spec.drafters.states.network import DraftNetwork
from hf_hybrid_spec.machine import memory
from hf_hybrid_spec.target.identity import has_parts, tensors_of
from hf_hybrid_spec.target.knowledge import knowledge_of
from hf_hybrid_spec.target.model import CausalLM
from hf_hybrid_spec.target.notices import log_once
from hf_hybrid_spec.target.taps import final_norm

_IDLE_SHARE = 1 / 16  # of the free memory, that a workspace may keep between calls


class Workspace:
    """One call uses it at a time. Nothing here refers to the network."""

    def __init__(self, device: torch.device, fingerprint: object) -> None:
        self.fingerprint = fingerprint
        self.cache, self.graphs = RowCache(), Graphs(device)
        self._device = device
        self._features = torch.empty(0)
        self._is_recordable: bool | None = None

    def load(self, integers: Tensor, features: Tensor, most: int) -> tuple[Tensor, Tensor]:
        """Copy a step's inputs to where graphs read them. Such a step has `most` features."""
        if len(self._features) < most:
            self._features = features.new_zeros((most, features.shape[1]))
        self._features[: len(features)].copy_(features)
        layout = self.cache.rows, self.cache.slots, len(self._features)
        buffer = self.graphs.load(integers.flatten(), layout)
        return buffer[: integers.numel()].view_as(integers), self._features

    def run(self, key: Hashable, work: Work) -> tuple[list[Tensor], bool]:
        """As `Graphs.run`."""
        if self._is_recordable is None:
            outputs = work()  # a first pass may still move tensors to the device
            self._is_recordable = self._never_waits(work)
            return outputs, True
        return self.graphs.run(key, work) if self._is_recordable else (work(), False)

    def _never_waits(self, work: Work) -> bool:
        try:
            with forbidding_waits(self._device):
                work()
        except Unrecordable as reason:
            log_once(f"the drafter runs without CUDA graphs: {reason}.")
            return False
        return True


class _Shelf:
    """Holds a network's workspace while no call uses it."""

    def __init__(self) -> None:
        self.idle: list[Workspace] = []  # at most one; threads may take it at any time
        memory.holders.add(self)

    @property
    def nbytes(self) -> int:
        return sum(workspace.cache.nbytes for workspace in self.idle[:])

    def shrink(self, nbytes: float) -> None:
        if nbytes < self.nbytes:
            self.idle.clear()

    def take(self) -> Workspace | None:
        try:
            return self.idle.pop()
        except IndexError:
            return None


@contextmanager
def borrowed_workspace(network: DraftNetwork, target: CausalLM) -> Iterator[Workspace]:
    """The one that the last call left, if its graphs still hold, or else a new one."""
    # These aliases keep the memory that the graphs read, whatever becomes of the modules.
    tensors = [tensor.detach() for tensor in _tensors_read(network, target)]
    kind = network.device.type
    is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    fingerprint = (
        torch.get_autocast_dtype(kind) if is_cast else None,
        [(tensor.data_ptr(), tensor.shape, tensor.dtype, tensor.device) for tensor in tensors],
    )
    shelf = knowledge_of(network.module).once(_Shelf, _Shelf)
    workspace = shelf.take()
    if workspace is None or workspace.fingerprint != fingerprint:
        workspace = Workspace(network.device, fingerprint)
    yield workspace
    shelf.idle[:] = [workspace]
    shelf.shrink(_IDLE_SHARE * memory.free_bytes(network.device))


def _tensors_read(network: DraftNetwork, target: CausalLM) -> list[Tensor]:
    """The network's, and those of the target's modules that it may borrow."""
    module = target.module
    borrowed = module.get_input_embeddings(), module.get_output_embeddings(), final_norm(module)
    owners: list[Any] = [network.module, *filter(None, borrowed)]
    return [tensor for owner in owners for tensor in filterfalse(has_parts, tensors_of(owner, ()))]
