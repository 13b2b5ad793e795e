"""The operations of a mixture of experts. csrc/experts.h says how they run."""

from typing import Any

from hf_hybrid_spec.backends.cpu.builder import Builder, require
from hf_hybrid_spec.backends.cpu.kernels import structs
from hf_hybrid_spec.backends.cpu.kernels.structs import Matrix, OpKind
from hf_hybrid_spec.backends.cpu.program import Buffer, Op
from hf_hybrid_spec.backends.modules import Unsupported
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.provenance import is_foreign


class Mixture:
    """One layer's experts, from the router's choice to the weighted sum of their outputs."""

    def __init__(
        self, build: Builder, scores: Buffer, chosen: int, normalizes: bool, factors: Any = None
    ) -> None:
        """A token takes the `chosen` experts of the highest scores.

        Their weights are the softmax over all scores, or with `normalizes` over theirs alone, and
        then times each expert's factor.
        """
        require(0 < chosen <= scores.width <= structs.MAX_EXPERTS, "experts")
        self._build = build
        self._experts = scores.width
        self._chosen = chosen
        self._routes = Buffer("routes", chosen * structs.CHOICE_FLOATS)
        constants = build.constants(factors, scores.width)
        build.ops.append(Op(OpKind.ROUTE, self._routes, scores, constants, (normalizes,)))
        build.ops.append(Op(OpKind.SORT, self._routes))

    def gated(self, experts: Any, source: Buffer, activation: int) -> Buffer:
        """Each expert is a gated MLP, whose first matrix has the gate's rows above the others."""
        both = self._matrix(experts, "gate_up_proj", source.width)
        size = both.rows // 2
        rows_of = self._build.rows_of
        gates = self._multiply(rows_of(both, 0, size), "experts' gates", source)
        hidden = self._multiply(rows_of(both, size, both.rows), "experts' hidden", source)
        self._build.gate(hidden, gates, activation)
        return self._finish(self._matrix(experts, "down_proj", size), hidden)

    def clamped(self, experts: Any, source: Buffer) -> Buffer:
        """Each expert is gpt-oss's clamped SwiGLU, with transposed weights and a bias."""
        both = self._matrix(experts, "gate_up_proj", source.width, structs.TRANSPOSED)
        require(both.rows % 2 == 0, "experts")
        pairs = self._multiply(both, "experts' gates", source)
        hidden = Buffer("experts' hidden", pairs.width // 2)
        settings = experts.alpha, experts.limit
        self._build.ops.append(Op(OpKind.SWIGLU, hidden, pairs, settings=settings))
        down = self._matrix(experts, "down_proj", both.rows // 2, structs.TRANSPOSED)
        return self._finish(down, hidden)

    def _finish(self, down: Matrix, hidden: Buffer) -> Buffer:
        outputs = self._multiply(down, "experts' outputs", hidden, is_sorted=True)
        out = Buffer("mixed", down.rows)
        self._build.ops.append(Op(OpKind.COMBINE, out, outputs, side=self._routes))
        return out

    def _matrix(
        self, experts: Any, name: str, columns: int, layout: int = structs.FLOATS
    ) -> Matrix:
        function = compat.experts_function(experts.config)
        if function and is_foreign(function):
            raise Unsupported("the experts' implementation is custom or replaced")
        build, count = self._build, self._experts
        is_transposed = layout == structs.TRANSPOSED
        require(experts.is_transposed == experts.has_bias == is_transposed, "experts")
        weight = experts._parameters[name]
        if is_transposed:
            rows = weight.shape[2]
            data = build.address(weight, count, columns, rows)
            bias = build.address(experts._parameters[f"{name}_bias"], count, rows)
        else:
            rows = weight.shape[1]
            data = build.address(weight, count, rows, columns)
            bias = 0
        return Matrix(data, bias, layout, rows, columns, count, weight.nbytes // count)

    def _multiply(
        self, matrix: Matrix, name: str, source: Buffer, is_sorted: bool = False
    ) -> Buffer:
        out = Buffer(name, self._chosen * matrix.rows)
        self._build.ops.append(Op(OpKind.EXPERTS, out, source, matrix, (is_sorted,), self._routes))
        return out
