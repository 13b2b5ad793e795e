"""What a model's attention masks look like, as far as its config tells."""

import math
from collections.abc import Container
from typing import Any

from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.caches import PLAIN_LAYERS, stored_layers
from hf_hybrid_spec.target.model import CausalLM

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"


def layer_windows(model: CausalLM) -> list[int | None] | None:
    """As `cache_windows`, but also None if the model's attention takes no mask of ours."""
    return cache_windows(model) if _takes_masks(model) else None


def cache_windows(model: CausalLM, recurrent: Container[int] = ()) -> list[int | None] | None:
    """The sliding window or chunk of each layer with a cache; None if one is of another kind.

    The layers with the numbers in `recurrent` may be of any kind.
    """
    layers = stored_layers(model.new_cache())
    windows = [getattr(layer, "sliding_window", None) for layer in layers]
    layers = [layer for index, layer in enumerate(layers) if index not in recurrent]
    kinds = enumerate(getattr(model.config, "layer_types", None) or ())
    layer_types = {kind for index, kind in kinds if index not in recurrent}
    is_known = (
        model.takes_positions
        and layer_types <= {FULL, local_layer_type(model.config)}
        and all(type(layer) in PLAIN_LAYERS for layer in layers)
        and len(set(windows) - {None}) <= 1
    )
    return windows if is_known else None


def local_layer_type(config: Any) -> str:
    """Transformers' name for those of the model's layers that do not see the whole text."""
    return CHUNKED if getattr(config, "attention_chunk_size", None) else SLIDING


def uniform_columns(config: Any) -> float:
    """From this many columns on, Llama 4 scales its queries by one count for a whole batch."""
    return config.floor_scale if getattr(config, "attn_temperature_tuning", False) else math.inf


def _takes_masks(model: CausalLM) -> bool:
    """Flash attention takes none, but sdpa can stand in for it in the passes that have one."""
    attention = compat.attention(model.config)
    if attention in ("eager", "sdpa"):
        return True
    return "flash" in attention and compat.supports_sdpa(model.module)
