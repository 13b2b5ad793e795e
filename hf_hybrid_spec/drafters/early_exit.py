"""Small models made from one that is already loaded, which is left as it was."""

import copy
import importlib.util
from collections import OrderedDict
from typing import Any

import torch
from torch import nn


def layer_stack(model: Any) -> str | None:
    """The name of the list of its decoder layers."""
    total = model.config.get_text_config(decoder=True).num_hidden_layers
    lists = ((name, each) for name, each in model.named_modules() if type(each) is nn.ModuleList)
    return next((name for name, each in lists if len(each) == total), None)


def first_layers(model: Any, count: int) -> Any:
    """`model` with an exit after `count` layers. It shares the weights, so it takes no memory."""
    total = model.config.get_text_config(decoder=True).num_hidden_layers
    if not 0 < count < total:
        raise ValueError(f"`assistant_early_exit` must be from 1 to {total - 1} here, not {count}.")
    if (name := layer_stack(model)) is None:
        raise ValueError(
            f"{type(model).__name__} has no stack of layers; leave `assistant_early_exit` out."
        )
    configs: dict[int, Any] = {}
    text = copy.deepcopy(model.config, configs).get_text_config(decoder=True)
    text.num_hidden_layers = count
    if vars(text).get("layer_types"):
        text.layer_types = text.layer_types[:count]
    *parents, last = name.split(".")
    twin = inner = _shell(model, configs)
    for parent in parents:
        setattr(inner, parent, _shell(getattr(inner, parent), configs))
        inner = getattr(inner, parent)
    setattr(inner, last, getattr(inner, last)[:count])
    return twin


def _shell(module: Any, configs: dict[int, Any]) -> Any:
    """A module with the same children, and none of the hooks or methods bound to the original."""
    twin = copy.copy(module)
    for key, value in vars(module).items():
        if "hook" in key and isinstance(value, dict):
            vars(twin)[key] = OrderedDict()
        elif id(value) in configs and key == "config":
            vars(twin)[key] = configs[id(value)]
        elif callable(value) and (hasattr(type(module), key) or key == "_old_forward"):
            vars(twin).pop(key, None)
    twin._modules = dict(module._modules)
    return twin


def quantized(model: Any) -> Any:
    """A copy with 4-bit weights through bitsandbytes, or else 8-bit through optimum-quanto."""
    if not hasattr(model, "base_model"):
        raise ValueError('`companion_model` "quantized" cannot copy a head. Pass a language model.')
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
        if type(layer) is nn.Linear and layer.in_features % 64 == layer.out_features % 32 == 0:
            shape = layer.in_features, layer.out_features, layer.bias is not None
            small = Linear4bit(*shape, compute_dtype=layer.weight.dtype, quant_type="nf4")
            small.load_state_dict(layer.state_dict())
            model.base_model.set_submodule(name, small.to(layer.weight.device).eval())
    return model
