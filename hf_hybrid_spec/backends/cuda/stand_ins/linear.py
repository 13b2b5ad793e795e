"""Linear layers, plain or in 4 bits and with any LoRA, and the gated MLPs that are made of them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_hybrid_spec.backends import lora
from hf_hybrid_spec.backends.cuda.kernels.matmul import SILU
from hf_hybrid_spec.backends.cuda.kernels.projections import (
    DTYPES,
    FourBits,
    Projection,
    Projector,
    autocast_dtype,
    can_gate,
)
from hf_hybrid_spec.backends.cuda.kernels.tiles import FOUR_BIT_DEPTH
from hf_hybrid_spec.backends.cuda.stand_ins.knowing import (
    activation_of,
    can_skip,
    is_plain,
    names_in,
)
from hf_hybrid_spec.backends.modules import FOUR_BIT_LAYERS, Unsupported, class_of
from hf_hybrid_spec.target.intercepts import Interceptor
from hf_hybrid_spec.target.model import CausalLM

_SIBLINGS = "q_proj", "k_proj", "v_proj"  # which as a rule get the same input
# By all the names that an MLP's forward uses: its gate, its other first layer, and its last.
_MLPS = {
    frozenset({"act_fn", "gate_proj", "up_proj", "down_proj"}): (
        "gate_proj",
        "up_proj",
        "down_proj",
    ),
    frozenset({"F", "silu", "w1", "w2", "w3"}): ("w1", "w3", "w2"),
}
_NESTED_GROUP = 256  # quantized scales that share a scale


class LinearLayers:
    """For one pass."""

    def __init__(self, model: CausalLM, projector: Projector, reads_four_bits: bool) -> None:
        self._projector, self._reads_four_bits = projector, reads_four_bits
        head = model.module.get_output_embeddings()
        parts = head.modules() if isinstance(head, nn.Module) else ()
        self._heads = {p for p in parts if getattr(p, "out_features", 0) >= model.vocab_size}
        # By a layer that has run ahead of its call: the input, its version, and the result.
        self._ahead: dict[nn.Module, tuple[Tensor, int, Tensor]] = {}

    def interceptors(self, module: nn.Module) -> Iterator[tuple[nn.Module, Interceptor]]:
        """For the module and its children. A parent's must win over its children's own."""
        if (
            type(module) is nn.Linear
            or lora.is_layer(module)
            or class_of(module) in FOUR_BIT_LAYERS
        ):
            yield module, partial(self._layer, [module])
        elif (names := _MLPS.get(names_in(type(module).forward))) is not None:
            yield module, partial(self._mlp, module, names)
        elif len(siblings := list(filter(None, map(module._modules.get, _SIBLINGS)))) > 1:
            yield siblings[0], partial(self._layer, siblings)

    def together(self, layers: list[Any], inputs: Tensor) -> list[Tensor]:
        """Each layer's result, from one launch if that can be."""
        return self._results(layers, inputs) or [layer(inputs) for layer in layers]

    def _layer(self, layers: list[Any], call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs the first of the `layers`, and the others ahead of their calls."""
        if len(args) != 1 or kwargs:
            return call(*args, **kwargs)
        (inputs,) = args
        if layers[0] in self._ahead:
            given, version, result = self._ahead.pop(layers[0])
            if given is inputs and version == given._version:
                return result
        results = self._results(layers, inputs) or self._results(layers[:1], inputs)
        if results is None:
            return call(inputs)
        for layer, later in zip(layers[1:], results[1:], strict=False):
            self._ahead[layer] = inputs, inputs._version, later
        return results[0]

    def _mlp(
        self, mlp: Any, names: tuple[str, ...], call: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        gate, up, down = (getattr(mlp, name) for name in names)
        activation = activation_of(mlp) if "act_fn" in names_in(type(mlp).forward) else SILU
        if len(args) != 1 or kwargs or activation is None or not can_skip(mlp):
            return call(*args, **kwargs)
        (inputs,) = args
        with torch._C.DisableTorchFunction():
            projections = self._projections([gate, up], inputs)
            hidden = None
            if projections is not None and can_gate(*projections):
                gating, scaled = projections
                hidden = self._projector.gated(as_rows(inputs), gating, scaled, activation)
        return call(inputs) if hidden is None else down(hidden.view(*inputs.shape[:-1], -1))

    def _results(self, layers: list[Any], inputs: Tensor) -> list[Tensor] | None:
        with torch._C.DisableTorchFunction():  # which spares our own calls the stand-ins' mode
            if (projections := self._projections(layers, inputs)) is None:
                return None
            results = self._projector.each(as_rows(inputs), projections)
            return [result.view(*inputs.shape[:-1], -1) for result in results]

    def _projections(self, layers: list[Any], inputs: Tensor) -> list[Projection] | None:
        """None if one of the layers is not known."""
        projections = []
        for layer in layers:
            try:
                base, updates = lora.split(layer)
            except Unsupported:
                return None
            projection = self._base(base, inputs) if can_skip(base) else None
            matrices = [matrix for update in updates for matrix in update[:2]]
            if projection is None or not is_plain(*matrices):
                return None
            dtype = torch.float32 if layer in self._heads else projection.dtype
            projections.append(projection._replace(dtype=dtype, updates=updates))
        return projections

    def _base(self, layer: Any, inputs: Tensor) -> Projection | None:
        if type(layer) is nn.Linear:
            return dense_projection(inputs, layer.weight, layer.bias)
        if self._reads_four_bits and class_of(layer) in FOUR_BIT_LAYERS:
            return four_bit_projection(inputs, layer)
        return None


def dense_projection(inputs: Any, weight: Any, bias: Any = None) -> Projection | None:
    """What `linear` does with these, if our matmul can do that."""
    if not is_plain(inputs, weight, bias) or weight.shape[1:] != inputs.shape[-1:]:
        return None
    if bias is not None and (bias.shape != weight.shape[:1] or not bias.is_contiguous()):
        return None
    operands = autocast_dtype(inputs) or weight.dtype
    return Projection(weight, operands, operands, bias)


def four_bit_projection(inputs: Tensor, layer: Any) -> Projection | None:
    # A weight that was moved or wrapped may have lost its state, and the layer keeps another.
    state = getattr(layer.weight, "quant_state", None) or layer.quant_state
    columns, depth = layer.out_features, layer.in_features
    if state is None or getattr(state, "packing_format_for_cpu", False):
        return None
    is_whole = (
        tuple(state.shape) == (columns, depth) and layer.weight.nbytes == columns * depth // 2
    )
    if not is_whole or depth % FOUR_BIT_DEPTH or state.blocksize % FOUR_BIT_DEPTH:
        return None
    operands = autocast_dtype(inputs) or layer.compute_dtype or inputs.dtype
    if not is_plain(inputs, layer.bias) or operands not in DTYPES or inputs.shape[-1] != depth:
        return None
    nested: tuple[Any, ...] = None, None, None
    if state.nested:
        nested = state.state2.code, state.state2.absmax, state.offset
        if state.state2.blocksize != _NESTED_GROUP or not is_plain(*nested):
            return None
    codes = layer.weight.data.view(torch.uint8)  # FSDP's users store them under another dtype
    tensors = codes, state.code, state.absmax, *nested
    if any(tensor is not None and tensor.device != inputs.device for tensor in tensors):
        return None
    weight = FourBits(tensors, (columns, depth), state.blocksize)
    return Projection(weight, operands, inputs.dtype, layer.bias)


def as_rows(inputs: Tensor) -> Tensor:
    """As a `Projector` takes them."""
    return inputs.reshape(-1, inputs.shape[-1]).contiguous()
