"""The target's own first layers as its draft model. The target is left as it was."""

import copy
from collections import OrderedDict
from dataclasses import dataclass, replace
from typing import Any

from hf_hybrid_spec.drafters.draft_model import ModelDrafter
from hf_hybrid_spec.drafters.kind import DrafterKind, Pairing
from hf_hybrid_spec.target.knowledge import knowledge_of
from hf_hybrid_spec.target.taps import layer_stack

_ARGUMENT = "assistant_early_exit"


@dataclass(frozen=True)
class EarlyExit:
    layers: int

    def __post_init__(self) -> None:
        if type(self.layers) is not int or self.layers < 1:
            raise ValueError(f"`{_ARGUMENT}` must be a number of layers, not {self.layers!r}.")


def _check(exit: EarlyExit, pairing: Pairing) -> None:
    model = pairing.target.module
    total = pairing.target.config.num_hidden_layers
    if exit.layers >= total:
        raise ValueError(f"`{_ARGUMENT}` must be from 1 to {total - 1} here, not {exit.layers}.")
    if layer_stack(model) is None:
        raise ValueError(f"{type(model).__name__} has no stack of layers; leave `{_ARGUMENT}` out.")


def _open(exit: EarlyExit, pairing: Pairing) -> ModelDrafter:
    module = pairing.target.module
    shallow = knowledge_of(module).once(exit, lambda: first_layers(module, exit.layers))
    return ModelDrafter(shallow, replace(pairing, argument=_ARGUMENT))


KIND = DrafterKind(f"`{_ARGUMENT}`", lambda value: isinstance(value, EarlyExit), _check, _open)


def first_layers(model: Any, count: int) -> Any:
    """`model` with an exit after `count` layers. It shares the weights, so it takes no memory."""
    configs: dict[int, Any] = {}
    text = copy.deepcopy(model.config, configs).get_text_config(decoder=True)
    text.num_hidden_layers = count
    if vars(text).get("layer_types"):
        text.layer_types = text.layer_types[:count]
    *parents, last = str(layer_stack(model)).split(".")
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
