"""Whether skipping a module's forward is safe: nothing may wrap it or observe it."""

from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from hf_hybrid_spec.target.patches import is_compiled
from hf_hybrid_spec.target.trainers import is_idle_hook, runs_own_forward

FOUR_BIT_LAYERS = {f"bitsandbytes.nn.modules.Linear{name}" for name in ("4bit", "NF4", "FP4")}


class Unsupported(Exception):
    """Why our code cannot stand in for a module."""


def check_modes() -> None:
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        raise Unsupported("global module hooks are registered; remove them")
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        raise Unsupported("the call is being compiled or traced")


def check_unobserved(module: nn.Module) -> None:
    state, kind = module.__dict__, type(module)
    if is_compiled(module):
        raise Unsupported(f"{kind.__name__} is compiled")
    if not runs_own_forward(module):
        if "_hf_hook" in state:
            raise Unsupported(f"{kind.__name__} is offloaded or dispatched; leave out `device_map`")
        raise Unsupported(f"the forward of a {kind.__name__} is replaced")
    hooks = state["_forward_hooks"]
    if state["_forward_pre_hooks"] or (hooks and not all(map(is_idle_hook, list(hooks.values())))):
        raise Unsupported(f"a {kind.__name__} has a forward hook; remove it")


def child(parent: nn.Module, name: str, *kinds: type) -> Any:
    """The checked submodule, which must be exactly of one of these classes."""
    module = active_child(parent, name)
    if type(module) not in kinds:
        raise Unsupported(f"{name} is a {class_of(module)}: an adapter, quantized or unknown")
    check_unobserved(module)
    return module


def active_child(parent: nn.Module, name: str) -> Any:
    """The submodule or, where PEFT keeps a copy of it for each adapter, the one that would run."""
    module: Any = parent._modules.get(name)
    if class_of(module) != "peft.utils.other.ModulesToSaveWrapper":
        return module
    check_unobserved(module)
    names = [] if module.disable_adapters else module.active_adapters
    if names and all(adapter in module.modules_to_save for adapter in names):
        return module.modules_to_save[names[0]]
    return module.original_module


def class_of(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"
