"""Where PyTorch and Accelerate keep the hooks that run in a model's forward pass."""

from collections.abc import Iterator
from typing import Any

from torch import nn


def hook_tables(module: Any) -> tuple[dict[int, Any], dict[int, Any]]:
    return module._forward_pre_hooks, module._forward_hooks


def global_hook_tables() -> tuple[dict[int, Any], dict[int, Any]]:
    home = nn.modules.module
    return home._global_forward_pre_hooks, home._global_forward_hooks


def forward_hooks(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each hook that a pass may run, after the place that it is on, in words for a message."""
    for table in global_hook_tables():
        for hook in list(table.values()):
            yield "all modules", hook
    for path, module in model.named_modules():
        before, after = hook_tables(module)
        hooks = [*before.values(), *after.values(), *_unpacked(vars(module).get("_hf_hook"))]
        for hook in hooks:
            yield f"`{path or type(module).__name__}`", hook


def _unpacked(accelerate_hook: Any) -> Iterator[Any]:
    """Accelerate puts several hooks of one module into a `SequentialHook`, which may nest."""
    if accelerate_hook is not None:
        yield accelerate_hook
        for inner in getattr(accelerate_hook, "hooks", ()):
            yield from _unpacked(inner)
