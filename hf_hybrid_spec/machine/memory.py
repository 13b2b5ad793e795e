"""How much memory a device has free, and freeing what we keep only to save time."""

from typing import Protocol
from weakref import WeakSet

import psutil
import torch
from torch import Tensor, nn

from hf_hybrid_spec.machine import cgroups


class Holder(Protocol):
    """A prefix cache, a pool of slots, or the keeper of a model's 4-bit copy."""

    @property
    def nbytes(self) -> int: ...

    def shrink(self, nbytes: float) -> None:
        """Keep at most this much."""


class Lender(Protocol):
    """A holder of the memory that prefixes lie in. To drop those frees none until it is trimmed."""

    def trim(self) -> None:
        """Give back what nothing uses, but for a little."""


holders: WeakSet[Holder] = WeakSet()
lenders: WeakSet[Lender] = WeakSet()


def give_back(nbytes: float = float("inf"), spared: Holder | None = None) -> bool:
    """Free this much, from the smallest holder up, and lenders last. Returns whether any did."""
    has_freed = False
    others = (holder for holder in list(holders) if holder is not spared)
    for holder in sorted(others, key=lambda holder: (holder in lenders, holder.nbytes)):
        before = holder.nbytes
        holder.shrink(max(before - nbytes, 0))
        has_freed = has_freed or holder.nbytes < before
        nbytes -= before - holder.nbytes
    return has_freed


def trim_lenders() -> None:
    for lender in list(lenders):
        lender.trim()


def make_room(device: torch.device, nbytes: int) -> None:
    """Shrinks the holders until the device has `nbytes` free, as far as they can.

    A process that runs out of host memory is killed, and gets no error to recover from.
    """
    if not any(holder.nbytes for holder in list(holders)):
        return
    lack = nbytes - free_bytes(device)
    if lack > 0:
        give_back(lack)


def mapped_bytes() -> int:
    """The memory of this process's mapped files, such as weights. Linux counts it as free."""
    return getattr(psutil.Process().memory_info(), "shared", 0)


def free_bytes(device: torch.device) -> int:
    """The device's free memory, within a container's limit, with PyTorch's unused reserve."""
    backend = torch.get_device_module(device)
    if device.type != "cpu" and hasattr(backend, "mem_get_info"):
        unused = backend.memory_reserved(device) - backend.memory_allocated(device)
        return backend.mem_get_info(device)[0] + unused
    free = psutil.virtual_memory().available  # MPS shares the host's memory
    return max(int(min(free, cgroups.memory_room())), 0)


def has_ample_room(device: torch.device) -> bool:
    """Whether a GPU could spare a quarter of its memory, even when this process took the most."""
    if device.type != "cuda":
        return False
    free, total = torch.cuda.mem_get_info(device)
    available = free + torch.cuda.memory_reserved(device)
    return available - torch.cuda.max_memory_reserved(device) >= total / 4


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # The CPU's allocator, and that of MPS, raise a plain RuntimeError.
    phrases = ("can't allocate memory", "out of memory")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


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
