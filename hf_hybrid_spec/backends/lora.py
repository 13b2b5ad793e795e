"""What PEFT's LoRA layers would compute now, given which adapters are active, merged or off."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from hf_hybrid_spec.backends.modules import Unsupported, check_unobserved, class_of

_LAYERS = {f"peft.tuners.lora.{n}" for n in ("layer.Linear", "bnb.Linear4bit", "bnb.Linear8bitLt")}


class LowRankUpdate(NamedTuple):
    """A layer adds `scale * x @ down.T @ up.T` to the result of its base."""

    down: Tensor
    up: Tensor
    scale: float


def is_layer(module: nn.Module) -> bool:
    return class_of(module) in _LAYERS


def split(layer: Any) -> tuple[Any, list[LowRankUpdate]]:
    """The base of a LoRA layer, and its updates in order. Any other layer is its own base."""
    if not is_layer(layer):
        return layer, []
    check_unobserved(layer)
    if layer.disable_adapters and layer.merged:
        layer.unmerge()  # as its next forward would, and for good
    is_idle = layer.disable_adapters or layer.merged
    names = [] if is_idle else [name for name in layer.active_adapters if name in layer.lora_A]
    return layer.base_layer, [_update(layer, name) for name in names]


def _update(layer: Any, name: str) -> LowRankUpdate:
    down, up, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    is_plain = type(down) is type(up) is nn.Linear and down.bias is None and up.bias is None
    if name in layer.lora_variant or not is_plain or type(dropout) not in (nn.Identity, nn.Dropout):
        raise Unsupported(
            f"the adapter {name!r} is a variant of LoRA, such as DoRA; merge it with "
            "`merge_and_unload()`"
        )
    # A new adapter is in training mode even if its model is not, which only matters to a dropout.
    if type(dropout) is nn.Dropout and dropout.training and dropout.p:
        raise Unsupported("`lora_dropout` is random in training mode; set it to 0, or call eval()")
    for part in down, up, dropout:
        check_unobserved(part)
    return LowRankUpdate(down.weight, up.weight, float(layer.scaling[name]))
