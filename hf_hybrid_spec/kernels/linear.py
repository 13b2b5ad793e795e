"""The tuned CPU path: each linear layer runs whichever matrix product has measured fastest."""

import bisect
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear as stock

from hf_hybrid_spec.kernels import gemm as kernel
from hf_hybrid_spec.kernels.patches import CALL, is_compiled, patched

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]

WIDTHS = (1, 4, 16, 32, 64, 256)  # passes up to each of these share one choice, and so do the rest
TRIALS = 3
TRIAL_SECONDS = 0.02  # a product that has run this long is measured well enough
PADDING = 0.25  # about the share of a token's time that is spent outside the linear layers
SMALLEST = 128 * 128  # below this many weights the call costs more than any product saves


def swapped(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`(W @ x.T).T`, which spares some BLAS libraries from repacking the weights."""
    out = (weight @ x.reshape(-1, x.shape[-1]).T).T.contiguous()
    if bias is not None:
        out += bias
    return out.view(*x.shape[:-1], weight.shape[0])


class Autotuner:
    """Finds the fastest product for one shape by letting each do some of the real work.

    Nothing is computed twice, and the weights are as cold as they are in any pass.
    """

    def __init__(self, products: list[Product]) -> None:
        self._times: dict[Product, list[tuple[float, int]]] = {product: [] for product in products}
        self.winner: Product | None = None

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.winner is not None:
            return self.winner(x, weight, bias)
        waiting = [
            product
            for product, times in self._times.items()
            if len(times) < TRIALS and sum(seconds for seconds, _ in times) < TRIAL_SECONDS
        ]
        if not waiting:
            self.winner = min(self._times, key=self._pace)
            return self.winner(x, weight, bias)
        product = min(waiting, key=lambda product: len(self._times[product]))
        start = time.perf_counter()
        out = product(x, weight, bias)
        self._times[product].append((time.perf_counter() - start, x.numel() // x.shape[-1]))
        return out

    def _pace(self, product: Product) -> float:
        # Trials may differ in width; reading the weights costs about as much as eight tokens.
        return min(seconds / (tokens + 8) for seconds, tokens in self._times[product])


class _Thread(threading.local):
    active = False
    measured = True
    # A pass's shape, its real slots, and the real slot that each slot copies.
    packing: tuple[tuple[int, int], Tensor, Tensor] | None = None


_thread = _Thread()
_contests: dict[tuple[Any, ...], Autotuner] = {}


def _call(layer: nn.Linear, _: None, *args: Any, **kwargs: Any) -> Tensor:
    if not (_thread.active and len(args) == 1 and not kwargs and _takes(layer, args[0])):
        return layer._call_impl(*args, **kwargs)
    x, weight = args[0], layer.weight
    if _thread.packing is None or x.shape[:-1] != _thread.packing[0]:
        return _product(x, weight, layer.bias)
    (rows, width), real, copied = _thread.packing
    out = _product(x.reshape(rows * width, -1).index_select(0, real), weight, layer.bias)
    return out.index_select(0, copied).view(rows, width, -1)


def _takes(layer: nn.Linear, x: Any) -> bool:
    weight = layer.weight
    return (
        type(x) is Tensor
        and x.dtype is weight.dtype
        and x.is_cpu
        and weight.is_cpu
        and not (layer._forward_hooks or layer._forward_pre_hooks)
    )


def _product(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _thread.measured:
        return (kernel.linear if kernel.supports(weight) else stock)(input, weight, bias)
    width = bisect.bisect_left(WIDTHS, input.numel() // input.shape[-1])
    key = (weight.shape, weight.dtype, width, torch.get_num_threads())
    contest = _contests.get(key)
    if contest is None:
        products: list[Product] = [kernel.linear] if kernel.supports(weight) else []
        contest = _contests[key] = Autotuner([*products, stock, swapped])
    return contest(input, weight, bias)


def _is_plain(layer: nn.Module) -> bool:
    """Quantized layers have another type or weight type; offloaded ones have their own forward."""
    return (
        type(layer) is nn.Linear
        and type(layer.weight) is nn.Parameter
        and layer.weight.is_cpu
        and layer.weight.layout is torch.strided
        and layer.weight.dtype in (torch.float32, torch.bfloat16)
        and layer.weight.numel() >= SMALLEST
        and "forward" not in vars(layer)
        and not is_compiled(layer)
    )


def _routed(model: nn.Module) -> list[Any]:
    hooked = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    return [] if hooked or is_compiled(model) else list(filter(_is_plain, model.modules()))


def attached(model: nn.Module) -> AbstractContextManager[None]:
    """Route the model's linear layers through here; the last thread to leave undoes it.

    A routed layer still runs the stock product, except in a thread that is inside `active`.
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
    before, rows, width = _thread.packing, len(lengths), max(lengths)
    # In a square pass, a layer that puts the sequence first would look like any other.
    if min(lengths) < width != rows:
        real, copied = list[int](), list[int]()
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
    """Use the tuned products in this thread. Without `measured`, no choice depends on a clock."""
    before = _thread.active, _thread.measured
    _thread.active = enabled and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    _thread.measured = measured
    try:
        yield
    finally:
        _thread.active, _thread.measured = before
