"""The calls that we cannot speed up, each with its reason."""

import warnings
from typing import Any

import torch
from transformers import DynamicCache

from hf_hybrid_spec.models.causal_lm import CACHE_KEYWORDS, CausalLM

_KNOWN_INPUTS = {*CACHE_KEYWORDS, "attention_mask", "position_ids", "use_cache", "logits_to_keep"}


class FallbackWarning(UserWarning):
    """A call with a candidate generator ran as plain decoding."""


def warn(reason: str) -> None:
    warnings.warn(f"hf_hybrid_spec is not speeding up this call: {reason}.", FallbackWarning, 2)


def before_preparation(model: Any, config: Any, arguments: dict[str, Any]) -> str | None:
    """Reasons for which generate() must be left to choose its own decoding method."""
    mode = config.get_generation_mode(arguments.get("assistant_model")).value
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    synced = arguments.get("synced_gpus")
    if arguments.get("custom_generate") is not None:
        return "`custom_generate` has its own loop"
    if mode == "assisted_generation":
        return "it also asks for Transformers' own assisted generation; choose one of the two"
    if mode not in ("greedy_search", "sample"):
        return f"{mode.replace('_', ' ')} is not supported"
    if model.config.is_encoder_decoder:
        return "encoder-decoder models are not supported"
    if config.cache_implementation not in (None, "dynamic"):
        return f"the {config.cache_implementation} cache cannot be rolled back"
    if config.token_healing:
        return "`token_healing` is not supported"
    if config.output_attentions or config.output_hidden_states:
        return "attentions and hidden states are only returned by plain decoding"
    if synced or (synced is None and distributed and torch.distributed.get_world_size() > 1):
        return "the processes of a distributed run must make the same passes"
    return None


def after_preparation(model: CausalLM, inputs: dict[str, Any], end: int) -> str | None:
    """Reasons that show in the prepared inputs of a call that may reach the length `end`."""
    cache, positions = inputs.get(model.cache_keyword), inputs.get("position_ids")
    extra = [
        name
        for name, value in inputs.items()
        if name not in _KNOWN_INPUTS
        and value is not None
        and not (type(value) is dict and not value)
    ]
    if extra:
        return f"the model input `{extra[0]}` is not supported"
    if cache is None or not inputs.get("use_cache"):
        return "speculation needs a Transformers KV cache, and this call has none"
    if type(cache) is not DynamicCache or cache.offloading:
        return f"a {type(cache).__name__} like this one cannot be rolled back"
    if positions is not None and positions.ndim != 2:
        return "multi-dimensional positions are not supported"
    if _adapter_rewrites_inputs(model.module):
        return "its PEFT adapter rewrites the inputs at every step"
    if end > (limit := stable_positions(model)):
        return f"the model rescales its positions past {limit} tokens; lower `max_new_tokens`"
    return None


def stable_positions(model: CausalLM) -> float:
    """Dynamic RoPE depends on the last position of a pass, so past this a draft would change it."""
    rope = getattr(model.config, "rope_parameters", None) or {}
    limits = [float("inf")]
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if "dynamic" in parameters.get("rope_type", ""):
            limits.append(model.position_limit)
        if parameters.get("rope_type") == "longrope":
            limits.append(parameters.get("original_max_position_embeddings", model.position_limit))
    return min(limits)


def _adapter_rewrites_inputs(module: Any) -> bool:
    owner = getattr(module.prepare_inputs_for_generation, "__self__", module)
    adapter = getattr(owner, "active_peft_config", None)
    return any(getattr(adapter, n, None) for n in ("is_prompt_learning", "alora_invocation_tokens"))
