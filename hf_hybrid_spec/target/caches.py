"""Transformers' KV caches: looking into them, and moving one row's keys and values in and out."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.kv import KV, Recurrence

PLAIN_LAYERS = compat.DynamicLayer, compat.DynamicSlidingWindowLayer


def self_attention(cache: Any) -> Any:
    """The part of a cache that grows with the text."""
    return getattr(cache, "self_attention_cache", cache)


def stored_layers(cache: Any) -> list[Any]:
    """Without the places of last layers that read an earlier one's keys and values (Gemma 4)."""
    layers = list(cache.layers)
    while layers and type(layers[-1]).__name__ == "DummyLayer":  # not in early releases
        layers.pop()
    return layers


def has_own_layers(cache: Any) -> bool:
    """Whether the model has brought its own kind of cache layer."""
    layers = self_attention(cache).layers
    return any(type(layer).__module__ != compat.CACHE_MODULE for layer in layers)


def holds_state(layer: Any) -> bool:
    """Hybrid models keep an empty place in the cache for each layer that is only an MLP."""
    convolutions = getattr(layer, "is_conv_states_initialized", {})
    recurrences = getattr(layer, "is_recurrent_states_initialized", {})
    return any([getattr(layer, "is_initialized", 0), *convolutions.values(), *recurrences.values()])


def reach_of(cache: Any) -> float:
    """The length from which a text can no longer be cut back to any of its tokens."""
    lengths = (
        getattr(layer, "sliding_window", math.inf) if type(layer) in PLAIN_LAYERS else 0
        for layer in stored_layers(self_attention(cache))
    )
    return min(lengths, default=math.inf)


def recurrence_of(layer: Any, row: int) -> Recurrence:
    state = layer.recurrent_states[0]
    return Recurrence(layer.conv_states[0][row].T[None], None if state is None else state[row])


def fill_recurrence(
    cache: Any, index: int, rows: list[Recurrence], columns: int, dtype: torch.dtype
) -> None:
    """Replace a layer with one that has these rows, and has seen this many columns."""
    cache.layers[index] = layer = compat.LinearAttentionLayer()
    cache.update_conv_state(torch.cat([row.inputs for row in rows]).mT.to(dtype), index)
    if states := [row.state for row in rows if row.state is not None]:
        cache.update_recurrent_state(torch.stack(states), index)
    if hasattr(layer, "cumulative_length_linear"):  # not in early releases
        layer.cumulative_length_linear.fill_(columns)


def fill_layer(cache: Any, index: int, keys: Tensor, values: Tensor, length: int) -> None:
    """Give an empty layer the last columns of `length`. The others lie outside the window."""
    if index >= len(cache.layers) or not cache.layers[index].is_sliding:
        keys, values = widened(keys, length), widened(values, length)
    cache.update(keys, values, index)
    if cache.layers[index].is_sliding:
        cache.layers[index].cumulative_length = length


def widened(states: Tensor, columns: int) -> Tensor:
    """Keys or values, with zeros before them for the columns that a window has dropped."""
    missing = columns - states.shape[-2]
    return torch.nn.functional.pad(states, (0, 0, missing, 0)) if missing else states


def export_row(cache: Any, length: int) -> KV:
    """A cache of one row, as views that are good until its next pass."""
    kv = KV(length, [], length)
    for index, layer in enumerate(stored_layers(cache)):
        if type(layer) in PLAIN_LAYERS and layer.is_initialized:
            kv.tensors += layer.keys[0], layer.values[0]
            kv.windows += [getattr(layer, "sliding_window", None)] * 2
        else:
            kv.states[index] = layer
    return kv


def load_row(cache: Any, kv: KV, dtype: torch.dtype | None = None) -> None:
    """Load a row into an empty cache, converted to `dtype` if that is given."""
    tensors = iter(kv.tensors)
    for index in range(len(kv.tensors) // 2 + len(kv.states)):
        state = kv.states.get(index)
        if isinstance(state, Recurrence):
            fill_recurrence(cache, index, [state], kv.length, dtype or state.inputs.dtype)
        elif state is not None:
            cache.layers[index] = copy.deepcopy(state)
        else:
            keys = next(tensors)[None].to(dtype=dtype)
            values = next(tensors)[None].to(dtype=dtype)
            fill_layer(cache, index, keys, values, kv.length)
