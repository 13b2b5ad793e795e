"""Running trees in compiled passes: a few shapes, over a cache that keeps its addresses."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.backends.eager.kv_cache import StaticKVCache
from hf_hybrid_spec.backends.eager.tree import TreeRunner
from hf_hybrid_spec.engine.runner import Forward
from hf_hybrid_spec.engine.transfer import Upload
from hf_hybrid_spec.machine.memory import free_bytes
from hf_hybrid_spec.policy.cost import Cost, PaddedCost
from hf_hybrid_spec.policy.draft import Draft, Id
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.compiling import CompiledCall
from hf_hybrid_spec.target.knowledge import knowledge_of
from hf_hybrid_spec.target.kv import KV
from hf_hybrid_spec.target.model import CausalLM

_AHEAD = 256  # tokens that a cache has room for when it is made, or grows
_FREE_ROWS = 32  # up to which, on CUDA, a second token a row costs next to nothing

Memory = dict[int | None, dict[Any, Tensor]]  # by window


def padded_width(device: torch.device, rows: int, width: int) -> int:
    """A power of two. A width of 1 takes a graph of its own, so it is left out where 2 is free."""
    least = 2 if device.type == "cuda" and rows <= _FREE_ROWS else 1
    return max(1 << (width - 1).bit_length(), least)


def padded_cost(cost: Cost, device: torch.device) -> Cost:
    return PaddedCost(cost, partial(padded_width, device))


class _StaticLayer(compat.DynamicLayer):
    """Holds only tensors, since the compiler would make a graph for each value of a number."""

    slots: Tensor  # [rows, nodes]
    shift: Tensor | None = None  # as in TreeRunner

    def __init__(self, window: int | None, index: int) -> None:
        super().__init__()
        self.is_initialized, self.is_sliding = True, window is not None
        self.place = window, 2 * index

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        slots = self.slots.to(keys.device)
        rows = torch.arange(len(slots), device=keys.device)[:, None]
        # Inductor does this in place, whereas for `scatter_` it would copy the cache.
        self.keys[rows, :, slots] = keys.transpose(1, 2).to(self.keys.dtype)
        self.values[rows, :, slots] = values.transpose(1, 2).to(self.values.dtype)
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self.slots[:, 0].max() if self.shift is None else self.shift


class StaticRunner(TreeRunner):
    """Prefills run eagerly. The cache's memory stays with the model once `stack` closes."""

    def __init__(
        self,
        model: CausalLM,
        windows: list[int | None],
        pads: bool,
        compiler: Any,
        stack: ExitStack,
    ) -> None:
        self._memory: Memory = knowledge_of(model.module).made.pop(StaticRunner, {})
        self._static: dict[int | None, StaticKVCache] = {}
        self._starts: dict[int | None, Upload] = {}  # each row's first slot in the pass
        if (tap := model.tap) is not None and not tap.states:
            tap.works = False
            warnings.warn(
                "`assistant_model` is not drafting: it reads more than hidden states, and a "
                "compiled target shows only those.",
                stacklevel=2,
            )
        self._call = CompiledCall(model.module, compiler, tap.states if tap else ())
        super().__init__(model, windows, pads)
        stack.callback(_keep, model, self._memory)

    def prefill(self, prompts: dict[Id, list[int]], past: dict[Id, KV] | None = None) -> Forward:
        eager = TreeRunner(self._model, self._windows, self._pads)
        forward = eager.prefill(prompts, (past or {}) | self._take_out(prompts))
        self.load({id: eager.snapshot(id) for id in prompts})
        return forward

    def _new_store(self, window: int | None) -> StaticKVCache:
        self._static[window] = StaticKVCache(self._memory.setdefault(window, {}), _AHEAD)
        return self._static[window]

    def _new_layer(self, window: int | None, index: int) -> _StaticLayer:
        return _StaticLayer(window, index)

    def _begin(self, trees: list[Draft]) -> int:
        device, rows = self._model.device, next(iter(self._static.values())).shape[0]
        spare = [0] * (rows - len(trees))
        trees += [Draft()] * len(spare)
        width = self._width = padded_width(device, rows, max(map(len, trees)))
        for window, store in self._static.items():
            store.begin(width)
            self._visible[window] = range(store.shape[1])
            self._starts[window] = Upload(store.lengths + spare, device)
        return width

    @contextmanager
    def _around_pass(self, trees: list[Draft], masks: Any) -> Iterator[None]:
        model = self._model
        self._show_cache()
        for mask in masks.values() if isinstance(masks, dict) else [masks]:
            self._call.vary(mask, 0, 2, 3)
        tap, model.tap, model.call = model.tap, None, self._call  # no tap can listen in a graph
        try:
            yield
        finally:
            model.tap, model.call = tap, model.module

    def _result(self, logits: Tensor, lengths: dict[Id, int], skip: int) -> Forward:
        """The logits are copied, since the next replay of a CUDA graph overwrites its outputs."""
        logits = logits[: len(self._rows), : max(lengths.values()) - skip].clone()
        forward = super()._result(logits, lengths, skip)
        if self._call.hidden is not None:
            hidden = dict(zip(self._rows, self._call.hidden.clone(), strict=False))
            forward.hidden = {id: hidden[id][:length] for id, length in lengths.items()}
        forward.cold = self._call.cold
        return forward

    def _show_cache(self) -> None:
        call, nodes = self._call, torch.arange(self._width, device=self._model.device)
        call.slots = tuple(map(len, self._visible.values()))
        slots = {
            window: call.vary(starts.get()[:, None] + nodes, 0, 1)
            for window, starts in self._starts.items()
        }
        whole = {window: store.tensors() for window, store in self._static.items()}
        for layer in self._layers:
            window, index = layer.place
            tensors, layer.slots = whole[window], slots[window]
            if layer.keys is not tensors[index]:
                layer.keys, layer.values = tensors[index], tensors[index + 1]
                for tensor in layer.keys, layer.values:
                    torch._dynamo.mark_static_address(call.vary(tensor, 0, 2), guard=False)
            if layer.shift is not None:
                layer.shift = call.vary(layer.shift.clone(), 0)


def _keep(model: CausalLM, memory: Memory) -> None:
    """At the same addresses, the next call replays the same graphs. But not at any price."""
    held = sum(tensor.nbytes for tensors in memory.values() for tensor in tensors.values())
    if held < free_bytes(model.device):
        knowledge_of(model.module).made[StaticRunner] = memory
