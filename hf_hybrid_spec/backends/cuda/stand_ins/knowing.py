"""Telling what a module computes from its code. Transformers has a copy of each for every model."""

import functools
from typing import Any

from torch import Tensor, nn

from hf_hybrid_spec.backends.cuda.kernels.matmul import GELU, SILU
from hf_hybrid_spec.backends.cuda.kernels.projections import DTYPES
from hf_hybrid_spec.backends.modules import Unsupported, check_unobserved
from hf_hybrid_spec.target import compat

_ACTIVATIONS = {
    nn.SiLU: SILU,
    compat.activation("silu"): SILU,
    compat.activation("gelu_pytorch_tanh"): GELU,
    compat.activation("gelu_new"): GELU,
}


@functools.cache
def names_in(function: Any) -> frozenset[str]:
    """The attributes and globals that a method uses. What it does not name cannot change it."""
    return frozenset(getattr(getattr(function, "__code__", None), "co_names", ()))


def can_skip(module: nn.Module) -> bool:
    """Whether no hook or wrapper would miss its call."""
    try:
        check_unobserved(module)
    except Unsupported:
        return False
    return True


def activation_of(module: nn.Module) -> str | None:
    """Its `act_fn` as our kernels name it, if they have it."""
    function = module._modules.get("act_fn")
    return _ACTIVATIONS.get(type(function)) if function is not None and can_skip(function) else None


def is_plain(*tensors: Any) -> bool:
    """Whether a kernel can read each as the numbers that it is. None is fine too."""
    return all(
        tensor is None
        or (type(tensor) in (Tensor, nn.Parameter) and tensor.dtype in DTYPES and tensor.numel())
        for tensor in tensors
    )
