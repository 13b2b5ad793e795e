"""Calling the model's own forward on packed tokens, with a function of ours as its attention.

The model gets a mask that means nothing, so that it makes none, and a cache that holds nothing.
Its config is left alone, since other threads may be running it.
"""

import copy
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

from hf_hybrid_spec.backends.cuda.memories import MemoryLayout
from hf_hybrid_spec.backends.cuda.packing import Fields
from hf_hybrid_spec.backends.cuda.plan import KernelPlan
from hf_hybrid_spec.target import compat, cudnn
from hf_hybrid_spec.target.caches import PLAIN_LAYERS, stored_layers
from hf_hybrid_spec.target.compiling import eagerly
from hf_hybrid_spec.target.model import CausalLM
from hf_hybrid_spec.target.patches import patched

_LOOK_UP = "get_interface"  # the method by which a layer finds its attention function


class Layers(Protocol):
    """Stands in for the cache and the attention of all layers, in one pass."""

    def update(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """The model gives these [1, heads, tokens, size] to a layer of its cache."""

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, has_mask: bool, options: dict[str, Any]
    ) -> Tensor:
        """The result [tokens, heads, size]. `has_mask` says that the model has made a mask."""


class _Running(threading.local):
    layers: Layers | None = None
    mask: Tensor


_thread = _Running()


class _EmptyLayer(compat.DynamicLayer):
    def __init__(self, layers: Layers, index: int, is_sliding: bool, columns: Tensor) -> None:
        super().__init__()
        self.is_initialized, self.is_sliding = True, is_sliding
        self._layers, self._index, self._columns = layers, index, columns

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self._layers.update(self._index, keys, values)
        return keys, values

    def get_seq_length(self) -> Tensor:
        """Models add this to each token's index, to learn its column."""
        return self._columns - torch.arange(len(self._columns), device=self._columns.device)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        raise NotImplementedError("The model makes a mask although it was given one.")


def packed_forward(
    model: CausalLM, blank_cache: Any, fields: Fields, layers: Layers
) -> list[Tensor]:
    """The logits of the wanted tokens, and then all tokens' hidden states if a tap hears any.

    `blank_cache` is a new cache of the model's, which is left as it is.
    """
    tokens, wanted = len(fields.ids), fields.wanted.long()
    cache = copy.copy(blank_cache)
    cache.layers = list(blank_cache.layers)
    for index, layer in enumerate(stored_layers(blank_cache)):
        if type(layer) in PLAIN_LAYERS:
            cache.layers[index] = _EmptyLayer(layers, index, layer.is_sliding, fields.columns)
    positions = fields.positions.long().view(-1, 1, tokens)
    mask = torch.zeros((), dtype=model.dtype, device=model.device).expand(1, 1, tokens, tokens)
    inputs = {
        model.names.ids: fields.ids.long()[None],
        model.names.positions: positions[0] if len(positions) == 1 else positions,
        model.names.mask: mask,
        model.cache_keyword: cache,
    }
    if model.takes_logits_to_keep:
        inputs["logits_to_keep"] = wanted
    with (
        _attending(layers, mask),
        without_cast_weights(),
        cudnn.avoided(model.device),
        nullcontext() if model.compiled is None else eagerly(),
        nullcontext() if model.tap is None else model.tap.listening(),
    ):
        logits = model.module(**inputs, use_cache=True, return_dict=True).logits[0]
    if not model.takes_logits_to_keep:
        logits = logits[wanted]
    states = None if model.tap is None else model.tap.take()
    return [logits] if states is None else [logits, states[0]]


def with_kernels(
    model: CausalLM, plan: KernelPlan | None, memory: MemoryLayout | None, fields: Fields
) -> AbstractContextManager[None]:
    """The context of a pass in which our kernels stand in. Only a `plan` needs Triton."""
    if plan is None:
        return nullcontext()
    from hf_hybrid_spec.backends.cuda.stand_ins.table import standing_in

    return standing_in(model, plan, memory, fields)


@contextmanager
def _attending(layers: Layers, mask: Tensor) -> Iterator[None]:
    functions, _ = compat.attention_registries()
    with patched([((vars(functions), _LOOK_UP), _look_up)]):
        try:
            _thread.layers, _thread.mask = layers, mask
            yield
        finally:
            _thread.layers = None


def _look_up(original: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling() and _thread.layers is not None:
        return _attention
    if original is not None:
        return original(*args, **kwargs)
    functions, _ = compat.attention_registries()
    return getattr(type(functions), _LOOK_UP)(functions, *args, **kwargs)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[Tensor, None]:
    assert _thread.layers is not None
    has_mask = attention_mask is not None and attention_mask.data_ptr() != _thread.mask.data_ptr()
    return _thread.layers.attend(query, key, value, has_mask, options)[None], None


@contextmanager
def without_cast_weights() -> Iterator[None]:
    """Autocast keeps copies of weights until its block ends, and a graph must not point to one.

    Accelerate's wrapper of `forward` turns that on again, so none may be left from another pass.
    """
    torch.clear_autocast_cache()
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)
        torch.clear_autocast_cache()
