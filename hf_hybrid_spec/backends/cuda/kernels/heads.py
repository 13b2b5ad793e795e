"""Turning the heads of queries and keys by their positions, and storing keys and values.

Each takes one or two tensors [tokens, heads, size] in one launch. Only their last axis must be
contiguous.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_hybrid_spec.backends.cuda.kernels.launching import launch, rows_of_program

_ELEMENTS = 2048  # that a program takes


def rotated(tensors: list[Tensor], cos: Tensor, sin: Tensor, turned: int) -> list[Tensor]:
    """The first half of each head's first `turned` numbers is turned with the second half.

    `cos` and `sin` are [tokens, turned], or half as wide if both halves share them.
    """
    first, size = tensors[0], tensors[0].shape[2]
    dtypes = (torch.promote_types(tensor.dtype, cos.dtype) for tensor in tensors)
    outputs = [first.new_empty(t.shape, dtype=d) for t, d in zip(tensors, dtypes, strict=True)]
    lanes = triton.next_power_of_2(size)
    rows = rows_of_program(first, lanes, _ELEMENTS)
    launch(
        _rotate,
        (sum(_programs(tensor, rows) for tensor in tensors),),
        *_operands(first, outputs[0]),
        *_operands(tensors[-1], outputs[-1]),
        *(cos.contiguous(), sin.contiguous(), len(first)),
        ANGLES=cos.shape[1],
        TURNED=turned,
        SIZE=size,
        LANES=lanes,
        ROWS=rows,
    )
    return outputs


def store(keys: Tensor, values: Tensor, into: list[Tensor], slots: Tensor) -> None:
    """Write each token's keys and values to its slot in a pool's two tensors."""
    lanes = triton.next_power_of_2(max(keys.shape[2], values.shape[2]))
    rows = rows_of_program(keys, lanes, _ELEMENTS)
    launch(
        _store,
        (_programs(keys, rows), 2),
        *_operands(keys, into[0]),
        *_operands(values, into[1]),
        *(slots, len(keys)),
        KEY_SIZE=keys.shape[2],
        VALUE_SIZE=values.shape[2],
        LANES=lanes,
        ROWS=rows,
    )


def _programs(heads: Tensor, rows: int) -> int:
    return triton.cdiv(heads.shape[0] * heads.shape[1], rows)


def _operands(source: Tensor, target: Tensor) -> tuple[Any, ...]:
    source = source if source.stride(2) == 1 else source.contiguous()
    return source, source.stride(0), source.stride(1), source.shape[1], target


@triton.jit(do_not_specialize=["tokens"])
def _rotate(
    first: tl.tensor,
    first_token_stride: tl.tensor,
    first_head_stride: tl.tensor,
    first_heads: tl.tensor,
    first_output: tl.tensor,
    second: tl.tensor,
    second_token_stride: tl.tensor,
    second_head_stride: tl.tensor,
    second_heads: tl.tensor,
    second_output: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    tokens: tl.tensor,
    ANGLES: tl.constexpr,
    TURNED: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    first_programs = (tokens * first_heads + ROWS - 1) // ROWS
    if tl.program_id(0) < first_programs:
        row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
        token, heads = _heads_at(first, first_token_stride, first_head_stride, first_heads, row)
        _turn(heads, first_output, row, token, tokens, cos, sin, ANGLES, TURNED, SIZE, LANES)
    else:
        row = (tl.program_id(0) - first_programs) * ROWS + tl.arange(0, ROWS)[:, None]
        token, others = _heads_at(
            second, second_token_stride, second_head_stride, second_heads, row
        )
        _turn(others, second_output, row, token, tokens, cos, sin, ANGLES, TURNED, SIZE, LANES)


@triton.jit
def _turn(
    heads: tl.tensor,
    output: tl.tensor,
    row: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    ANGLES: tl.constexpr,
    TURNED: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    lane = tl.arange(0, LANES)[None, :]
    is_inside = (token < tokens) & (lane < SIZE)
    is_turned = is_inside & (lane < TURNED)
    number = tl.load(heads + lane, is_inside).to(tl.float32)
    partner = tl.load(heads + (lane + TURNED // 2) % TURNED, is_turned, other=0.0).to(tl.float32)
    angle = token * ANGLES + lane % ANGLES
    cosine = tl.load(cos + angle, is_turned, other=1.0).to(tl.float32)
    sine = tl.load(sin + angle, is_turned, other=0.0).to(tl.float32)
    result = number * cosine + tl.where(lane < TURNED // 2, -partner, partner) * sine
    tl.store(output + row.to(tl.int64) * SIZE + lane, result, is_inside)


@triton.jit(do_not_specialize=["tokens"])
def _store(
    keys: tl.tensor,
    key_token_stride: tl.tensor,
    key_head_stride: tl.tensor,
    key_heads: tl.tensor,
    all_keys: tl.tensor,
    values: tl.tensor,
    value_token_stride: tl.tensor,
    value_head_stride: tl.tensor,
    value_heads: tl.tensor,
    all_values: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    is_real = row < tokens * key_heads
    slot = tl.load(slots + row // key_heads, is_real, other=0).to(tl.int64)
    target = slot * key_heads + row % key_heads
    if tl.program_id(1) == 0:
        _, key = _heads_at(keys, key_token_stride, key_head_stride, key_heads, row)
        is_key = is_real & (lane < KEY_SIZE)
        tl.store(all_keys + target * KEY_SIZE + lane, tl.load(key + lane, is_key), is_key)
    else:
        _, value = _heads_at(values, value_token_stride, value_head_stride, value_heads, row)
        is_value = is_real & (lane < VALUE_SIZE)
        tl.store(all_values + target * VALUE_SIZE + lane, tl.load(value + lane, is_value), is_value)


@triton.jit
def _heads_at(
    source: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    heads: tl.tensor,
    row: tl.tensor,
) -> tl.tensor:
    """The token of each row, which is one head of it, and where that head starts."""
    token = (row // heads).to(tl.int64)
    return token, source + token * token_stride + (row % heads).to(tl.int64) * head_stride
