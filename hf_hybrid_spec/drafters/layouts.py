"""What the readers of drafters' config.json files share: the layer's sizes, and refusing by name.

A setting that is overlooked gives no error and no wrong output, only drafts that are rejected.
So a reader lists the keys that it knows, and any other key is refused.
"""

import copy
from collections.abc import Collection, Mapping
from typing import Any

from transformers import Qwen3Config

FULL, SLIDING = "full_attention", "sliding_attention"
TAKE_MASKS = ("eager", "sdpa")  # flash and flex attention take no 4D mask
Saved = Mapping[str, Any]  # a config.json, or a part of one
SPECULATOR_TYPE = "speculators_model_type"
# Keys that say nothing of what a drafter computes.
INERT_KEYS = (
    *("architectures", "auto_map", "model_type", "dtype", "torch_dtype", "transformers_version"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "use_cache"),
    *("attention_dropout", "initializer_range", "pretraining_tp", "has_no_defaults_at_init"),
)
SPECULATORS_KEYS = (
    *INERT_KEYS,
    *(SPECULATOR_TYPE, "speculators_version", "speculators_config", "transformer_layer_config"),
    *("draft_vocab_size", "target_hidden_size", "mask_token_id", "max_anchors"),
)
_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias", "layer_types"),
    "max_position_embeddings",
)
_QWEN3_SETTINGS = (
    *_SIZES,
    *("hidden_act", "rope_parameters", "rope_theta", "rope_scaling", "partial_rotary_factor"),
    *("sliding_window", "use_sliding_window", "max_window_layers"),
)
LAYER_KEYS = (*INERT_KEYS, *_QWEN3_SETTINGS, "mlp_bias")  # a bias would show among the tensors
_GEMMA_OFF = (
    *("enable_moe_block", "hidden_size_per_layer_input", "num_kv_shared_layers"),
    "use_double_wide_mlp",
)
GEMMA_KEYS = (
    *INERT_KEYS,
    *_SIZES,
    *_GEMMA_OFF,
    *("hidden_activation", "rope_parameters", "global_head_dim", "num_global_key_value_heads"),
    *("attention_k_eq_v", "final_logit_softcapping"),
    # These describe the target, from whose config the drafter's is copied.
    *("sliding_window", "use_bidirectional_attention", "vocab_size_per_layer_input"),
    *("target_model_type", "target_text_model_type"),
)


def refuse_unknown(saved: Saved, known: Collection[str], within: str = "") -> None:
    """Raise for the keys that are set but not `known`. `within` is the key of this part."""
    prefix = f"{within}." if within else ""
    unknown = [
        f"`{prefix}{key}`"
        for key, value in saved.items()
        if key not in known and value is not None and not key.startswith("_")
    ]
    if unknown:
        raise ValueError(f"its config.json has {', '.join(unknown)}, which we do not implement")


def require_value(saved: Saved, key: str, *allowed: Any) -> None:
    """Raise if `key` is set to a value that is not `allowed`."""
    value = saved.get(key)
    if value is not None and value not in allowed:
        choices = " or ".join(map(repr, allowed))
        raise ValueError(f"its config.json has `{key}` = {value!r}, and we implement {choices}")


def required(saved: Saved, key: str) -> Any:
    if saved.get(key) is None:
        raise ValueError(f"its config.json has no `{key}`")
    return saved[key]


def whole_number(saved: Saved, key: str, least: int = 1) -> int:
    value = required(saved, key)
    if type(value) is not int or value < least:
        raise ValueError(f"its `{key}` must be a whole number of at least {least}, not {value!r}")
    return value


def whole_numbers(saved: Saved, key: str, least: int) -> list[int]:
    values = required(saved, key)
    if not (isinstance(values, list) and values):
        raise ValueError(f"its `{key}` must be a list of layers, not {values!r}")
    return [whole_number({key: value}, key, least) for value in values]


def architecture(saved: Saved) -> str | None:
    return next(iter(saved.get("architectures") or ()), None)


def speculative_tokens(saved: Saved) -> int | None:
    """How many tokens a checkpoint of speculators says that it drafts."""
    methods = (saved.get("speculators_config") or {}).get("proposal_methods") or [{}]
    return methods[0].get("speculative_tokens")


def qwen3_layer(saved: Saved) -> Any:
    """The config of Qwen3 layers with the sizes of a Qwen3 or Llama config."""
    require_value(saved, "model_type", "qwen3", "llama")
    settings = {key: copy.deepcopy(saved[key]) for key in _QWEN3_SETTINGS if key in saved}
    if saved.get("model_type") == "llama":
        heads = whole_number(saved, "num_attention_heads")
        settings["head_dim"] = saved.get("head_dim") or whole_number(saved, "hidden_size") // heads
        settings["num_key_value_heads"] = saved.get("num_key_value_heads")
        settings["use_sliding_window"] = True  # Llama has no such switch, so `layer_types` decides
    if any(isinstance(value, dict) for value in (saved.get("rope_parameters") or {}).values()):
        raise ValueError("its `rope_parameters` differ by layer, which we do not implement")
    for kind in saved.get("layer_types") or ():
        require_value({"layer_types": kind}, "layer_types", FULL, SLIDING)
    return Qwen3Config(**settings)


def gemma_layer(saved: Saved) -> Any:
    """The config of Gemma 4's full-attention layers, as that of Qwen3 layers with a mark."""
    for key in _GEMMA_OFF:
        require_value(saved, key, False)
    for kind in saved.get("layer_types") or ():
        require_value({"layer_types": kind}, "layer_types", FULL)
    settings = {key: saved[key] for key in _SIZES if key in saved}
    settings["head_dim"] = whole_number(saved, "global_head_dim")
    settings["hidden_act"] = required(saved, "hidden_activation")
    settings["rope_parameters"] = dict(required(required(saved, "rope_parameters"), FULL))
    shares_projection = bool(saved.get("attention_k_eq_v"))
    if shares_projection:
        settings["num_key_value_heads"] = whole_number(saved, "num_global_key_value_heads")
    layer: Any = Qwen3Config(**settings)
    layer.is_gemma = True
    layer.attention_k_eq_v = shares_projection
    return layer


def is_gemma(layer: Any) -> bool:
    return getattr(layer, "is_gemma", False)


def embedding_scale(layer: Any) -> float:
    """What a network of such layers multiplies its embeddings by."""
    return layer.hidden_size**0.5 if is_gemma(layer) else 1.0


def deepspec_layer(saved: Saved, known: Collection[str]) -> Any:
    """The layers of a DeepSpec checkpoint, whose config is the target's plus the `known` keys."""
    known = (*known, "target_layer_ids", "num_target_layers")
    if str(architecture(saved)).startswith("Gemma4"):
        refuse_unknown(saved, (*GEMMA_KEYS, *known))
        return gemma_layer(saved)
    refuse_unknown(saved, (*LAYER_KEYS, *known))
    layer = qwen3_layer(saved)
    for kind in layer.layer_types:
        require_value({"layer_types": kind}, "layer_types", FULL)
    return layer
