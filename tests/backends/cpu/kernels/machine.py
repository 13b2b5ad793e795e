"""Runs tests at each vector width that this processor has, and on several threads."""

from contextlib import contextmanager

import pytest
import torch

from hf_hybrid_spec.backends.cpu.kernels import native

_WIDEST_FIRST = ["x86_64_v4+avx512vnni", *native.CPUS.values(), "baseline+dotprod", "baseline"]
_AS_WIDE = _WIDEST_FIRST[_WIDEST_FIRST.index(native.host_cpu()) :]
RUNNABLE = [cpu for cpu in _AS_WIDE if "dotprod" not in cpu or cpu == native.host_cpu()]


@pytest.fixture(params=_WIDEST_FIRST)
def each_width(request, monkeypatch):
    if request.param not in RUNNABLE:
        pytest.skip(f"this processor cannot run {request.param}")
    monkeypatch.setattr(native, "host_cpu", lambda: request.param)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def misaligned(tensor, offset):
    """A copy that starts `offset` elements into a cache line, as in a checkpoint, between NaNs."""
    memory = tensor.new_full((tensor.numel() + 64,), torch.nan)
    return memory[offset : offset + tensor.numel()].view(tensor.shape).copy_(tensor)
