"""Matmuls that read weights [columns, depth] where they lie, and sum in float32.

The inputs are [rows, depth]. A bias [columns] and an addend [rows, columns] may each be None. The
grid's first axis takes the rows, so programs that run together share their weights.
"""

import triton
import triton.language as tl

SILU, GELU = "silu", "gelu"  # the second is the approximation by tanh


@triton.jit(do_not_specialize=["rows"])
def multiply(
    inputs: tl.tensor,
    weights_0: tl.tensor,
    bias_0: tl.tensor,
    addend_0: tl.tensor,
    output_0: tl.tensor,  # [rows, spans, columns]
    columns_0: tl.tensor,
    weights_1: tl.tensor,  # the other two have the same types, and may have no columns
    bias_1: tl.tensor,
    addend_1: tl.tensor,
    output_1: tl.tensor,
    columns_1: tl.tensor,
    weights_2: tl.tensor,
    bias_2: tl.tensor,
    addend_2: tl.tensor,
    output_2: tl.tensor,
    columns_2: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    span: tl.tensor,  # of the depth, that one program sums; the grid's third axis takes the spans
    column_stride: tl.tensor,
    depth_stride: tl.tensor,
    factor: tl.tensor,  # of the products
    OPERANDS: tl.constexpr,  # the dtype that the inputs and the weights are multiplied in
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The inputs times up to three matrices, whose columns follow each other in the grid."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None].to(tl.int64)
    blocks_0 = (columns_0 + COLUMNS - 1) // COLUMNS
    blocks_1 = (columns_1 + COLUMNS - 1) // COLUMNS
    block = tl.program_id(1)
    matrix = (block >= blocks_0).to(tl.int32) + (block >= blocks_0 + blocks_1).to(tl.int32)
    block -= _of(matrix, 0, blocks_0, blocks_0 + blocks_1)
    column = block * COLUMNS + tl.arange(0, COLUMNS)[None, :].to(tl.int64)
    columns = _of(matrix, columns_0, columns_1, columns_2)
    starts = _of(matrix, weights_0, weights_1, weights_2) + column * column_stride
    begin = tl.program_id(2) * span
    end = tl.minimum(begin + span, depth)
    sums, _ = products(
        inputs + row * depth, row < rows, starts, None, column < columns,
        begin, end, depth, depth_stride, OPERANDS, DEPTH,
    )  # fmt: skip
    sums *= factor
    if bias_0 is not None:
        bias = _of(matrix, bias_0, bias_1, bias_2)
        sums = _completed(sums, bias, None, row, rows, column, columns)
    if addend_0 is not None:
        addend = _of(matrix, addend_0, addend_1, addend_2)
        sums = _completed(sums, None, addend, row, rows, column, columns)
    output = _of(matrix, output_0, output_1, output_2)
    place = (row * tl.num_programs(2) + tl.program_id(2)) * columns + column
    tl.store(output + place, sums, (row < rows) & (column < columns))


@triton.jit
def _of(matrix: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    """One loop serves all matrices, since each loop would get shared memory of its own."""
    return tl.where(matrix == 0, first, tl.where(matrix == 1, second, third))


@triton.jit(do_not_specialize=["rows"])
def multiply_gated(
    inputs: tl.tensor,
    gate_weights: tl.tensor,
    gate_bias: tl.tensor,
    gate_addend: tl.tensor,
    up_weights: tl.tensor,
    up_bias: tl.tensor,
    up_addend: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    ACTIVATION: tl.constexpr,
    OPERANDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The activation of the inputs times one matrix, times the inputs times another."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None].to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :].to(tl.int64)
    gates, ups = products(
        inputs + row * depth, row < rows, gate_weights + column * depth,
        up_weights + column * depth, column < columns, 0, depth, depth, 1, OPERANDS, DEPTH,
    )  # fmt: skip
    gates = _completed(gates, gate_bias, gate_addend, row, rows, column, columns)
    ups = _completed(ups, up_bias, up_addend, row, rows, column, columns)
    result = activated(gates, ACTIVATION) * ups
    tl.store(output + row * columns + column, result, (row < rows) & (column < columns))


@triton.jit(do_not_specialize=["rows"])
def multiply_four_bits(
    inputs: tl.tensor,
    codes: tl.tensor,  # two weights a byte, the first in its high half
    levels: tl.tensor,  # the 16 numbers that a code can stand for
    scales: tl.tensor,  # of each `GROUP` weights; these are codes too, if the next three are given
    scale_levels: tl.tensor,
    scale_scales: tl.tensor,  # of each 256 scales
    scale_offset: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    gates: tl.tensor,  # [rows, columns] or None: their activation multiplies the result
    output: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,  # a multiple of 64
    GROUP: tl.constexpr,  # so is this
    ACTIVATION: tl.constexpr,
    OPERANDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The inputs times a matrix in bitsandbytes' NF4 or FP4.

    It loads one step ahead by itself. With more stages, Triton would also send each look-up of a
    level through shared memory.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None].to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS).to(tl.int64)
    lane = tl.arange(0, DEPTH)[None, :]
    is_column = column[:, None] < columns
    first_weight = column[:, None] * depth
    pairs = _codes_at(codes, column[:, None], is_column, 0, depth, DEPTH)
    sums = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for step in range(0, (depth + DEPTH - 1) // DEPTH):
        next_pairs = _codes_at(codes, column[:, None], is_column, step + 1, depth, DEPTH)
        is_input = (row < rows) & (step * DEPTH + lane < depth)
        numbers = tl.load(inputs + row * depth + step * DEPTH + lane, is_input, other=0.0)
        group_start = step * DEPTH + tl.arange(0, DEPTH // 64)[None, :] * 64
        group = (first_weight + group_start) // GROUP
        is_group = is_column & (group_start < depth)
        scale = tl.load(scales + group, is_group, other=0)
        if scale_levels is not None:
            scale = tl.load(scale_levels + scale.to(tl.int32))
            scale *= tl.load(scale_scales + group // 256, is_group, other=0.0)
            scale += tl.load(scale_offset).to(tl.float32)
        unscaled = tl.load(levels + tl.interleave(pairs >> 4, pairs & 15).to(tl.int32))
        weights = tl.reshape(unscaled, (COLUMNS, DEPTH // 64, 64)) * scale[:, :, None]
        weights = tl.reshape(weights, (COLUMNS, DEPTH)).to(OPERANDS)
        sums = _added(sums, numbers, tl.trans(weights), OPERANDS)
        pairs = next_pairs
    sums = _completed(sums, bias, addend, row, rows, column[None, :], columns)
    place = row * columns + column[None, :]
    is_inside = (row < rows) & (column[None, :] < columns)
    if gates is not None:
        sums *= activated(tl.load(gates + place, is_inside), ACTIVATION)
    tl.store(output + place, sums, is_inside)


@triton.jit
def _codes_at(
    codes: tl.tensor,
    column: tl.tensor,
    is_column: tl.tensor,
    step: tl.tensor,
    depth: tl.tensor,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    column_bytes = depth // 64 * 32  # so the compiler knows that it can load 16 at once
    byte = step * (DEPTH // 2) + tl.arange(0, DEPTH // 2)[None, :]
    return tl.load(codes + column * column_bytes + byte, is_column & (byte < column_bytes), other=0)


@triton.jit
def products(
    rows: tl.tensor,  # [ROWS, 1]: where each starts
    is_row: tl.tensor,
    columns: tl.tensor,  # [1, COLUMNS]: where the weights of each start
    other_columns: tl.tensor,  # the same for a second matrix, or None
    is_column: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,  # the depth, or a multiple of DEPTH
    depth: tl.tensor,
    depth_stride: tl.tensor,
    OPERANDS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """The sums for each of the two matrices, from `begin` to `end` in order."""
    sums = tl.full((rows.shape[0], columns.shape[1]), 0.0, tl.float32)
    other_sums = sums
    for start in range(begin, end, DEPTH):
        lane = start + tl.arange(0, DEPTH)
        numbers = tl.load(rows + lane[None, :], is_row & (lane[None, :] < depth), other=0.0)
        is_weight = is_column & (lane[:, None] < depth)
        weights = tl.load(columns + lane[:, None] * depth_stride, is_weight, other=0.0)
        sums = _added(sums, numbers, weights, OPERANDS)
        if other_columns is not None:
            weights = tl.load(other_columns + lane[:, None] * depth_stride, is_weight, other=0.0)
            other_sums = _added(other_sums, numbers, weights, OPERANDS)
    return sums, other_sums


@triton.jit
def activated(gates: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    steepened = gates
    if ACTIVATION == "gelu":  # (1 + tanh(x)) / 2 is the sigmoid of 2 * x
        steepened = 1.5957691216057308 * (gates + 0.044715 * gates * gates * gates)
    return gates / (1 + tl.exp(-steepened))


@triton.jit
def _added(
    sums: tl.tensor, numbers: tl.tensor, weights: tl.tensor, OPERANDS: tl.constexpr
) -> tl.tensor:
    if tl.float32 == OPERANDS:  # three products of TF32 come close to it, and use tensor cores
        sums = tl.dot(numbers.to(OPERANDS), weights.to(OPERANDS), sums, input_precision="tf32x3")
    else:
        sums = tl.dot(numbers.to(OPERANDS), weights.to(OPERANDS), sums)
    return sums


@triton.jit
def _completed(
    sums: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:
    if bias is not None:
        sums += tl.load(bias + column, column < columns).to(tl.float32)
    if addend is not None:
        sums += tl.load(addend + row * columns + column, (row < rows) & (column < columns))
    return sums
