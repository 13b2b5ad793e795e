"""The compiled kernels for this processor, and the threads that they run on."""

import ctypes
import functools
import logging
import sys
from ctypes import c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from hf_hybrid_spec.backends.cpu.kernels import structs
from hf_hybrid_spec.machine import libraries

DTYPES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
# Compiler targets with 16 and 8 lanes, by PyTorch's name. Any other processor gets 4 lanes.
CPUS = {"AVX512": "x86_64_v4", "AVX2": "x86_64_v3"}
# A target's instruction for dot products of bytes, by PyTorch's name, and the target with it.
DOT_PRODUCTS = {
    "x86_64_v4": ("avx512_vnni", "x86_64_v4+avx512vnni"),
    "baseline": ("dot", "baseline+dotprod"),  # Arm's
}
# Symbols resolve through a library's dependencies, except on Windows.
_WINDOWS_RUNTIME = Path(torch.__file__).parent / "lib" / "libiomp5md.dll"
RUNTIME = str(_WINDOWS_RUNTIME) if sys.platform == "win32" else torch._C.__file__
logger = logging.getLogger(__name__)


def cpu_features() -> dict[str, bool]:
    """The processor's features, by PyTorch's names.

    Older releases of PyTorch do not tell, and get no instruction that depends on this.
    """
    return getattr(torch.cpu, "get_capabilities", dict)()


@functools.cache
def host_cpu() -> str:
    cpu = CPUS.get(torch.backends.cpu.get_cpu_capability(), "baseline")
    feature, extended = DOT_PRODUCTS.get(cpu, ("", cpu))
    return extended if cpu_features().get(feature) else cpu


@functools.cache
def openmp() -> "ctypes.Array[structs.OpenMP] | None":
    """PyTorch's OpenMP runtime as the kernels take it, or None if it was built without one."""
    try:
        runtime = ctypes.CDLL(RUNTIME)
    except OSError:
        return None
    functions = (getattr(runtime, name, None) for name in structs.OPENMP.values())
    found = structs.OpenMP(*(ctypes.cast(function or 0, c_void_p) for function in functions))
    return (structs.OpenMP * 1)(found) if found.parallel or found.kmp_fork else None


def library(dtype: torch.dtype) -> ctypes.CDLL | None:
    """The kernels for weights of this dtype, or None if they are unavailable.

    Without PyTorch's threads they would run on one core, and lose to PyTorch on all of them.
    """
    return _library(dtype, host_cpu()) if dtype in DTYPES and openmp() is not None else None


@functools.cache
def _library(dtype: torch.dtype, cpu: str) -> ctypes.CDLL | None:
    try:
        compiled = libraries.load(f"kernels-{DTYPES[dtype]}-{cpu}", vars(structs))
    except OSError as error:
        logger.warning("Our CPU kernels cannot be loaded, so a slower path runs. %s", error)
        return None
    pointer, size = c_void_p, c_int64
    signatures = {  # each the result's type, and then the arguments'
        "linear": (None, pointer, size, pointer, pointer, size, size, pointer, pointer),
        "forward": (None, pointer),
        "workspace_floats": (size, pointer),
        "round_to_int4": (None, pointer, size, pointer, pointer, pointer),
        "int4_bytes": (size, size, size),
        "keep_updates": (None, pointer, size, pointer, size, size, size, size, size),
    }
    for name, (result, *arguments) in signatures.items():
        function = getattr(compiled, name)
        function.restype = result
        function.argtypes = arguments
    return compiled


def floats(*shape: int) -> Tensor:
    """Uninitialized float32 memory, whatever the default dtype and device."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")
