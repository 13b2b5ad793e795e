"""A 4-bit copy of a fused decoder's matrices, and the pass that reads it in their place."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, count

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.backends.cpu.decoder import FusedDecoder
from hf_hybrid_spec.backends.cpu.feed import Feed
from hf_hybrid_spec.backends.cpu.kernels import native, structs
from hf_hybrid_spec.backends.cpu.kernels.structs import Matrix, OpKind
from hf_hybrid_spec.backends.cpu.program import LOGITS, AssembledProgram, Op, assemble

SAMPLE_TOKENS = 32  # of a text, whose activations show which columns matter
_FLOOR = 0.5  # of the mean, added to each column's mean square, since the sample is small
_SAMPLED_PLACES, _SAMPLED_BYTES = 4, 64  # of each matrix, to notice that the weights have changed
_numbers = count()


class QuantizedCopy:
    """A decoder's matrices, rounded to 4 bits.

    It owns its blocks and nothing of the model, so it may outlive a call and its decoder.
    """

    def __init__(
        self,
        decoder: FusedDecoder,
        text: Sequence[int],
        blocks: Tensor | None = None,
        is_gradual: bool = False,
    ) -> None:
        """`text` is like those that it will draft for. Only speed depends on that.

        `blocks` are those of an earlier copy of the same weights, which saves rounding them again.
        With `is_gradual` the matrices wait for `round`, and there is no program until `is_whole`.
        """
        self.number = next(_numbers)  # no other copy has it
        sizes = list(_sizes(decoder))
        self.nbytes = sum(sizes)
        self._sample = _sample_of(decoder)
        # NumPy asks for huge pages, which halve the time to fill so much memory.
        memory = np.zeros(self.nbytes + structs.LINE, np.uint8)
        aligned = -memory.ctypes.data % structs.LINE
        self.blocks = torch.from_numpy(memory[aligned : aligned + self.nbytes])
        self._addresses = list(accumulate(sizes[:-1], initial=self.blocks.data_ptr()))
        self._stretches: list[Tensor] = []  # of the last matrices, which are yet to be rounded
        if blocks is not None:
            self.blocks.copy_(blocks)
            return
        self._stretches = _stretches(decoder, text)
        if not is_gradual:
            self.round(decoder)

    @property
    def is_whole(self) -> bool:
        return not self._stretches

    def round(self, decoder: FusedDecoder, share: float = math.inf) -> None:
        """Round the next matrices, until they come to this `share` of all, or none is left."""
        threads = native.openmp(), torch.get_num_threads()
        matrices, sizes = _matrices(decoder), list(_sizes(decoder))
        left = share * self.nbytes
        while self._stretches and left > 0:
            index = len(matrices) - len(self._stretches)
            operands = matrices[index].packed(), self._stretches[0].data_ptr()
            decoder.library.round_to_int4(*threads, *operands, self._addresses[index])
            del self._stretches[0]
            left -= sizes[index]

    def is_of(self, decoder: FusedDecoder) -> bool:
        """Whether the weights look as they did. A change that this misses can only cost speed."""
        return self._sample == _sample_of(decoder)

    def program(self, decoder: FusedDecoder) -> AssembledProgram:
        """The decoder's pass over this copy. The copy must be kept alive while that runs.

        The likeliest logits are then computed again from the exact output layer, which is cheap
        and removes about a third of the copy's divergence from the target.
        """
        ops = list(decoder.weights.ops())
        addresses = iter(self._addresses)
        head = _head_of(ops)
        rescore = ops[head]._replace(kind=OpKind.RESCORE)
        for index, op in enumerate(ops):
            if _is_rounded(op):
                stride = decoder.library.int4_bytes(op.matrix.rows, op.matrix.columns)
                matrix = op.matrix._replace(data=next(addresses), type=structs.INT4, stride=stride)
                ops[index] = op._replace(matrix=matrix)
        ops.insert(head + 1, rescore)
        return assemble(tuple(ops), decoder.weights.dtype.itemsize)


def bytes_of_copy(decoder: FusedDecoder) -> int:
    return sum(_sizes(decoder))


def bytes_of_original(decoder: FusedDecoder) -> int:
    """The size of the matrices that the copy stands in for."""
    return sum(matrix.size for matrix in _matrices(decoder)) * decoder.weights.dtype.itemsize


def _head_of(ops: Sequence[Op]) -> int:
    """The index of the output layer's matmul, which only its adapters follow."""
    return next(index for index, op in enumerate(ops) if op.out.name == LOGITS)


def _is_rounded(op: Op) -> bool:
    return op.kind in (OpKind.MATMUL, OpKind.EXPERTS) and not op.is_sensitive


def _matrices(decoder: FusedDecoder) -> list[Matrix]:
    return [op.matrix for op in decoder.weights.ops() if _is_rounded(op)]


def _sizes(decoder: FusedDecoder) -> Iterator[int]:
    size = decoder.library.int4_bytes
    return (matrix.experts * size(matrix.rows, matrix.columns) for matrix in _matrices(decoder))


def _sample_of(decoder: FusedDecoder) -> list[object]:
    """Each matrix's shape, and a few of its bytes."""
    decoder.weights.check_in_place()
    sample: list[object] = [decoder.library]  # whose vector width decides the layout
    for matrix in _matrices(decoder):
        part = matrix.rows * matrix.columns * decoder.weights.dtype.itemsize // _SAMPLED_PLACES
        starts = (matrix.data + place * part for place in range(_SAMPLED_PLACES))
        sample += matrix.experts, matrix.rows, matrix.columns
        sample += (ctypes.string_at(start, min(part, _SAMPLED_BYTES)) for start in starts)
    return sample


def _stretches(decoder: FusedDecoder, text: Sequence[int]) -> list[Tensor]:
    """For each matrix, a factor for each column: the fourth root of its input's mean square."""
    ops = []
    places = []
    column = 0
    for op in decoder.weights.ops():
        if _is_rounded(op):
            ops.append(Op(OpKind.TAP, source=op.source, settings=(column,), is_lasting=True))
            places.append((column, op.matrix.columns, op.source.width))
            column += op.source.width
        ops.append(op)
    # An image's placeholder may lie outside the vocabulary.
    known = [token for token in text if 0 <= token < decoder.weights.input_vocab_size]
    tokens = [known[0], *known[1 - SAMPLE_TOKENS :]]
    feed = Feed(decoder.new_cache(), tokens, range(-1, len(tokens) - 1), 0)
    program = assemble(tuple(ops[: _head_of(ops)]), decoder.weights.dtype.itemsize)
    inputs = decoder.run(program, [feed])[1]
    # A text's first token is an attention sink, whose activations are like no other's.
    squares = inputs[1:].square_().mean(0).nan_to_num_(0.0, 0.0)
    stretches = []
    for start, columns, width in places:
        # Each expert has hidden units of its own, of which so short a sample says nothing.
        mean_squares = (
            squares[start : start + columns] if width == columns else squares.new_ones(columns)
        )
        relative = mean_squares / mean_squares.mean().clamp(min=1e-30)
        padding = 0, -columns % structs.STEP
        stretches.append(torch.nn.functional.pad((relative + _FLOOR) ** 0.25, padding))
    return stretches
