"""The logits that `model.float()` would give, without a float32 copy of the model.

For a quantized model, they are those of its dequantized weights.
"""

import copy
from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from hf_hybrid_spec.backends.cpu import formats
from hf_hybrid_spec.backends.cpu.kernels import gemm, native
from hf_hybrid_spec.backends.cpu.pins import Pins
from hf_hybrid_spec.target.provenance import library_of

CHECKED_ROWS = 16
MAX_LAYER_ERROR = 0.05  # of the output's norm; a library's own forward rounds to 8 or 16 bits
_PRODUCTS = ("conv1d", "matmul", "__matmul__", "bmm")  # they do not promote their operands


def float32_logits(
    model: nn.Module, dtype: torch.dtype, tokens: list[int], quantized: Collection[nn.Module] = ()
) -> Tensor:
    """The model's own forward on one text: [tokens, vocab]. `dtype` is that of its weights.

    `quantized` are the quantized layers that a text runs. A vision tower's may be of any shape.
    """
    widened = nullcontext() if dtype is torch.float32 else _Widened(dtype)
    ids = torch.tensor([tokens], device="cpu")
    twin = _with_stand_ins(model, dtype, quantized)
    with torch.no_grad(), torch.random.fork_rng(devices=[]), widened:
        forward = type(twin).forward  # a trainer's wrapper of it may turn autocast on
        return forward(twin, input_ids=ids, use_cache=False, return_dict=True).logits[0]


def reads_quantized_layers(layers: Collection[nn.Module], dtype: torch.dtype) -> bool:
    """Whether our kernel agrees with the library's forward, on the smallest layer of each format.

    `float32_logits` relies on that, since the libraries take seconds to dequantize a whole model.
    """
    smallest: dict[object, _StandIn] = {}
    stand_ins = (_StandIn(layer, dtype) for layer in layers)
    for stand_in in sorted(stand_ins, key=lambda stand_in: -stand_in.matrix.size):
        scheme = stand_in.matrix.scheme
        key = stand_in.matrix.type, scheme.block, scheme.precision, bool(scheme.scale_levels)
        smallest[key] = stand_in
    return all(stand_in.agrees() for stand_in in smallest.values())


class _StandIn(nn.Module):
    """A quantized layer, run by our kernel.

    The layer itself must not run: on some processors, bitsandbytes' first pass rounds its scales
    to bfloat16 for good, which would change the model under the decoder that is being checked.
    """

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self._pins = Pins(dtype)
        self.matrix = formats.matrix_of(self._pins, layer, layer.in_features)
        vars(self).update(layer=layer, weight=layer.weight)  # neither is registered as our own

    def forward(self, x: Tensor) -> Tensor:
        return gemm.multiply(self.matrix, self._pins.dtype, x.float().contiguous())

    @torch.no_grad()
    def agrees(self) -> bool:
        generator = torch.Generator("cpu").manual_seed(0)
        x = native.floats(2, self.matrix.columns).uniform_(-1, 1, generator=generator)
        x = x.to(self._pins.dtype)
        ours = self.forward(x)
        theirs = _library_forward(vars(self)["layer"], x)
        return bool((ours - theirs).norm() <= MAX_LAYER_ERROR * ours.norm())


def _library_forward(layer: Any, x: Tensor) -> Tensor:
    """Runs the layer, or a copy if it is one of bitsandbytes', which change as they run."""
    return (copy.deepcopy(layer) if library_of(layer) == "bitsandbytes" else layer)(x)


def _with_stand_ins(module: Any, dtype: torch.dtype, quantized: Collection[nn.Module]) -> Any:
    """The module, or else a shallow copy of it whose quantized layers are replaced."""
    if module in quantized:
        return _StandIn(module, dtype)
    children = {
        name: None if child is None else _with_stand_ins(child, dtype, quantized)
        for name, child in module._modules.items()
    }
    if children == module._modules:
        return module
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules=children)
    return twin


class _Widened(TorchFunctionMode):
    """Keeps this thread's activations in float32. Other weights widen by type promotion."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear:
            return _linear(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if "grouped_mm" in name:
            return _grouped(*args, **kwargs)
        if name in _PRODUCTS:
            args, kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs))
        if func is Tensor.to:
            args = [torch.float32 if value is self._dtype else value for value in args]
            kwargs = {k: torch.float32 if v is self._dtype else v for k, v in kwargs.items()}
        out = func(*args, **kwargs)
        return out.float() if func is functional.embedding else out


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dtype is torch.float32:  # an adapter's
        return functional.linear(input, weight, bias)
    # Widening every weight would take seconds. The kernel does the bulk and PyTorch a few rows, so
    # that a faulty kernel still disagrees with this reference.
    out = gemm.linear(input, weight if gemm.supports(weight) else weight.float(), None)
    out[..., :CHECKED_ROWS] = functional.linear(input, weight[:CHECKED_ROWS].float())
    return out if bias is None else out + bias


def _grouped(input: Tensor, weights: Tensor, offs: Tensor, **_: Any) -> Tensor:
    """Multiplies rows that are sorted by expert by `weights` [experts, columns, rows].

    It does not read the weights of an expert that has no rows.
    """
    groups = zip(input.tensor_split(offs[:-1].tolist()), weights, strict=True)
    return torch.cat([_linear(rows, weight.T) for rows, weight in groups if len(rows)])
