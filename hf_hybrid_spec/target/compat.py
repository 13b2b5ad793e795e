"""Every private name of Transformers that we use, so that a new release cannot break a program.

A name that has moved, or a method whose arguments have changed, raises `Incompatible` when it is
used, never on import. Whoever catches that leaves the feature out, and warns with its message.
"""

import functools
import inspect
import traceback
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import transformers

from hf_hybrid_spec.target.notices import Refusal

RELEASE = f"Transformers {transformers.__version__}"
CACHE_MODULE = "transformers.cache_utils"
CACHE_METHODS = ("update", "get_seq_length", "get_mask_sizes")  # those that a forward pass calls
# The methods of a model that plain decoding runs between its passes, and our engine does not.
STEP_INPUTS = "prepare_inputs_for_generation"
LOOP_METHODS = ("_sample", "_prefill", STEP_INPUTS, "_update_model_kwargs_for_generation")


class Incompatible(Refusal):
    def __init__(self, name: str) -> None:
        super().__init__(f"`{name}` has changed in {RELEASE}; upgrade hf-hybrid-spec")


class _Missing:
    """Stands for a class or function that is gone. It can be subclassed, but not called."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        raise Incompatible(cls.__name__)


def _find(module: str, name: str, otherwise: type = _Missing) -> Any:
    try:
        return getattr(import_module(f"transformers.{module}"), name)
    except (ImportError, AttributeError):
        return type(name, (otherwise,), {})


def is_missing(found: Any) -> bool:
    return isinstance(found, type) and issubclass(found, _Missing)


def require(*found: Any) -> None:
    for definition in found:
        if is_missing(definition):
            raise Incompatible(definition.__name__)


def llama(name: str) -> Any:
    """A part of Llama or Qwen3, of which EAGLE-3 heads are made."""
    family = "qwen3" if name.startswith("Qwen3") else "llama"
    return _find(f"models.{family}.modeling_{family}", name)


def activation(name: str) -> type:
    known = _find("activations", "ACT2FN")
    return type(known[name]) if isinstance(known, Mapping) and name in known else _Missing


def is_speech_model(model_type: Any) -> bool:
    names = _find("models.auto.modeling_auto", "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES")
    return isinstance(names, Mapping) and model_type in names


def template_variables(template: str) -> frozenset[str]:
    """The names that a chat template reads. They are none if this release cannot tell."""
    find = _find("utils.chat_template_utils", "_get_template_variables")
    return frozenset() if is_missing(find) else frozenset(find(template))


CandidateGenerator: Any = _find("generation.candidate_generator", "CandidateGenerator", object)
PromptLookup: Any = _find("generation.candidate_generator", "PromptLookupCandidateGenerator")
DecoderOnlyOutput: Any = _find("generation.utils", "GenerateDecoderOnlyOutput")
EncoderDecoderOutput: Any = _find("generation.utils", "GenerateEncoderDecoderOutput")
GenerationOutput: Any = _find("generation.continuous_batching.requests", "GenerationOutput")
RequestStatus: Any = _find("generation.continuous_batching.requests", "RequestStatus")
CausalLMOutput: Any = _find("modeling_outputs", "CausalLMOutputWithPast")
DynamicLayer: Any = _find("cache_utils", "DynamicLayer")
DynamicSlidingWindowLayer: Any = _find("cache_utils", "DynamicSlidingWindowLayer")
LinearAttentionLayer: Any = _find("cache_utils", "LinearAttentionLayer")
StaticLayer: Any = _find("cache_utils", "StaticLayer")
StaticSlidingWindowLayer: Any = _find("cache_utils", "StaticSlidingWindowLayer")
MtpCache: Any = _find("cache_utils", "MtpCache")
MtpModel: Any = _find("modeling_layers", "MtpModel")
sdpa_attention_forward: Any = _find("integrations.sdpa_attention", "sdpa_attention_forward")

# How we call each method of a model that every accelerated call needs, without `self`.
_SAMPLE_ARGUMENTS = ("logits_processor", "stopping_criteria", "generation_config", "streamer")
_CALLS = {
    "_prepare_generation_config": (1, ()),
    "_extract_generation_mode_kwargs": (5, ()),
    "_prefill": (3, ()),
    "_sample": (1, _SAMPLE_ARGUMENTS),
    "_update_model_kwargs_for_generation": (2, ("is_encoder_decoder",)),
}


def check(model: Any) -> None:
    """Raise unless this release has all that a call needs, while it can still be run plainly."""
    require(DecoderOnlyOutput, EncoderDecoderOutput, CausalLMOutput, DynamicLayer)
    require(DynamicSlidingWindowLayer)
    for name in _CALLS:
        if not _takes(name, getattr(type(model), name, None)):
            raise Incompatible(name)


@functools.lru_cache(maxsize=256)
def _takes(name: str, function: Any) -> bool:
    count, keywords = _CALLS[name]
    try:
        inspect.signature(function).bind(*[None] * (1 + count), **dict.fromkeys(keywords))
    except (TypeError, ValueError):
        return False
    return True


def _call(owner: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """Calls a private method, and raises `Incompatible` if it is gone or takes other arguments.

    An error from deep inside the method is about the user's arguments, not about ours.
    """
    try:
        return getattr(owner, name)(*args, **kwargs)
    except (TypeError, AttributeError) as error:
        if len(traceback.extract_tb(error.__traceback__)) > 2:
            raise
        raise Incompatible(name) from error


def merged_config(model: Any, config: Any, **settings: Any) -> tuple[Any, dict[str, Any]]:
    """The GenerationConfig that a call would have, and those `settings` that are model inputs."""
    return _call(model, "_prepare_generation_config", config, **settings)


def is_synced(model: Any, synced_gpus: bool | None) -> bool:
    found = _call(model, "_extract_generation_mode_kwargs", None, {}, synced_gpus, None, None)
    return bool(found.get("synced_gpus"))


def default_setting(config: Any, name: str) -> Any:
    return _call(config, "_get_default_generation_params").get(name)


def pad_token(config: Any) -> int | None:
    """The padding token of a config that generate() has prepared, or None if it has none."""
    if not hasattr(config, "_pad_token_tensor"):
        raise Incompatible("_pad_token_tensor")
    return None if config._pad_token_tensor is None else int(config._pad_token_tensor)


def would_compile(model: Any, inputs: dict[str, Any], config: Any) -> bool:
    """Whether plain decoding would compile the model for a call's steps."""
    return bool(_call(model, "_valid_auto_compile_criteria", inputs, config))


