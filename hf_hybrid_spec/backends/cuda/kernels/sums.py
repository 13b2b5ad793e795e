"""Norms and other sums within a token. The kernels' shapes depend only on a token's sizes.

Triton orders a sum by how it lays a tile out, which also follows from the operands' alignment and
strides. So these always get aligned, contiguous rows.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_hybrid_spec.backends.cuda.kernels.launching import launch, rows_of_program
from hf_hybrid_spec.backends.cuda.kernels.matmul import activated

_ELEMENTS = 2048  # that a program takes, unless one row of a norm has more
_ALIGNMENT = 16  # bytes


def normalized(
    inputs: Tensor,
    gains: Tensor | None,
    gain_offset: float,
    epsilon: float,
    dtype: torch.dtype,
    gates: Tensor | None = None,
) -> Tensor:
    """An RMSNorm along the last axis, times the SiLU of any `gates`."""
    if inputs.ndim == 4 and gates is None and inputs.stride(1) < inputs.stride(2):
        by_token = inputs.transpose(1, 2)  # as the heads lie, so that they need no copy
        return normalized(by_token, gains, gain_offset, epsilon, dtype).transpose(1, 2)
    size = inputs.shape[-1]
    count, lanes = inputs.numel() // size, triton.next_power_of_2(size)
    rows = rows_of_program(inputs, lanes, _ELEMENTS)
    output = inputs.new_empty(inputs.shape, dtype=dtype)
    launch(
        _normalize,
        (triton.cdiv(count, rows),),
        *(_aligned(inputs), gains, None if gates is None else _aligned(gates), output),
        *(count, gain_offset, epsilon),
        SIZE=size,
        LANES=lanes,
        ROWS=rows,
        num_warps=4 if lanes <= _ELEMENTS else 8,
    )
    return output


def along(inputs: Tensor, axis: int, dtype: torch.dtype, divisor: int = 1) -> Tensor:
    """The sums along an axis, which must not be negative."""
    terms, inner = inputs.shape[axis], math.prod(inputs.shape[axis + 1 :])
    output = inputs.new_empty(inputs.shape[:axis] + inputs.shape[axis + 1 :], dtype=dtype)
    lanes = min(triton.next_power_of_2(terms), _ELEMENTS) if inner == 1 else 4
    rows = rows_of_program(inputs, lanes, _ELEMENTS)
    launch(
        _add_up,
        (triton.cdiv(output.numel(), rows),),
        *(_aligned(inputs), output, output.numel(), float(divisor)),
        TERMS=terms,
        INNER=inner,
        LANES=lanes,
        ROWS=rows,
    )
    return output


def _aligned(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and not tensor.storage_offset() * tensor.itemsize % _ALIGNMENT:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@triton.jit(do_not_specialize=["count"])
def _normalize(
    inputs: tl.tensor,
    gains: tl.tensor,
    gates: tl.tensor,
    output: tl.tensor,
    count: tl.tensor,
    gain_offset: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None].to(tl.int64)
    lane = tl.arange(0, LANES)[None, :]
    is_inside = (row < count) & (lane < SIZE)
    numbers = tl.load(inputs + row * SIZE + lane, is_inside, other=0.0).to(tl.float32)
    result = numbers * tl.rsqrt(tl.sum(numbers * numbers, 1) / SIZE + epsilon)[:, None]
    if gains is not None:
        result *= tl.load(gains + lane, lane < SIZE).to(tl.float32) + gain_offset
    if gates is not None:
        result *= activated(tl.load(gates + row * SIZE + lane, is_inside).to(tl.float32), "silu")
    tl.store(output + row * SIZE + lane, result, is_inside)


@triton.jit(do_not_specialize=["count"])
def _add_up(
    inputs: tl.tensor,  # [outer, TERMS, INNER]
    output: tl.tensor,
    count: tl.tensor,  # of the sums
    divisor: tl.tensor,
    TERMS: tl.constexpr,
    INNER: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS).to(tl.int64)
    firsts = (inputs + row // INNER * (TERMS * INNER) + row % INNER)[:, None]
    sums = tl.full((ROWS, LANES), 0.0, tl.float32)
    for start in range(0, TERMS, LANES):
        term = start + tl.arange(0, LANES)[None, :]
        is_term = (row[:, None] < count) & (term < TERMS)
        sums += tl.load(firsts + term * INNER, is_term, other=0.0).to(tl.float32)
    tl.store(output + row, tl.sum(sums, 1) / divisor, row < count)
