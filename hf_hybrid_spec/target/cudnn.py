"""Keeping eager passes off cuDNN's attention.

It builds a plan for each new size and stride, which takes as long as a pass or three, and drafts
come in many sizes. PyTorch's other kernels need no plan.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.backends import cuda

_lock = threading.Lock()
_users: set[object] = set()


@contextmanager
def avoided(device: torch.device) -> Iterator[None]:
    """Turns cuDNN's attention off, unless `device` is the CPU.

    PyTorch's switch is for the whole process, so the last thread to leave turns it on again.
    It is left alone if the user has turned it off, or the kernel that would take its place.
    """
    user = object()
    try:
        with _lock:
            is_in_use = cuda.cudnn_sdp_enabled() and cuda.mem_efficient_sdp_enabled()
            if device.type != "cpu" and (_users or is_in_use):
                _users.add(user)
                cuda.enable_cudnn_sdp(False)
        yield
    finally:
        with _lock:
            if _users == {user}:
                cuda.enable_cudnn_sdp(True)
            _users.discard(user)
