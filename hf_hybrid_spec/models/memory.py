"""How much memory a device has free."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")


def free_bytes(device: torch.device) -> int:
    """Counting what PyTorch has reserved and does not use, and within a container's limit."""
    backend = torch.get_device_module(device)
    if device.type != "cpu" and hasattr(backend, "mem_get_info"):
        unused = backend.memory_reserved(device) - backend.memory_allocated(device)
        return backend.mem_get_info(device)[0] + unused
    free = psutil.virtual_memory().available  # MPS shares the host's memory
    with suppress(OSError, ValueError):  # no cgroup, or its limit is "max"
        limit = int((_CGROUP / "memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return max(free, 0)


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator, and that of MPS, raise a plain RuntimeError."""
    words = ("can't allocate memory", "out of memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(each in str(error) for each in words)
    )
