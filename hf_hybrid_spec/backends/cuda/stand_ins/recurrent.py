"""The recurrent layers of Qwen3.5, Qwen3-Next and LFM2, whose own code takes only one chain."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_hybrid_spec.backends.cuda.kernels import recurrent
from hf_hybrid_spec.backends.cuda.memories import MemoryLayout, RecurrentSizes
from hf_hybrid_spec.backends.cuda.packing import Fields
from hf_hybrid_spec.backends.cuda.stand_ins.knowing import can_skip, is_plain
from hf_hybrid_spec.backends.cuda.waits import Unrecordable
from hf_hybrid_spec.target.intercepts import Interceptor
from hf_hybrid_spec.target.provenance import library_of

_DELTA_NETS = {"Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet", "Qwen3NextGatedDeltaNet"}
_SHORT_CONVOLUTIONS = {"Lfm2ShortConv", "Lfm2MoeShortConv"}
_KINDS = _DELTA_NETS | _SHORT_CONVOLUTIONS

Together = Callable[[list[Any], Tensor], list[Tensor]]  # runs some linear layers on one input


def layout_of(model: nn.Module) -> MemoryLayout | None:
    """None if it has no such layers. Raises `Unrecordable` if we cannot stand in for them."""
    known: list[Any] = list(filter(_is_known, model.modules()))
    layers = {module.layer_idx: _sizes(module) for module in known}
    if not layers:
        return None
    sizes, *others = set(layers.values())
    if others:
        raise Unrecordable("its recurrent layers differ in size")
    return MemoryLayout(tuple(sorted(layers)), sizes)


def _is_known(module: nn.Module) -> bool:
    return type(module).__name__ in _KINDS and library_of(module) == "transformers"


def _sizes(module: Any) -> RecurrentSizes:
    is_delta_net = type(module).__name__ in _DELTA_NETS
    convolution = module.conv1d if is_delta_net else module.conv
    is_stock = type(convolution) is nn.Conv1d and can_skip(convolution) and can_skip(module)
    if not (is_stock and is_plain(convolution.weight) and convolution.dilation == (1,)):
        raise Unrecordable("a recurrent layer is wrapped, or its convolution has an adapter")
    if convolution.bias is not None:
        raise Unrecordable("a convolution has a bias, which lets padding change the text")
    channels, _, taps = convolution.weight.shape
    if not is_delta_net:
        return RecurrentSizes(taps, channels)
    if module.activation not in ("silu", "swish"):
        raise Unrecordable("a delta net has an unknown activation")
    heads = module.num_v_heads, module.num_k_heads
    return RecurrentSizes(taps, channels, *heads, module.head_k_dim, module.head_v_dim)


class RecurrentLayers:
    """For one pass. Their linear layers and their norms are called as they are."""

    def __init__(self, layout: MemoryLayout, fields: Fields, together: Together) -> None:
        self._layout, self._pass, self._together = layout, fields, together

    def interceptors(self, module: nn.Module) -> Iterator[tuple[nn.Module, Interceptor]]:
        if _is_known(module):
            yield module, partial(self._layer, module)

    def _layer(
        self, layer: Any, _: Any, hidden_states: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        """The other arguments are a cache and a mask, neither of which holds anything."""
        mix = self._delta_net if self._layout.sizes.heads else self._short_convolution
        mixed = mix(layer, hidden_states, self._layout.layers.index(layer.layer_idx))
        return layer.out_proj(mixed.view(*hidden_states.shape[:2], -1))

    def _short_convolution(self, block: Any, inputs: Tensor, at: int) -> Tensor:
        before, after, numbers = block.in_proj(inputs)[0].chunk(3, 1)
        weights = block.conv.weight
        return after * recurrent.convolve(
            before * numbers, weights, False, self._pass, self._layout, at
        )

    def _delta_net(self, net: Any, inputs: Tensor, at: int) -> Tensor:
        projected, output_gates, betas, decays = self._project(net, inputs)
        where = self._pass, self._layout, at
        convolved = recurrent.convolve(projected[0], net.conv1d.weight, True, *where)
        recalled = recurrent.recall(convolved, (betas, decays, net.A_log, net.dt_bias), *where)
        size = net.head_v_dim
        return net.norm(recalled.view(-1, size), output_gates.reshape(-1, size))

    def _project(self, net: Any, inputs: Tensor) -> list[Tensor]:
        """The joined queries, keys and values, the output's gates, and beta's and the decay's."""
        if hasattr(net, "in_proj_qkv"):
            gates = self._together([net.in_proj_z, net.in_proj_b, net.in_proj_a], inputs)
            return [net.in_proj_qkv(inputs), *gates]
        joined = self._together([net.in_proj_qkvz, net.in_proj_ba], inputs)
        parts = net.fix_query_key_value_ordering(*joined)
        return [torch.cat([part.flatten(2) for part in parts[:3]], 2), *parts[3:]]
