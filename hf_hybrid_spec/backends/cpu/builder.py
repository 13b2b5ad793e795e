"""Writes a list of operations over a model's weights, and checks every size that the kernels trust.

Each method adds the operations that stand for one small step of a forward. A method that makes a
new buffer takes its name, and returns it.
"""

from collections.abc import Hashable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_hybrid_spec.backends import lora
from hf_hybrid_spec.backends.cpu import formats
from hf_hybrid_spec.backends.cpu.kernels import native, structs
from hf_hybrid_spec.backends.cpu.kernels.structs import Matrix, OpKind
from hf_hybrid_spec.backends.cpu.pins import Pins
from hf_hybrid_spec.backends.cpu.program import NOTHING, Buffer, Op
from hf_hybrid_spec.backends.cpu.rotary import Rotary
from hf_hybrid_spec.backends.cpu.store import Layout, Shape
from hf_hybrid_spec.backends.modules import Unsupported, active_child, child


class Cached(NamedTuple):
    """One layer's keys and values, as attention finds them."""

    store: int
    part: int
    kv_heads: int
    head_size: int
    window: int  # 0 for none


def require(holds: object, what: str) -> None:
    if not holds:
        raise Unsupported(f"the model has an unknown shape of {what}")


class Builder(Pins):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.layout = Layout()
        self.ops: list[Op] = []
        self.quantized_layers: set[nn.Module] = set()  # that the operations read
        self.rotaries: dict[Rotary, int] = {}  # where each table lies in a token's angles
        self.taps: dict[Hashable, tuple[int, Op]] = {}  # each with the operation that it precedes

    def offer(self, name: Hashable, buffer: Buffer, is_lasting: bool = True) -> None:
        """Lets a drafter ask, by `name`, for what the buffer holds at this point of the pass."""
        self.taps[name] = len(self.ops), Op(OpKind.TAP, source=buffer, is_lasting=is_lasting)

    def constants(self, values: Tensor | None, *shape: int) -> Matrix:
        """A float32 copy of a few numbers, if there are any."""
        if values is None:
            return Matrix()
        require(values.is_cpu and values.shape == shape, "a small weight")
        self.tensors.append(native.floats(*shape).copy_(values.detach()))
        return Matrix(self.tensors[-1].data_ptr())

    def matrix(self, weight: Any, bias: Any, columns: int) -> Matrix:
        return formats.plain(self, weight, bias, columns)

    def rows_of(self, matrix: Matrix, first: int, stop: int) -> Matrix:
        require(0 <= first < stop <= matrix.rows, "a joined projection")
        data = matrix.data + first * matrix.columns * self.dtype.itemsize
        bias = matrix.bias + first * self.dtype.itemsize if matrix.bias else 0
        return matrix._replace(data=data, bias=bias, rows=stop - first)

    def embed(self, module: Any, name: str, scale: float = 1.0) -> Buffer:
        if module.max_norm is not None:
            raise Unsupported("the embedding has a max_norm")
        table = self.matrix(module.weight, None, module.weight.shape[1])
        self.ops.append(Op(OpKind.EMBED, Buffer(name, table.columns), NOTHING, table, (scale,)))
        return self.ops[-1].out

    def multiply(
        self, matrix: Matrix, name: str, source: Buffer, sensitive: bool = False
    ) -> Buffer:
        out = Buffer(name, matrix.rows)
        self.ops.append(Op(OpKind.MATMUL, out, source, matrix, is_sensitive=sensitive))
        return out

    def linear(
        self, parent: nn.Module, name: str, source: Buffer, out: str = "", sensitive: bool = False
    ) -> Buffer:
        """Applies the linear layer `name` of `parent`, which may be quantized or have LoRA.

        The new buffer has the name of the layer, unless `out` gives it another.
        """
        base, updates = lora.split(active_child(parent, name))
        matrix = formats.matrix_of(self, base, source.width)
        if formats.is_quantized(base):
            self.quantized_layers.add(base)
        result = self.multiply(matrix, out or name, source, sensitive)
        for down, up, scale in updates:
            matrix = formats.adapter_matrix(self, down, source.width)
            low_rank = self.multiply(matrix, "low rank", source, sensitive=True)
            matrix = formats.adapter_matrix(self, up, low_rank.width)
            change = self.multiply(matrix, "update", low_rank, sensitive=True)
            self.add(result, change, scale)
        return result

    def split(self, joined: Buffer, *cuts: int) -> list[Buffer]:
        """Copies the columns before, between and after the cuts into separate buffers."""
        spans = pairwise((0, *cuts, joined.width))
        return [
            self.gather(f"part {index}", (joined, start, stop - start, joined.width))
            for index, (start, stop) in enumerate(spans)
        ]

    def norm(
        self, gains: Any, name: str, source: Buffer, size: int, epsilon: float, offset: float = 0.0
    ) -> Buffer:
        """Applies an RMS norm to each `size` floats of a row. `gains` may be None."""
        require(size > 0 and source.width % size == 0, "a norm")
        matrix = Matrix(0 if gains is None else self.address(gains, size), rows=1, columns=size)
        self.ops.append(
            Op(OpKind.NORM, source._replace(name=name), source, matrix, (epsilon, offset))
        )
        return self.ops[-1].out

    def gate(self, out: Buffer, gates: Buffer, activation: int) -> Buffer:
        """out *= activation(gates), of which there may be one for the whole row."""
        require(gates.width in (1, out.width), "a gate")
        self.ops.append(Op(OpKind.GATE, out, gates, settings=(activation,)))
        return out

    def add(self, out: Buffer, source: Buffer, scale: float = 1.0) -> Buffer:
        require(out.width == source.width, "a block's output")
        self.ops.append(Op(OpKind.ADD, out, source, settings=(scale,)))
        return out

    def scale(self, out: Buffer, scale: float) -> Buffer:
        self.ops.append(Op(OpKind.SCALE, out, settings=(scale,)))
        return out

    def gather(self, name: str, *pieces: tuple[Buffer, int, int, int]) -> Buffer:
        """Copies pieces of other buffers side by side into a new one.

        A piece (source, start, size, stride) has `size` floats from `start` on, out of every
        `stride` floats of its source.
        """
        widths = [source.width // stride * size for source, _, size, stride in pieces]
        out = Buffer(name, sum(widths))
        for index, (source, start, size, stride) in enumerate(pieces):
            require(0 <= start < start + size <= stride and not source.width % stride, "heads")
            settings = start, size, stride, sum(widths[:index])
            self.ops.append(Op(OpKind.GATHER, out, source, settings=settings))
        return out

    def rope(self, heads: Buffer, size: int, table: Rotary) -> None:
        require(0 < table.width <= size and heads.width % size == 0, "rotary positions")
        if table not in self.rotaries:
            self.rotaries[table] = sum(earlier.width for earlier in self.rotaries)
        self.ops.append(Op(OpKind.ROPE, heads, settings=(self.rotaries[table], table.width, size)))

    def store(self, keys: Buffer, values: Buffer, size: int, window: int) -> Cached:
        heads = keys.width // size
        require(size % structs.KEY_TILE == 0 and heads > 0, "heads")
        require(keys.width == values.width == heads * size, "heads")
        for source in keys, values:
            place = self.layout.allot(Shape(size, window - 1 if window else None), heads)
            self.layout.tensors.append(place)
            self.ops.append(Op(OpKind.STORE, source=source, settings=place, is_lasting=True))
        return Cached(*self.layout.tensors[-2], size, window)

    def attend(self, queries: Buffer, cached: Cached, scale: float, sinks: Any = None) -> Buffer:
        require(queries.width % (cached.kv_heads * cached.head_size) == 0, "heads")
        heads = queries.width // cached.head_size
        out = queries._replace(name="attended")
        settings = *cached[:2], heads, *cached[2:], scale
        self.ops.append(Op(OpKind.ATTEND, out, queries, self.constants(sinks, heads), settings))
        return out

    def convolve(
        self, parent: nn.Module, name: str, layer: int, source: Buffer, activation: int
    ) -> Buffer:
        """Convolves each channel by itself over the last few tokens."""
        module = child(parent, name, nn.Conv1d)
        if module.bias is not None:
            raise Unsupported("a convolution has a bias, which lets padding change the text")
        taps = module.weight.shape[2]
        out = source._replace(name="convolved")
        require(taps <= structs.MAX_TAPS and module.dilation == (1,), "a convolution")
        self.address(module.weight, source.width, 1, taps)
        weights = self.constants(module.weight.data[:, 0].flip(1).T, taps, source.width)
        place = self.layout.allot(Shape(source.width, taps), 1)  # as many as Transformers keeps
        self.layout.recurrences[layer] = [place]
        self.ops.append(Op(OpKind.STORE, source=source, settings=place, is_lasting=True))
        self.ops.append(Op(OpKind.CONVOLVE, out, NOTHING, weights, (*place[:2], taps, activation)))
        return out

    def recur(self, net: Any, layer: int, projections: Buffer, gates: Buffer) -> Buffer:
        """Applies the gated delta rule of `net`. It must follow the same layer's convolution."""
        sizes = net.num_v_heads, net.num_k_heads, net.head_k_dim, net.head_v_dim
        heads, key_heads, key_size, value_size = sizes
        out = Buffer("recalled", heads * value_size)
        require(min(sizes) > 0 and not (heads % key_heads or key_size % 2), "recurrent heads")
        require(key_size <= structs.MAX_KEY_SIZE and gates.width == 2 * heads, "recurrent heads")
        require(projections.width == 2 * key_heads * key_size + out.width, "recurrent heads")
        decays = torch.stack([net.A_log.data.float().exp(), net.dt_bias.data.float()])
        shape = Shape(structs.UPDATE_FLOATS + key_size + value_size, 0, (key_size, value_size))
        place = self.layout.allot(shape, heads)
        self.layout.recurrences[layer].append(place)
        constants = self.constants(decays, 2, heads)
        settings = place.store, place.part, *sizes
        self.ops.append(
            Op(OpKind.RECUR, out, projections, constants, settings, side=gates, is_lasting=True)
        )
        return out
