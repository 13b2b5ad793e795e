"""The experts of a mixture, where Transformers stacks their weights in its common way."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_hybrid_spec.backends.cuda.kernels.experts import Routing
from hf_hybrid_spec.backends.cuda.kernels.projections import Projector
from hf_hybrid_spec.backends.cuda.stand_ins.knowing import activation_of, can_skip, is_plain
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.intercepts import Interceptor
from hf_hybrid_spec.target.provenance import is_foreign

_MARKS = {"has_gate", "has_bias", "is_transposed"}  # that Transformers leaves on such a module
_EXTRAS = "has_post_expert_norm", "_is_expert_parallel"
_COMMON_GATE = "_default_apply_gate"


def are_known(module: Any) -> bool:
    state = vars(module)
    if not state.keys() >= _MARKS or any(map(state.get, _EXTRAS)) or not can_skip(module):
        return False
    function = compat.experts_function(module.config)
    layers = [_layer(module, name) for name in _names(module)]
    return (
        not (function and is_foreign(function))
        and all(getattr(weights, "ndim", 0) == 3 for weights, _ in layers)
        and is_plain(*layers[0], *layers[1])
    )


def interceptors(
    module: nn.Module, projector: Projector, real: Tensor
) -> Iterator[tuple[nn.Module, Interceptor]]:
    """`real[0]` is the number of the pass's tokens that are no padding."""
    if "is_transposed" in vars(module):
        yield module, partial(_experts, module, projector, real)


def _experts(
    experts: Any,
    projector: Projector,
    real: Tensor,
    call: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    with torch._C.DisableTorchFunction():
        is_known = len(args) == 3 and not kwargs and are_known(experts) and _are_routed(*args)
        result = _mixed(experts, projector, real, *args) if is_known else None
    return call(*args, **kwargs) if result is None else result


def _are_routed(inputs: Tensor, chosen: Tensor, shares: Tensor) -> bool:
    has_rows = inputs.ndim == chosen.ndim == 2 and len(inputs) == len(chosen)
    return has_rows and chosen.shape == shares.shape and is_plain(inputs, shares)


def _mixed(
    experts: Any, projector: Projector, real: Tensor, inputs: Tensor, chosen: Tensor, shares: Tensor
) -> Tensor:
    first, last = (_layer(experts, name) for name in _names(experts))
    routing = Routing(projector, chosen, len(first[0]), real)
    is_common = experts.has_gate and experts._apply_gate.__name__ == _COMMON_GATE
    activation = activation_of(experts) if is_common and not experts.has_bias else None
    hidden = routing.multiply(inputs, *first, activation)
    if activation is None:
        hidden = experts._apply_gate(hidden) if experts.has_gate else experts.act_fn(hidden)
    return routing.mix(routing.multiply(hidden, *last), shares, inputs.dtype)


def _names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _layer(experts: Any, name: str) -> tuple[Any, Any]:
    """Its weights [experts, columns, depth], and its bias."""
    weights: Any = getattr(experts, name, None)
    bias = getattr(experts, f"{name}_bias").contiguous() if experts.has_bias else None
    is_transposed = experts.is_transposed and isinstance(weights, Tensor)
    return weights.mT if is_transposed else weights, bias
