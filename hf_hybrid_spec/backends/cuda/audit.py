"""Finding the modules whose own code may give a token other bits in another pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_hybrid_spec.target.intercepts import intercepting
from hf_hybrid_spec.target.provenance import REMOTE, library_of

# Beside the pointwise ones: these move or compare numbers, or on CUDA sum a row by its size alone.
_STEADY = {
    *("_to_copy", "to", "copy", "clone", "cat", "stack", "_unsafe_view", "repeat", "flip", "roll"),
    *("constant_pad_nd", "embedding", "index", "index_select", "index_put", "index_copy", "gather"),
    *("scatter", "fill", "zero", "masked_fill", "masked_scatter", "where", "tril", "triu"),
    *("sort", "max", "min", "amax", "amin", "argmax", "any", "all", "isin"),
    *("softplus", "gelu", "silu", "hardtanh", "log_sigmoid_forward", "floor_divide", "polar"),
    *("_softmax", "_log_softmax", "native_layer_norm", "_fused_rms_norm"),
}
_PRODUCTS = {"mm", "bmm"}
# The layers of any other library may launch kernels that PyTorch does not show.
_VISIBLE_LIBRARIES = {"torch", "transformers", "peft", REMOTE}


class _Auditor(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.suspects: list[str] = []
        self._running: list[str] = ["the model"]

    def follow(
        self, name: str, is_opaque: bool, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if is_opaque:
            self.suspects.append(name)
        self._running.append(name)
        try:
            return call(*args, **kwargs)
        finally:
            self._running.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_steady(func, args):
            self.suspects.append(self._running[-1])
        return func(*args, **kwargs or {})


@contextmanager
def auditing(model: nn.Module) -> Iterator[list[str]]:
    """The list gets the suspects of the passes in this block, in words for a message.

    A module is seen only if no stand-in takes its call.
    """
    auditor, followers = _Auditor(), {}
    for path, module in model.named_modules():
        tensors = *module.parameters(recurse=False), *module.buffers(recurse=False)
        is_layer = bool(tensors) and not list(module.children())
        is_opaque = is_layer and library_of(module) not in _VISIBLE_LIBRARIES
        name = f"`{path}`, a {type(module).__name__}," if path else "the model"
        followers[module] = partial(auditor.follow, name, is_opaque)
    with intercepting(followers), auditor:
        yield auditor.suspects


def _is_steady(func: Any, args: Any) -> bool:
    name = func.overloadpacket.__name__.removesuffix("_")
    if func.is_view or torch.Tag.inplace_view in func.tags or torch.Tag.pointwise in func.tags:
        return True
    if name in _STEADY or name.startswith("new_") or name.endswith("_like"):
        return True
    if name in _PRODUCTS and args[0].shape[-1] == 1:  # as of positions with frequencies
        return True
    tensors = (value for value in tree_leaves(args) if isinstance(value, Tensor))
    return not any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)
