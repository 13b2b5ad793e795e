"""The tuned CPU path: each linear layer runs whichever matmul has measured fastest."""

import bisect
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear as stock

from hf_hybrid_spec.backends.autotune import Autotuner, Matmul
from hf_hybrid_spec.backends.cpu.kernels import gemm
from hf_hybrid_spec.target import intercepts
from hf_hybrid_spec.target.patches import CALL, is_compiled, patched

WIDTHS = (1, 4, 16, 32, 64, 256)  # passes up to each of these share one choice, and so do the rest
PADDING = 0.25  # about the share of a token's time that is spent outside the linear layers
SMALLEST = 128 * 128  # below this many weights the call costs more than any matmul saves


def swapped(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`(W @ x.T).T`, which spares some BLAS libraries from repacking the weights."""
    out = (weight @ x.reshape(-1, x.shape[-1]).T).T.contiguous()
    if bias is not None:
        out += bias
    return out.view(*x.shape[:-1], weight.shape[0])


class _MatmulSettings(threading.local):
    active = False
    measured = True
    # A pass's shape, its real slots, and the real slot that each slot copies.
    packing: tuple[tuple[int, int], Tensor, Tensor] | None = None


_thread = _MatmulSettings()
_tuners: dict[tuple[Any, ...], Autotuner] = {}


def _call(layer: nn.Linear, _: None, *args: Any, **kwargs: Any) -> Tensor:
    if not (_thread.active and len(args) == 1 and not kwargs and _takes(layer, args[0])):
        return intercepts.call(layer, None, *args, **kwargs)
    # The alias holds the storage, even if another thread replaces the weight's `.data`.
    weight = layer.weight.detach()
    x = args[0]
    # Given strided rows and a detached weight, PyTorch may copy the weight once for each row.
    tokens = x.reshape(-1, x.shape[-1])
    if _thread.packing is None or x.shape[:-1] != _thread.packing[0]:
        out = _matmul(tokens, weight, layer.bias)
    else:
        real, copied = _thread.packing[1:]
        out = _matmul(tokens.index_select(0, real), weight, layer.bias).index_select(0, copied)
    return out.view(*x.shape[:-1], len(weight))


def _takes(layer: nn.Linear, x: Any) -> bool:
    weight = layer.weight
    return (
        type(x) is Tensor
        and x.dtype is weight.dtype
        and x.is_cpu
        and weight.is_cpu
        and not (layer._forward_hooks or layer._forward_pre_hooks)
    )


def _matmul(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _thread.measured:
        return (gemm.linear if gemm.supports(weight) else stock)(input, weight, bias)
    width = bisect.bisect_left(WIDTHS, input.numel() // input.shape[-1])
    key = (weight.shape, weight.dtype, width, torch.get_num_threads())
    tuner = _tuners.get(key)
    if tuner is None:
        matmuls: list[Matmul] = [gemm.linear] if gemm.supports(weight) else []
        tuner = _tuners[key] = Autotuner([*matmuls, stock, swapped])
    return tuner(input, weight, bias)


def _is_plain(layer: nn.Module) -> bool:
    """Whether the layer is a stock `nn.Linear` on the CPU, and large enough to be worth routing.

    A quantized layer has another type, another weight or none; an offloaded one, a forward.
    """
    return (
        type(layer) is nn.Linear
        and type(getattr(layer, "weight", None)) is nn.Parameter
        and layer.weight.is_cpu
        and layer.weight.layout is torch.strided
        and layer.weight.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and layer.weight.numel() >= SMALLEST
        and "forward" not in vars(layer)
        and not is_compiled(layer)
    )


def _routed(model: nn.Module) -> list[Any]:
    hooked = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    return [] if hooked or is_compiled(model) else list(filter(_is_plain, model.modules()))


def attached(model: nn.Module) -> AbstractContextManager[None]:
    """Route the model's linear layers through here; the last thread to leave undoes it.

    A routed layer still runs the stock matmul, except in a thread that is inside `active`.
    """
    return patched(((vars(layer), CALL), partial(_call, layer)) for layer in _routed(model))


def covers(model: nn.Module) -> bool:
    """Whether most of the model's weights are in layers that `attached` routes."""
    routed = sum(layer.weight.numel() for layer in _routed(model))
    return 2 * routed > sum(weight.numel() for weight in model.parameters())


@contextmanager
def packed(lengths: list[int]) -> Iterator[None]:
    """Let linear layers skip the padding to the right of rows of these lengths.

    A slot of padding gets the result of its row's first slot, since zeros can turn into NaN.
    """
    before = _thread.packing
    rows, width = len(lengths), max(lengths)
    # In a square pass, a layer that puts the sequence first would look like any other.
    if min(lengths) < width and width != rows:
        real: list[int] = []
        copied: list[int] = []
        for row, length in enumerate(max(length, 1) for length in lengths):
            copied += [len(real) + (slot if slot < length else 0) for slot in range(width)]
            real += range(row * width, row * width + length)
        _thread.packing = (rows, width), torch.tensor(real), torch.tensor(copied)
    try:
        yield
    finally:
        _thread.packing = before


@contextmanager
def active(enabled: bool = True, measured: bool = True) -> Iterator[None]:
    """Use the tuned matmuls in this thread. Without `measured`, no choice depends on a clock."""
    before = _thread.active, _thread.measured
    _thread.active = enabled and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    _thread.measured = measured
    try:
        yield
    finally:
        _thread.active, _thread.measured = before
