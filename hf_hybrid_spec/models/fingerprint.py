"""What a belief about a model rests on. When this changes, the belief is dropped."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.kernels.patches import CALL
from hf_hybrid_spec.models.hooks import global_hook_tables, hook_tables

# Whose `forward` depends only on the module's weights and plain attributes.
_LIBRARIES = {
    *("torch", "transformers", "transformers_modules", "accelerate", "peft"),
    *("bitsandbytes", "optimum", "torchao", "hf_hybrid_spec"),
}
_PLAIN = {bool, int, float, str, type(None)}
_STOCK = {*vars(torch.nn.Module()), CALL, "forward"} - {"training"}


@dataclass(frozen=True)
class Structure:
    key: Hashable
    is_foreign: bool  # whether it runs code that may depend on anything


def structure_of(model: Any, watched: set[int]) -> Structure:
    """All but the weights' values and the `watched` hooks: modules, their settings, their code."""
    key: list[Any] = [repr(vars(model.config.get_text_config(decoder=True)))]
    key += [hook for table in global_hook_tables() for hook in table if hook not in watched]
    is_foreign = False
    for module in model.modules():
        own = vars(module)
        forward = own.get("forward") or type(module).forward
        function = getattr(forward, "func", forward)
        home = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
        library = home.partition(".")[0]
        key += type(module), getattr(function, "__code__", None) or id(function)
        key += [hook for table in hook_tables(module) for hook in table if hook not in watched]
        if library in ("torch", "transformers"):
            key += [value for value in own.values() if type(value) in (bool, int, float)]
        else:
            key += [_outline(value) for name, value in own.items() if name not in _STOCK]
        if library not in _LIBRARIES:
            is_foreign = True
            cells = getattr(function, "__closure__", None) or ()
            key += [_outline(cell.cell_contents) for cell in cells]
    return Structure(hash(tuple(key)), is_foreign)


def _outline(value: Any, depth: int = 2) -> Hashable:
    """Enough of a value to notice a switch or a steering vector that changes."""
    if type(value) in _PLAIN:
        return repr(value)
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if depth and isinstance(value, dict | list | tuple | set) and len(value) <= 64:
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return tuple((str(name), _outline(part, depth - 1)) for name, part in parts)
    return id(value)
