"""A pass whose wide matmuls are taken out of the compiled loop, so that each can pick its route."""

import ctypes
import math

import torch
from torch import Tensor

from hf_hybrid_spec.backends.cpu import routes
from hf_hybrid_spec.backends.cpu.kernels import structs
from hf_hybrid_spec.backends.cpu.program import AssembledProgram


def run_routed(
    library: ctypes.CDLL, call: structs.Pass, program: AssembledProgram, dtype: torch.dtype
) -> None:
    """Runs each wide matmul by its fastest route, and the operations between in the compiled loop.

    `dtype` is that of the weights.
    """
    tokens = call.all.tokens

    def buffer(offset: int, width: int) -> Tensor:
        return _tensor_at(call.workspace + 4 * offset * tokens, torch.float32, tokens, width)

    for index, matrix, reads, writes in program.products:
        if min(matrix.rows, matrix.columns) < routes.MIN_WIDTH:
            continue
        call.stop = index
        library.forward(ctypes.byref(call))
        weight = _tensor_at(matrix.data, dtype, matrix.rows, matrix.columns)
        bias = _tensor_at(matrix.bias, dtype, matrix.rows) if matrix.bias else None
        buffer(*writes).copy_(routes.linear(buffer(*reads), weight, bias))
        call.first = index + 1
    call.stop = program.count
    library.forward(ctypes.byref(call))


def _tensor_at(address: int, dtype: torch.dtype, *shape: int) -> Tensor:
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
