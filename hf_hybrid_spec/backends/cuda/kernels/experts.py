"""A mixture's experts, with no read by the host.

A pair is a token with one of its choices, and is numbered `token * choices + choice`. The pairs are
sorted by expert, and cut into tiles of one expert each. So an expert that no token chose is not
read, and one with at most a tile of tokens is read once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_hybrid_spec.backends.cuda.kernels.launching import launch, rows_of_program
from hf_hybrid_spec.backends.cuda.kernels.matmul import activated, products
from hf_hybrid_spec.backends.cuda.kernels.projections import DTYPES, Projector, autocast_dtype
from hf_hybrid_spec.backends.cuda.kernels.tiles import experts_tile

_PAIRS_AT_ONCE = 512
_ELEMENTS = 1024  # of the result, that a program of `_mix` takes


class Routing:
    """Where the tokens of one layer go."""

    def __init__(self, projector: Projector, chosen: Tensor, experts: int, real: Tensor) -> None:
        """`chosen` is [tokens, choices]. The tokens from `real[0]` on are padding."""
        self._projector, self._chosen, self._real = projector, chosen.contiguous(), real
        self._experts = experts
        self._pairs = chosen.new_empty(chosen.numel(), dtype=torch.int32)
        self._counts = self._pairs.new_empty(experts)
        launch(
            _sort,
            (experts,),
            *(self._chosen, real, self._pairs, self._counts, len(chosen)),
            CHOICES=chosen.shape[1],
            LANES=_PAIRS_AT_ONCE,
        )

    def multiply(
        self, inputs: Tensor, weights: Tensor, bias: Tensor | None, activation: str | None = None
    ) -> Tensor:
        """For each pair, its own or its token's inputs times its expert's weights.

        These are [experts, columns, depth]. With an `activation`, the first half of the columns
        gates the second, and there is no bias. The rows of padding are left unwritten.
        """
        (tokens, choices), pairs = self._chosen.shape, len(self._pairs)
        matrices = 1 if activation is None else 2
        columns, operands = weights.shape[1] // matrices, autocast_dtype(inputs) or weights.dtype
        projector, share = self._projector, choices / self._experts
        tile = experts_tile(projector.processors, projector.band(tokens), share, operands, matrices)
        output = inputs.new_empty((pairs, columns), dtype=operands)
        launch(
            _multiply,
            (min(pairs, pairs // tile.rows + self._experts), triton.cdiv(columns, tile.columns)),
            *(inputs.contiguous(), weights, bias, output, self._pairs, self._counts),
            *(columns, weights.shape[2], *weights.stride()),
            PAIRS_OF_INPUT=pairs // len(inputs),
            EXPERTS=self._experts,
            EXPERT_LANES=triton.next_power_of_2(self._experts),
            ACTIVATION=activation,
            OPERANDS=DTYPES[operands],
            **tile.options,
        )
        return output

    def mix(self, results: Tensor, shares: Tensor, dtype: torch.dtype) -> Tensor:
        """The sum of each token's `results`, weighted by its `shares`, in its choices' order."""
        tokens, size = len(self._chosen), results.shape[1]
        output = results.new_empty((tokens, size), dtype=dtype)
        lanes = rows_of_program(results, 1, _ELEMENTS)
        launch(
            _mix,
            (triton.cdiv(output.numel(), lanes),),
            *(results.contiguous(), shares.contiguous(), self._chosen, self._real, output, tokens),
            CHOICES=self._chosen.shape[1],
            EXPERTS=self._experts,
            SIZE=size,
            LANES=lanes,
        )
        return output


@triton.jit(do_not_specialize=["tokens"])
def _sort(
    chosen: tl.tensor,
    real: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    CHOICES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Each program lists one expert's pairs, after those of all experts before it."""
    expert = tl.program_id(0)
    end = tl.minimum(tl.load(real), tokens) * CHOICES
    first = 0
    for start in range(0, end, LANES):
        pair = start + tl.arange(0, LANES)
        choice = tl.load(chosen + pair, pair < end, other=-1)
        first += tl.sum(((choice >= 0) & (choice < expert)).to(tl.int32))
    count = 0
    for start in range(0, end, LANES):
        pair = start + tl.arange(0, LANES)
        is_taken = tl.load(chosen + pair, pair < end, other=-1) == expert
        tl.store(pairs + first + count + tl.cumsum(is_taken.to(tl.int32), 0) - 1, pair, is_taken)
        count += tl.sum(is_taken.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def _multiply(
    inputs: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    expert_stride: tl.tensor,
    column_stride: tl.tensor,
    depth_stride: tl.tensor,
    PAIRS_OF_INPUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OPERANDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The grid's first axis has room for the most tiles that the pairs can come to."""
    lane = tl.arange(0, EXPERT_LANES)
    all_counts = tl.load(counts + lane, lane < EXPERTS, other=0)
    all_tiles = (all_counts + ROWS - 1) // ROWS
    is_before = tl.cumsum(all_tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_before.to(tl.int32)).to(tl.int64)
    if expert < EXPERTS:
        tile = tl.program_id(0) - tl.sum(tl.where(is_before, all_tiles, 0))
        first = tl.sum(tl.where(is_before, all_counts, 0))
        rank = tile * ROWS + tl.arange(0, ROWS)[:, None]
        is_row = rank < tl.load(counts + expert)
        pair = tl.load(pairs + first + rank, is_row, other=0).to(tl.int64)
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        rows = inputs + pair // PAIRS_OF_INPUT * depth
        starts = weights + expert * expert_stride + column * column_stride
        if ACTIVATION is None:
            sums, _ = products(
                rows, is_row, starts, None, column < columns,
                0, depth, depth, depth_stride, OPERANDS, DEPTH,
            )  # fmt: skip
        else:
            gates, ups = products(
                rows, is_row, starts, starts + columns * column_stride, column < columns,
                0, depth, depth, depth_stride, OPERANDS, DEPTH,
            )  # fmt: skip
            sums = activated(gates, ACTIVATION) * ups
        if bias is not None:
            sums += tl.load(bias + expert * columns + column, column < columns).to(tl.float32)
        tl.store(output + pair * columns + column, sums, is_row & (column < columns))


@triton.jit(do_not_specialize=["tokens"])
def _mix(
    results: tl.tensor,
    shares: tl.tensor,
    chosen: tl.tensor,
    real: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    CHOICES: tl.constexpr,
    EXPERTS: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    token = place // SIZE
    is_real = token < tl.minimum(tl.load(real), tokens)
    sums = tl.full((LANES,), 0.0, tl.float32)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        expert = tl.load(chosen + pair, is_real, other=-1)
        has_run = (expert >= 0) & (expert < EXPERTS)
        result = tl.load(results + pair * SIZE + place % SIZE, has_run, other=0.0)
        sums += result.to(tl.float32) * tl.load(shares + pair, has_run, other=0.0).to(tl.float32)
    tl.store(output + place, sums, token < tokens)
