"""How much memory a device has free, and freeing what we keep only to save time."""

from typing import Protocol
from weakref import WeakSet

import psutil
import torch
from torch import Tensor, nn

from hf_hybrid_spec.machine import cgroups


class Holder(Protocol):
    """A prefix cache, or the keeper of a model's 4-bit copy."""

    @property
    def nbytes(self) -> int: ...

    def shrink(self, nbytes: float) -> None:
        """Keep at most this much."""


holders: WeakSet[Holder] = WeakSet()


def give_back(nbytes: float = float("inf")) -> bool:
    """Free this much, from the smallest holder up. Returns whether any held some."""
    held = False
    for holder in sorted(holders, key=lambda own: own.nbytes):
        held, before = held or holder.nbytes > 0, holder.nbytes
        holder.shrink(max(before - nbytes, 0))
        nbytes -= before - holder.nbytes
    return held


def make_room(device: torch.device, nbytes: int) -> None:
    """A process that runs out of host memory is killed, and gets no error to recover from."""
    if any(own.nbytes for own in list(holders)) and (lack := nbytes - free_bytes(device)) > 0:
        give_back(lack)


def mapped_bytes() -> int:
    """Of the files that this process has mapped, such as weights. Linux counts them as free."""
    return getattr(psutil.Process().memory_info(), "shared", 0)


def free_bytes(device: torch.device) -> int:
    """Counting what PyTorch has reserved and does not use, and within a container's limit."""
    backend = torch.get_device_module(device)
    if device.type != "cpu" and hasattr(backend, "mem_get_info"):
        unused = backend.memory_reserved(device) - backend.memory_allocated(device)
        return backend.mem_get_info(device)[0] + unused
    free = psutil.virtual_memory().available  # MPS shares the host's memory
    return max(int(min(free, cgroups.memory_room())), 0)


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator, and that of MPS, raise a plain RuntimeError."""
    words = ("can't allocate memory", "out of memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(each in str(error) for each in words)
    )


def pin(tensor: Tensor) -> Tensor | None:
    """An alias of a plain, contiguous CPU tensor whose elements are all in memory, or None.

    The alias keeps that memory alive even if another thread replaces `tensor.data`.
    """
    if type(tensor) not in (Tensor, nn.Parameter):
        return None
    try:
        alias = tensor.data
        if not (alias.is_cpu and alias.is_contiguous() and alias.data_ptr()) or alias.is_neg():
            return None
        end = alias.storage_offset() * alias.itemsize + alias.nbytes
        return alias if end <= alias.untyped_storage().nbytes() else None
    except RuntimeError:  # sparse, nested and transformed tensors have no such storage
        return None
