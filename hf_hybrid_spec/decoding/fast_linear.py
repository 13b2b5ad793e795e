"""The tuned CPU path: each linear layer runs whichever matrix product has measured fastest."""

import bisect
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear as stock

from hf_hybrid_spec.decoding import kernel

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


class Contest:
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
    packing: tuple[tuple[int, int], Tensor] | None = None  # a pass's shape, and its real slots


_thread = _Thread()
_contests: dict[tuple[Any, ...], Contest] = {}
_users: Counter[nn.Module] = Counter()
_lock = threading.Lock()


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    weight = layer.weight
    if (
        not _thread.active
        or input.dtype is not weight.dtype
        or not (input.is_cpu and weight.is_cpu)
    ):
        return stock(input, weight, layer.bias)
    if _thread.packing is None or input.shape[:-1] != _thread.packing[0]:
        return _product(input, weight, layer.bias)
    (rows, width), slots = _thread.packing
    real = _product(input.reshape(rows * width, -1).index_select(0, slots), weight, layer.bias)
    out = real.new_zeros(rows * width, len(weight)).index_copy_(0, slots, real)
    return out.view(rows, width, -1)


def _product(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _thread.measured:
        return (kernel.linear if kernel.supports(weight) else stock)(input, weight, bias)
    width = bisect.bisect_left(WIDTHS, input.numel() // input.shape[-1])
    key = (weight.shape, weight.dtype, width, torch.get_num_threads())
    contest = _contests.get(key)
    if contest is None:
        products: list[Product] = [kernel.linear] if kernel.supports(weight) else []
        contest = _contests[key] = Contest([*products, stock, swapped])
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
        and (layer in _users or "forward" not in vars(layer))
    )


def _is_compiled(model: nn.Module) -> bool:
    return model._compiled_call_impl is not None or hasattr(model.forward, "get_compiler_config")


@contextmanager
def attached(model: nn.Module) -> Iterator[None]:
    """Route the model's linear layers through here; the last thread to leave undoes it.

    A routed layer still runs the stock product, except in a thread that is inside `active`.
    """
    layers: list[nn.Module] = []
    try:
        with _lock:
            for layer in filter(_is_plain, () if _is_compiled(model) else model.modules()):
                layers.append(layer)
                _users[layer] += 1
                vars(layer)["forward"] = partial(_forward, layer)  # type: ignore[arg-type]
        yield
    finally:
        with _lock:
            for layer in layers:
                _users[layer] -= 1
                if _users[layer] <= 0:
                    del _users[layer]
                    vars(layer).pop("forward", None)


def covers(model: nn.Module) -> bool:
    """Whether most of the model's weights are in layers that are routed through here now."""
    layers = (layer for layer in model.modules() if layer in _users)
    routed = sum(weight.numel() for layer in layers for weight in layer.parameters())
    return 2 * routed > sum(weight.numel() for weight in model.parameters())


@contextmanager
def packed(lengths: list[int]) -> Iterator[None]:
    """Let linear layers skip the padding to the right of rows of these lengths, and give zeros."""
    before, rows, width = _thread.packing, len(lengths), max(lengths)
    # In a square pass, a layer that puts the sequence first would look like any other.
    if min(lengths) < width != rows:
        slots = [row * width + slot for row, length in enumerate(lengths) for slot in range(length)]
        _thread.packing = (rows, width), torch.tensor(slots)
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
