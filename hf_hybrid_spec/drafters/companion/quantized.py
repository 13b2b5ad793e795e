"""A quantized copy of the draft model, to serve as its companion."""

import copy
import importlib.util
from typing import Any

import torch
from torch import nn

from hf_hybrid_spec.drafters.loading import kind_of

QUANTIZED = "quantized"


def quantized(model: Any) -> Any:
    """A copy with 4-bit weights through bitsandbytes, or else 8-bit through optimum-quanto."""
    if (kind := kind_of(model)).needs_target:
        raise ValueError(
            f'`companion_model` "quantized" cannot copy {kind.name}. Pass a language model.'
        )
    if not all(type(w) is nn.Parameter and not w.is_meta for w in model.parameters()):
        raise ValueError(
            '`companion_model` "quantized" copies `assistant_model`, which is itself quantized or '
            "offloaded. Pass another model."
        )
    if _installed("bitsandbytes"):
        return _with_bitsandbytes(copy.deepcopy(model))
    if _installed("optimum.quanto"):
        from optimum import quanto

        twin = copy.deepcopy(model)
        quanto.quantize(twin.base_model, weights=quanto.qint8)
        quanto.freeze(twin)
        return twin
    raise ValueError('`companion_model` "quantized" needs the extra `bitsandbytes` or `quanto`.')


def _installed(name: str) -> bool:
    return all(importlib.util.find_spec(each) for each in (name.partition(".")[0], name))


@torch.no_grad()
def _with_bitsandbytes(model: Any) -> Any:
    from bitsandbytes.nn import Linear4bit

    for name, layer in list(model.base_model.named_modules()):  # the output layer stays whole
        # Its CPU kernel takes whole blocks only.
        is_plain = type(layer) is nn.Linear and hasattr(layer, "weight")
        if is_plain and layer.in_features % 64 == layer.out_features % 32 == 0:
            shape = layer.in_features, layer.out_features, layer.bias is not None
            small = Linear4bit(*shape, compute_dtype=layer.weight.dtype, quant_type="nf4")
            small.load_state_dict(layer.state_dict())
            model.base_model.set_submodule(name, small.to(layer.weight.device).eval())
    return model
