"""Launching the matmuls of matmul.py for linear layers, with their biases and LoRA."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv

from hf_hybrid_spec.backends.cuda.kernels import matmul, sums
from hf_hybrid_spec.backends.cuda.kernels.launching import launch
from hf_hybrid_spec.backends.cuda.kernels.tiles import four_bit_tile, processors_of, tile_for
from hf_hybrid_spec.backends.cuda.plan import band_of
from hf_hybrid_spec.backends.lora import LowRankUpdate

DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_MOST_MATRICES = 3  # in one launch
# A matrix with so few columns, such as LoRA's first, would keep few programs busy for long. So its
# depth is cut into spans, whose sums are then added in order.
_FEW_COLUMNS, _SPAN = 256, 512


class FourBits(NamedTuple):
    """A matrix in bitsandbytes' layout. The tensors are as `multiply_four_bits` takes them."""

    tensors: tuple[Tensor | None, ...]
    shape: tuple[int, int]
    group: int


class Projection(NamedTuple):
    weight: Tensor | FourBits  # [columns, depth]
    operands: torch.dtype  # that it is multiplied in
    dtype: torch.dtype  # of its result
    bias: Tensor | None = None
    updates: Sequence[LowRankUpdate] = ()

    @property
    def columns(self) -> int:
        return self.weight.shape[0]


class Projector:
    """The inputs of its methods are contiguous, [rows, depth]."""

    def __init__(self, device: torch.device, tile_bands: tuple[int, ...]) -> None:
        self.processors, self._tile_bands = processors_of(device), tile_bands

    def band(self, rows: int) -> int:
        return self._tile_bands[band_of(rows)]

    def each(self, inputs: Tensor, projections: Sequence[Projection]) -> list[Tensor]:
        """The result of each projection, from one launch if they are alike."""
        first = projections[0]
        if len(projections) > 1 and not _are_alike(projections):
            return [self.each(inputs, [projection])[0] for projection in projections]
        addends = [self._update(inputs, projection) for projection in projections]
        if isinstance(first.weight, FourBits):
            return [self._four_bits(inputs, first, addends[0])]
        is_bare = len(projections) == 1 and first.bias is None and not first.updates
        if is_bare and first.columns <= _FEW_COLUMNS and inputs.shape[1] > 2 * _SPAN:
            (spans,) = self._dense(inputs, [first._replace(dtype=torch.float32)], [None], _SPAN)
            return [sums.along(spans.view(len(inputs), -1, first.columns), 1, first.dtype)]
        return self._dense(inputs, projections, addends, inputs.shape[1])

    def gated(self, inputs: Tensor, gate: Projection, up: Projection, activation: str) -> Tensor:
        """The activation of one projection's result, times the other's. See `can_gate`."""
        if isinstance(up.weight, FourBits):
            (gates,) = self.each(inputs, [gate._replace(dtype=torch.float32)])
            return self._four_bits(inputs, up, self._update(inputs, up), gates, activation)
        rows, depth = inputs.shape
        output = inputs.new_empty((rows, up.columns), dtype=up.dtype)
        tile = tile_for(self.processors, self.band(rows), up.columns, up.operands, matrices=2)
        launch(
            matmul.multiply_gated,
            (cdiv(rows, tile.rows), cdiv(up.columns, tile.columns)),
            *(inputs, gate.weight, gate.bias, self._update(inputs, gate)),
            *(up.weight, up.bias, self._update(inputs, up), output, rows, up.columns, depth),
            ACTIVATION=activation,
            OPERANDS=DTYPES[up.operands],
            **tile.options,
        )
        return output

    def _update(self, inputs: Tensor, projection: Projection) -> Tensor | None:
        """What its adapters add to its result, in float32."""
        addend = None
        for down, up, scale in projection.updates:
            operands = autocast_dtype(inputs) or down.dtype
            (lowered,) = self.each(inputs, [Projection(down, operands, operands)])
            lifting = Projection(up, operands, torch.float32)
            (addend,) = self._dense(lowered, [lifting], [addend], len(down), scale)
        return addend

    def _dense(
        self,
        inputs: Tensor,
        projections: Sequence[Projection],
        addends: Sequence[Tensor | None],
        span: int,
        factor: float = 1.0,
    ) -> list[Tensor]:
        """Each result has a projection's columns once for each `span` of the depth."""
        (rows, depth), first = inputs.shape, projections[0]
        assert isinstance(first.weight, Tensor)
        spans, outputs, matrices = cdiv(depth, span), [], list[Any]()
        for projection, addend in zip(projections, addends, strict=True):
            output = inputs.new_empty((rows, spans * projection.columns), dtype=projection.dtype)
            matrices += projection.weight, projection.bias, addend, output, projection.columns
            outputs.append(output)
        matrices += [*matrices[:4], 0] * (_MOST_MATRICES - len(projections))
        widths = [projection.columns for projection in projections]
        tile = tile_for(self.processors, self.band(rows), sum(widths), first.operands)
        launch(
            matmul.multiply,
            (cdiv(rows, tile.rows), sum(cdiv(width, tile.columns) for width in widths), spans),
            *(inputs, *matrices, rows, depth, span, *first.weight.stride(), factor),
            OPERANDS=DTYPES[first.operands],
            **tile.options,
        )
        return outputs

    def _four_bits(
        self,
        inputs: Tensor,
        projection: Projection,
        addend: Tensor | None,
        gates: Tensor | None = None,
        activation: str = matmul.SILU,
    ) -> Tensor:
        (rows, depth), weight, columns = inputs.shape, projection.weight, projection.columns
        assert isinstance(weight, FourBits)
        output = inputs.new_empty((rows, columns), dtype=projection.dtype)
        tile = four_bit_tile(self.processors, self.band(rows), columns, projection.operands)
        launch(
            matmul.multiply_four_bits,
            (cdiv(rows, tile.rows), cdiv(columns, tile.columns)),
            *(inputs, *weight.tensors, projection.bias, addend, gates, output),
            *(rows, columns, depth),
            GROUP=weight.group,
            ACTIVATION=activation,
            OPERANDS=DTYPES[projection.operands],
            **tile.options,
        )
        return output


def can_gate(gate: Projection, up: Projection) -> bool:
    is_paired = isinstance(up.weight, FourBits) or _are_alike([gate, up])
    return is_paired and gate.columns == up.columns


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype in which PyTorch would now do a matmul on its device, if not in the weights'."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _are_alike(projections: Sequence[Projection]) -> bool:
    """Whether one launch can take them all."""
    forms = set[Any]()
    for weight, operands, dtype, bias, updates in projections:
        if not isinstance(weight, Tensor) or not weight.is_contiguous():
            return False
        forms.add((weight.dtype, operands, dtype, getattr(bias, "dtype", None), bool(updates)))
    return len(forms) == 1 and len(projections) <= _MOST_MATRICES
