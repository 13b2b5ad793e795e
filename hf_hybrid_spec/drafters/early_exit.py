"""The target's own first layers as its draft model. The target is left as it was."""

import copy
from collections import OrderedDict
from typing import Any
from weakref import WeakKeyDictionary

from hf_hybrid_spec.models.hidden_states import layer_stack

_exits: WeakKeyDictionary[Any, dict[int, Any]] = WeakKeyDictionary()  # by target and layers


def early_exit(target: Any, count: int) -> Any:
    exits = _exits.setdefault(target, {})
    return exits.get(count) or exits.setdefault(count, first_layers(target, count))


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
