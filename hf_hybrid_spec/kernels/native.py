"""The compiled kernels for this processor, and the rules for pointing them at tensors."""

import ctypes
import functools
from ctypes import c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor, nn

from hf_hybrid_spec.kernels import toolchain

SOURCE = Path(__file__).with_name("csrc") / "library.c"
DTYPES = {torch.float32: "FLOAT32", torch.bfloat16: "BFLOAT16", torch.float16: "FLOAT16"}
# Compiler targets with 16 and 8 lanes, by PyTorch's name. Any other processor gets 4 lanes.
CPUS = {"AVX512": "x86_64_v4", "AVX2": "x86_64_v3"}
# A target's instruction for dot products of bytes, by PyTorch's name, and the target with it.
DOT_PRODUCTS = {
    "x86_64_v4": ("avx512_vnni", "x86_64_v4+avx512vnni"),
    "baseline": ("dot", "baseline+dotprod"),  # Arm's
}
# The source does these by hand, and leaving them to the compiler doubles its time.
_FLAGS = ("-fno-vectorize", "-fno-slp-vectorize", "-fno-unroll-loops")
_OPENMP = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")


@functools.cache
def host_cpu() -> str:
    cpu = CPUS.get(torch.backends.cpu.get_cpu_capability(), "baseline")
    # Older releases of PyTorch do not tell. Their 4-bit copy runs without the instruction.
    features: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    feature, extended = DOT_PRODUCTS.get(cpu, ("", cpu))
    return extended if features.get(feature) else cpu


@functools.cache
def openmp() -> "ctypes.Array[c_void_p] | None":
    """The `OpenMP` of threads.h, or None where PyTorch has no GNU-compatible runtime."""
    try:
        runtime = ctypes.CDLL(torch._C.__file__)  # symbols resolve through its dependencies
        addresses = [ctypes.cast(getattr(runtime, name), c_void_p) for name in _OPENMP]
    except (AttributeError, OSError):
        return None
    return (c_void_p * len(addresses))(*addresses)


def library(dtype: torch.dtype) -> ctypes.CDLL | None:
    """The kernels for weights of this dtype, or None if they are unavailable.

    Without PyTorch's threads they would run on one core, and lose to PyTorch on all of them.
    """
    return _library(dtype, host_cpu()) if dtype in DTYPES and openmp() is not None else None


@functools.cache
def _library(dtype: torch.dtype, cpu: str) -> ctypes.CDLL | None:
    compiled = toolchain.load(SOURCE, cpu, (f"-D{DTYPES[dtype]}", *_FLAGS))
    if compiled is not None:
        pointer, size = c_void_p, c_int64
        compiled.linear.argtypes = pointer, size, pointer, pointer, size, size, pointer, pointer
        compiled.forward.argtypes = compiled.workspace_floats.argtypes = (pointer,)
        compiled.round_to_int4.argtypes = pointer, size, pointer, pointer, pointer
        compiled.keep_updates.argtypes = pointer, size, pointer, *[size] * 5
        compiled.digest.argtypes = pointer, size, pointer, size, pointer
        compiled.int4_bytes.argtypes = size, size
        compiled.linear.restype = compiled.forward.restype = compiled.digest.restype = None
        compiled.round_to_int4.restype = compiled.keep_updates.restype = None
        compiled.workspace_floats.restype = compiled.int4_bytes.restype = size
    return compiled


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


def floats(*shape: int) -> Tensor:
    """Uninitialized float32 memory, whatever the default dtype and device."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")
