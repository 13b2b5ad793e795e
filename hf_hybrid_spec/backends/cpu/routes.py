"""Other ways to run a prefill's matmuls with float32's accuracy, for processors with matrix units.

Our own kernel uses the vector units, and on most processors nothing is faster.
"""

import ctypes
import functools
import platform
import sys
from ctypes import c_float, c_int, c_void_p

import torch
from torch import Tensor

from hf_hybrid_spec.backends.autotune import Autotuner, Matmul
from hf_hybrid_spec.backends.cpu.kernels import gemm, native

MIN_TOKENS, MIN_WIDTH = 64, 512  # a smaller matmul cannot keep matrix units busy
# How many times as fast as ours PyTorch's bfloat16 matmul is, by PyTorch's name for the feature.
# The last is Arm's.
_BFLOAT16_GAINS = {"amx_bf16": 4.0, "avx512_bf16": 2.0, "bf16": 2.0}
_BLOCK_WEIGHTS = 2**21  # widened at a time
_ROW_MAJOR, _AS_IT_IS, _TRANSPOSED = 101, 111, 112  # CBLAS's constants
_tuners: dict[tuple[object, ...], Autotuner] = {}


def bfloat16_gain() -> float:
    """PyTorch reaches these units through oneDNN."""
    features = native.cpu_features() if torch.backends.mkldnn.is_available() else {}
    return max([1.0, *(gain for name, gain in _BFLOAT16_GAINS.items() if features.get(name))])


def has_matrix_units() -> bool:
    """Apple's are for float32, and PyTorch reaches them through Accelerate."""
    return bfloat16_gain() > 1 or (sys.platform, platform.machine()) == ("darwin", "arm64")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` of float32 inputs, by the route that has measured fastest for such a matrix."""
    key = weight.shape, weight.dtype, torch.get_num_threads()
    if key not in _tuners:
        routes: list[Matmul] = [gemm.linear, widened]
        if weight.dtype is torch.bfloat16 and _mkl_gemm() is not None:
            routes.append(in_terms)
        _tuners[key] = Autotuner(routes)
    return _tuners[key](x, weight, bias)


def widened(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """PyTorch's float32 matmul, on a block of the weights at a time."""
    blocks = weight.split(max(_BLOCK_WEIGHTS // weight.shape[1], 1))
    out = torch.cat([x @ block.float().T for block in blocks], 1)
    return out if bias is None else out.add_(bias)


def in_terms(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Three bfloat16 terms add up to a float32 exactly, and their products are summed in float32.

    PyTorch's own bfloat16 matmul would round the sums, so this calls the MKL inside it.
    """
    (tokens, columns), rows, multiply = x.shape, len(weight), _mkl_gemm()
    assert multiply is not None and weight.is_contiguous()
    terms, rest = x.new_empty((3, tokens, columns), dtype=torch.bfloat16), x
    for term in terms:
        rest = rest - term.copy_(rest)
    products, layout = native.floats(3, tokens, rows), (_ROW_MAJOR, _AS_IT_IS, _TRANSPOSED)
    operands = terms.data_ptr(), columns, weight.data_ptr(), columns
    multiply(*layout, 3 * tokens, rows, columns, 1.0, *operands, 0.0, products.data_ptr(), rows)
    out = products[2].add_(products[1]).add_(products[0])
    return out if bias is None else out.add_(bias)


@functools.cache
def _mkl_gemm() -> "ctypes._FuncPointer | None":
    function = getattr(ctypes.CDLL(native.RUNTIME), "cblas_gemm_bf16bf16f32", None)
    if function is not None:
        matrix, function.restype = (c_void_p, c_int), None
        function.argtypes = *[c_int] * 6, c_float, *matrix, *matrix, c_float, *matrix
    return function
