"""Runs the kernels' threads as on Windows: through Intel's interface, which LLVM's runtime has."""

import ctypes.util

from hf_hybrid_spec.backends.cpu.kernels import native

native.RUNTIME = ctypes.util.find_library("omp") or "libomp.so.5"
(runtime,) = native.openmp()
runtime.parallel = runtime.barrier = None
assert runtime.kmp_fork
