"""Calls with a StaticCache. It cannot hold a tree, so a DynamicCache stands in for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from transformers import StaticCache

from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.caches import fill_layer, stored_layers, widened
from hf_hybrid_spec.target.model import CausalLM
from hf_hybrid_spec.target.prompts import Prompts

STATIC_CACHES = ("static", "sliding_window", "hybrid", "hybrid_chunked")  # all the same today


@contextmanager
def standing_in(model: CausalLM, given: Prompts) -> Iterator[tuple[Prompts, bool]]:
    """The call to run, and whether plain decoding would compile the model for it.

    A StaticCache ends as plain decoding leaves it, or after an error as it was.
    """
    module = model.module
    static: Any = given.inputs.get(model.cache_keyword)
    if type(static) is not StaticCache:
        yield given, False
        return
    would_compile = compat.would_compile(module, given.inputs, given.config)
    dynamic, held = model.new_cache(), int(static.get_seq_length())
    compat.mark_as_users(dynamic, compat.is_users_cache(static))
    for index, layer in enumerate(stored_layers(static) if held else ()):
        fill_layer(dynamic, index, layer.keys[:, :, :held], layer.values[:, :, :held], held)
    yield replace(given, inputs=given.inputs | {model.cache_keyword: dynamic}), would_compile
    if given.wants_cache(model.cache_keyword) and dynamic.get_seq_length() > held:
        for layer, source in zip(stored_layers(static), dynamic.layers, strict=False):
            _fill(layer, source)


def has_stand_in(cache: Any) -> bool:
    if type(cache) is not StaticCache or cache.offloading:
        return False
    known = compat.StaticLayer, compat.StaticSlidingWindowLayer
    return all(type(layer) in known for layer in stored_layers(cache))


def may_overflow(model: CausalLM, cache: Any, prompts: Prompts, budget: int) -> bool:
    """Plain decoding would then fail, or let a window shrink to the cache."""
    mask, held = prompts.inputs.get("attention_mask"), int(cache.get_seq_length())
    columns = prompts.ids.shape[1]
    if mask is not None:
        columns = max(columns, mask.shape[1])
    elif columns <= held:  # the ids leave out the text that is cached
        columns += held
    end = columns + budget - 1
    return any(
        static.max_cache_len < min(end, getattr(dynamic, "sliding_window", end))
        for static, dynamic in zip(stored_layers(cache), model.new_cache().layers, strict=False)
    )


def _fill(layer: Any, source: Any) -> None:
    """A full static window has one more column than a dynamic one, which is never read."""
    length = source.get_seq_length()
    columns = min(length, layer.max_cache_len)
    layer.reset()
    layer.update(widened(source.keys, columns), widened(source.values, columns))
    if layer.is_sliding:
        layer.cumulative_length_int = length