def encodes_media_first(model: Any) -> bool:
    """Whether generate() encodes images before it decodes, in a way that `encode_media` can."""
    name = "_maybe_prepare_encoder_kwargs_for_generation"
    try:
        inspect.signature(getattr(model, name)).bind(None, {}, None, None)
        return bool(model._supports_mm_encoder_outputs())
    except (TypeError, AttributeError):
        return False


def encode_media(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    return model._maybe_prepare_encoder_kwargs_for_generation(None, inputs, None, None)


def prefill(model: Any, ids: Any, config: Any, inputs: dict[str, Any]) -> Any:
    return model._prefill(ids, config, inputs)


def decode_plainly(model: Any, ids: Any, *arguments: Any, **inputs: Any) -> Any:
    """Runs Transformers' loop. `arguments` are the processors, criteria, config and streamer."""
    return model._sample(ids, **dict(zip(_SAMPLE_ARGUMENTS, arguments, strict=True)), **inputs)


def inputs_after(model: Any, output: Any, inputs: dict[str, Any], tokens: int = 1) -> Any:
    """The model's inputs for the step after the one that gave `output` and this many tokens."""
    more = {"num_new_tokens": tokens} if tokens > 1 else {}
    return model._update_model_kwargs_for_generation(
        output, inputs, is_encoder_decoder=model.config.is_encoder_decoder, **more
    )


def is_users_cache(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


def mark_as_users(cache: Any, is_users: bool) -> None:
    cache._is_user_defined = is_users


def attention(config: Any) -> str:
    """The name of the config's attention implementation. It is empty if that is unknown."""
    return getattr(config, "_attn_implementation", None) or ""


def use_sdpa(config: Any) -> None:
    config._attn_implementation = "sdpa"


def supports_sdpa(model: Any) -> bool:
    return getattr(model, "_supports_sdpa", False)


def attention_functions() -> dict[str, Any]:
    """The table of attention functions that all models share, by the implementation's name."""
    return getattr(transformers.AttentionInterface, "_global_mapping", {})


def attention_registries() -> list[Any]:
    """Where a model looks up its attention function, and the function that makes its masks."""
    found = [
        _find("modeling_utils", "ALL_ATTENTION_FUNCTIONS"),
        _find("masking_utils", "ALL_MASK_ATTENTION_FUNCTIONS"),
    ]
    require(*found)
    return found


def experts_function(config: Any) -> Any:
    """What runs the config's experts, or None if their module does that itself."""
    registry = _find("integrations.moe", "ALL_EXPERTS_FUNCTIONS")
    return registry.get(config._experts_implementation)


def rope_frequencies(config: Any, kind: str, length: int) -> Any:
    """The inverse frequencies that this `kind` of RoPE has for a text of this length."""
    return _find("modeling_rope_utils", "ROPE_INIT_FUNCTIONS")[kind](config, seq_len=length)[0]


def device_mesh(model: Any) -> Any:
    return getattr(model, "_device_mesh", None)


def project_to_logits(mtp_network: Any, states: Any) -> Any:
    return mtp_network._project_to_logits(states)


def lends_mtp_layers() -> bool:
    needed = "forward_layer", "_project_to_logits", "create_masks_for_mtp_layer"
    return all(hasattr(MtpModel, name) for name in needed) and hasattr(MtpCache, "update")
