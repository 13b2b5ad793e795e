"""What trainers do to a model, and which of that leaves its passes as they were."""

import inspect
import re
from collections.abc import Collection, Iterator
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from hf_hybrid_spec.target.patches import unpatched

# Accelerate's mixed precision: the first two make the outputs float32, the last turns autocast on.
_MIXED_PRECISION = {
    "convert_outputs_to_fp32.<locals>.forward": "accelerate.utils.operations",
    "ConvertOutputsToFp32": "accelerate.utils.operations",
    "autocast_decorator.<locals>.decorate_autocast": "torch.amp.autocast_mode",
}
# The first waits for `output_hidden_states`. The others serve gradient checkpointing.
_IDLE_HOOKS = {"output_capturing_hook", "make_inputs_require_grads", "make_inputs_require_grad"}
_RANDOM_SETTING = re.compile("drop|jitter|noise")


def inside_trls_forward(value: Any) -> Any:
    """TRL's trainers wrap `forward`. Unless it is asked for a loss, that calls what this gives."""
    name, home = _origin(value)
    if home.startswith("trl.") and name.endswith("._fused_forward"):
        return inspect.getclosurevars(value).nonlocals.get("original_forward")
    return None


def runs_own_forward(module: nn.Module) -> bool:
    """Whether nothing but trainers' wrappers stand before the forward of the module's class."""
    return "forward" not in vars(module) or [*_wrappers(module)][-1] is type(module).forward


def autocast_dtype(model: Any) -> torch.dtype | None:
    """That under which the model's forward would run now, if any."""
    kind = model.device.type
    for wrapper in _wrappers(model):
        if _origin(wrapper)[0].endswith(".decorate_autocast"):
            autocast = inspect.getclosurevars(wrapper).nonlocals["autocast_instance"]
            if autocast.device == kind:
                return autocast.fast_dtype if autocast._enabled else None
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def is_idle_hook(hook: Any) -> bool:
    name, home = _origin(hook)
    is_stock = home.startswith(("transformers.", "peft.", "trl."))
    return is_stock and name.rpartition(".")[2] in _IDLE_HOOKS


def is_checkpointing(model: nn.Module) -> bool:
    return any(
        module.training and vars(module).get("gradient_checkpointing") for module in model.modules()
    )


def random_setting(model: Any, mentioned: Collection[str]) -> str | None:
    """A setting that makes a pass random in training mode, if a module with one is in that mode.

    `mentioned` are the names that the code of a pass reads, as a config has many that it does not.
    """
    for module in model.modules():
        if not module.training:
            continue
        if isinstance(module, nn.modules.dropout._DropoutNd) and module.p:
            return f"{type(module).__name__}.p"
        settings = vars(module) | getattr(vars(module).get("config"), "__dict__", {})
        for name, value in settings.items():
            is_on = isinstance(value, float) and value > 0
            if is_on and name in mentioned and _RANDOM_SETTING.search(name):
                return name
    return None


def _wrappers(module: nn.Module) -> Iterator[Any]:
    """The module's own `forward`, and what each wrapper that we know calls in its turn."""
    value = unpatched(vars(module).get("forward"))
    while value is not None:
        if isinstance(value, MethodType) and value.__self__ is module:
            value = value.__func__
        yield value
        name, home = _origin(value)
        is_accelerates = _MIXED_PRECISION.get(name) == home
        value = value.__wrapped__ if is_accelerates else inside_trls_forward(value)


def _origin(value: Any) -> tuple[str, str]:
    """A function's or a callable object's name and module, which `functools.wraps` cannot hide."""
    if isinstance(value, FunctionType):
        return value.__code__.co_qualname, str(value.__globals__.get("__name__"))
    return type(value).__qualname__, type(value).__module__
