"""The calls that we cannot speed up, each with its reason."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from hf_hybrid_spec.engine.stats import GenerationStats, Recorder
from hf_hybrid_spec.integration.options import Prepared
from hf_hybrid_spec.integration.warning import warn
from hf_hybrid_spec.models.causal_lm import CACHE_KEYWORDS, CausalLM
from hf_hybrid_spec.policy.draft import TARGET

_KNOWN_INPUTS = {*CACHE_KEYWORDS, "attention_mask", "position_ids", "use_cache", "logits_to_keep"}
_PROMPTS = ("inputs", "input_ids")
_TOP_K_SIZES = ("index_topk", "indexer_budget", "keep_window_size")


class FallbackWarning(UserWarning):
    """A call with a candidate generator ran as plain decoding."""


def announce(reason: str, stats: GenerationStats) -> None:
    if stats.fallback_reason != reason:
        stats.fallback_reason = reason
        warn(f"hf_hybrid_spec is not speeding up this call: {reason}.", FallbackWarning)


def eos_ids(config: Any) -> set[int]:
    eos = config.eos_token_id
    return set() if eos is None else set(torch.as_tensor(eos).flatten().tolist())


def until_eos(tokens: list[int], eos: set[int]) -> list[int]:
    """`tokens` up to and with the first EOS."""
    return tokens[: next((i + 1 for i, token in enumerate(tokens) if token in eos), len(tokens))]


def prompt_columns(model: Any, arguments: dict[str, Any]) -> int:
    """How many columns of generate()'s result will come before the new tokens."""
    names = ("decoder_input_ids",) if model.config.is_encoder_decoder else _PROMPTS
    given = [ids for name in names if isinstance(ids := arguments.get(name), Tensor)]
    if given and not given[0].is_floating_point():
        return given[0].shape[-1]
    return int(model.config.is_encoder_decoder or arguments.get("inputs_embeds") is None)


def count_output(result: Any, start: int, config: Any, recorder: Recorder) -> None:
    sequences = getattr(result, "sequences", result)
    if isinstance(sequences, Tensor) and sequences.ndim == 2:
        for tokens in sequences[:, start:].tolist():
            recorder.add_row([TARGET] * len(until_eos(tokens, eos_ids(config))))


def for_external(generator: Any, rows: int) -> str | None:
    """Reasons that lie with a generator which is asked through its two methods, if there is one."""
    if generator is not None and rows > 1:
        return f"{type(generator).__name__}.get_candidates takes one row, not a batch"
    if getattr(generator, "requires_model_outputs", False):
        return f"{type(generator).__name__} needs the target's inner outputs"
    return None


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


def after_preparation(model: CausalLM, prepared: Prepared, arguments: dict[str, Any]) -> str | None:
    """Reasons that show in the prepared inputs. `arguments` are the caller's own."""
    inputs = prepared.inputs
    cache, positions = inputs.get(model.cache_keyword), inputs.get("position_ids")
    extra = [
        name
        for name, value in inputs.items()
        if name not in _KNOWN_INPUTS
        and value is not None
        and not (type(value) is dict and not value)
    ]
    if extra:
        # generate() may have replaced the caller's input, as it does images by their encoding.
        tensors = (name for name, value in arguments.items() if isinstance(value, Tensor))
        given = [name for name in extra if name in arguments]
        given += [name for name in tensors if name not in (*_KNOWN_INPUTS, *_PROMPTS)]
        if given:
            return f"the model input `{given[0]}` is not supported"
        return f"{type(model.module).__name__} prepares inputs of its own for each step"
    if cache is None or not inputs.get("use_cache"):
        return "speculation needs a Transformers KV cache, and this call has none"
    if type(cache) is not DynamicCache or cache.offloading:
        return f"a {type(cache).__name__} like this one cannot be rolled back"
    if positions is not None and positions.ndim != 2:
        return "multi-dimensional positions are not supported"
    if _adapter_rewrites_inputs(model.module):
        return "its PEFT adapter rewrites the inputs at every step"
    own_layers = any(not type(each).__module__.endswith(".cache_utils") for each in cache.layers)
    if own_layers and not prepared.mask.all():
        return "padding is not supported with a cache layer of the model's own"
    start = prepared.ids.shape[1] if positions is None else int(positions.max()) + 1
    budget = prepared.stopping()[0] - 1
    top_k = min(filter(None, (getattr(model.config, n, 0) for n in _TOP_K_SIZES)), default=None)
    if top_k and max(start, prepared.ids.shape[1]) + budget > top_k:
        return f"past {top_k} tokens its top-k attention breaks ties by the width of the pass"
    if start + budget > (limit := stable_positions(model)):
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
