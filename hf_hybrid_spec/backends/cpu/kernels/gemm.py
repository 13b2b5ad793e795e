"""`F.linear` on the compiled matmul, which reads the weights in place and sums in float32."""

import torch
from torch import Tensor

from hf_hybrid_spec.backends.cpu.kernels import native, structs
from hf_hybrid_spec.machine.memory import pin

MIN_PARALLEL_WEIGHTS = 128 * 128  # a smaller matmul is over before a second thread wakes


def supports(weight: Tensor) -> bool:
    """Whether `linear` runs the kernel for this weight on this machine."""
    alias = pin(weight)
    return alias is not None and alias.dim() == 2 and native.library(alias.dtype) is not None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` in the dtype of `x`, without gradients. PyTorch runs unsupported cases."""
    weights = pin(weight)
    library = None if weights is None else native.library(weights.dtype)
    inputs = _inputs(x)
    if library is None or weights is None or inputs is None or weights.shape[1:] != x.shape[-1:]:
        return torch.nn.functional.linear(x, weight, bias)
    rows, columns = weights.shape
    matrix = structs.Matrix(weights.data_ptr(), rows=rows, columns=columns)
    out = multiply(matrix, weights.dtype, inputs)
    if bias is not None:
        out += bias
    return out if x.dtype is torch.float32 else out.to(x.dtype)


def multiply(matrix: structs.Matrix, dtype: torch.dtype, inputs: Tensor) -> Tensor:
    """Multiplies contiguous float32 inputs by a matrix of any type, in a model of this dtype."""
    library = native.library(dtype)
    rows, columns = matrix.rows, matrix.columns
    assert library is not None and inputs.shape[-1] == columns and inputs.dtype is torch.float32
    tokens = inputs.numel() // columns
    packed = native.floats(tokens, columns + -columns % structs.STEP)
    out = native.floats(*inputs.shape[:-1], rows)
    threads = torch.get_num_threads() if rows * columns >= MIN_PARALLEL_WEIGHTS else 1
    shift = structs.shift_of([matrix], dtype.itemsize)
    operands = matrix.packed(), inputs.data_ptr(), tokens, shift
    library.linear(native.openmp(), threads, *operands, packed.data_ptr(), out.data_ptr())
    return out


def _inputs(x: Tensor) -> Tensor | None:
    if type(x) is not Tensor or x.dtype not in native.DTYPES or x.layout is not torch.strided:
        return None
    if x.is_nested or not x.dim() or (x.is_contiguous() and pin(x) is None):
        return None
    return pin(x.float().contiguous())
