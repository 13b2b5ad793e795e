"""Every reason to run a call as plain decoding. Each check raises a `Refusal`, or returns."""

from typing import Any

import torch
from transformers import DynamicCache

from hf_hybrid_spec.backends.limits import Limits
from hf_hybrid_spec.backends.static_cache import STATIC_CACHES, has_stand_in, may_overflow
from hf_hybrid_spec.backends.use import ModelUse
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.caches import has_own_layers, self_attention
from hf_hybrid_spec.target.model import CausalLM
from hf_hybrid_spec.target.notices import Refusal
from hf_hybrid_spec.target.prompts import Prompts
from hf_hybrid_spec.target.provenance import Provenance

OWN_LOOP = "{} has a decoding loop of its own"
MODEL_CHANGED = "a processor, criterion or streamer changed the model, or added a hook to it"


def _refuse(applies: object, reason: str) -> None:
    if applies:
        raise Refusal(reason)


def check_settings(model: Any, config: Any, arguments: dict[str, Any]) -> None:
    """This runs before generate() prepares the call, which must then choose its own loop."""
    mode = config.get_generation_mode(arguments.get("assistant_model")).value
    cache = config.cache_implementation
    _refuse(arguments.get("custom_generate") is not None, "`custom_generate` has its own loop")
    _refuse(
        mode == "assisted_generation",
        "it also asks for Transformers' own assisted generation; choose one of the two",
    )
    _refuse(mode not in ("greedy_search", "sample"), f"{mode.replace('_', ' ')} is not supported")
    _refuse(
        cache not in (None, "dynamic", *STATIC_CACHES), f"the {cache} cache cannot be rolled back"
    )
    _refuse(config.token_healing, "`token_healing` is not supported")
    _refuse(
        config.output_attentions or config.output_hidden_states,
        "attentions and hidden states are only returned by plain decoding",
    )
    _refuse(
        _is_synchronised(model, arguments),
        "the processes of a distributed run must make the same passes",
    )


def check_batch_settings(batching: Any, persistent_manager: bool) -> None:
    """Check the arguments of generate_batch()."""
    _refuse(persistent_manager, "`persistent_manager` needs Transformers' own engine")
    logprobs = getattr(batching, "return_logprobs", False)
    _refuse(logprobs, "`return_logprobs` needs Transformers' own engine")
    compat.require(compat.GenerationOutput, compat.RequestStatus)


def check_external(generator: Any, rows: int) -> None:
    """`generator` is one that is asked through its two methods, or None."""
    name = type(generator).__name__
    _refuse(generator is not None and rows > 1, f"{name}.get_candidates takes one row, not a batch")


def check_prompts(model: CausalLM, prompts: Prompts, budget: int) -> None:
    cache, positions = prompts.inputs.get(model.cache_keyword), prompts.positions
    _refuse(
        cache is None or not prompts.inputs.get("use_cache"),
        "speculation needs a Transformers KV cache, and this call has none",
    )
    if has_stand_in(cache):
        overflows = may_overflow(model, cache, prompts, budget)
        _refuse(overflows, "the text may outgrow its StaticCache; lower `max_new_tokens`")
    elif type(growing := self_attention(cache)) is not DynamicCache or growing.offloading:
        raise Refusal(f"a {type(growing).__name__} like this one cannot be rolled back")
    _refuse(
        positions is not None and (positions.ndim > 3 or positions.is_floating_point()),
        f"`{model.names.positions}` of this kind are not supported",
    )
    owner = getattr(model.module.prepare_inputs_for_generation, "__self__", None)
    adapter = getattr(owner, "active_peft_config", None)
    _refuse(
        any(getattr(adapter, n, None) for n in ("is_prompt_learning", "alora_invocation_tokens")),
        "its PEFT adapter rewrites the inputs at every step",
    )
    _refuse(
        has_own_layers(cache) and prompts.is_padded,
        "padding is not supported with a cache layer of the model's own",
    )


def check_input(model: CausalLM, prompts: Prompts, name: str | None) -> None:
    """`name` is an input that we cannot give to later passes, if there is one.

    generate() may have made it of one of the caller's, as it encodes images.
    """
    kind, given = type(model.module).__name__, [*prompts.media]
    _refuse(name and not given, f"{kind} prepares inputs of its own for each step")
    if name:
        raise Refusal(f"the model input `{name if name in given else given[0]}` is not supported")


def check_joinable(model: CausalLM, prompts: Prompts, budget: int, max_columns: float) -> None:
    """A row among others that come and go has only its tokens, and must stay within any limits."""
    check_input(model, prompts, next(iter(model.names.others(prompts.inputs)), None))
    length = prompts.ids.shape[1]
    if limits := Limits.of(model, length, length, budget):
        raise Refusal(f"{limits.reason}; lower `max_new_tokens`")
    check_prompts(model, prompts, budget)
    _refuse(not prompts.has_usual_positions, "the model numbers its positions in its own way")
    _refuse(length + budget > max_columns, f"remote code is probed up to {max_columns} tokens")


def check_rows_can_join(model: CausalLM) -> None:
    _refuse(model.has_encoder, "an encoder-decoder model's rows cannot join a running batch")


def check_limits(model: CausalLM, limits: Limits) -> None:
    """A draft must fit before the first limit."""
    # A recurrent layer runs tokens again after a rejection.
    recurs = not all(layer.is_croppable for layer in self_attention(model.new_cache()).layers)
    _refuse(limits.end < 2 or (recurs and not limits.is_top_k), limits.reason)


def check_loop(foreign: set[str]) -> None:
    """`foreign` are functions that plain decoding would run between its passes, and we skip."""
    name = min(foreign, default=None)
    _refuse(name, f"`{name}` is not that of {compat.RELEASE}, and only plain decoding runs it")


def check_custom_code(code: Provenance) -> None:
    """No probe can vouch for such code, since it may wait for a token, a length or a moment."""
    _refuse(
        code.foreign,
        f"{code.foreign} is custom code, which may act otherwise on several tokens in one pass "
        "than on one; if it treats all tokens alike, give the generator `trust_custom_code=True`",
    )


def check_not_compiled(use: ModelUse) -> None:
    """For a backend whose passes could be slower than those of compiled plain decoding."""
    reason = "plain decoding is compiled here, and our passes would be slower."
    _refuse(use.is_compiled and use.needs.is_target, " ".join([reason, *use.advice]).rstrip("."))


def could_not_probe(module: Any, error: Exception) -> Refusal:
    """If the fault is real, plain decoding will raise it."""
    name = type(module).__name__
    return Refusal(f"{name} could not be probed under {compat.RELEASE} ({error!r})")


def failed_probe(module: Any, code: Provenance) -> Refusal:
    name, hint = type(module).__name__, ""
    if module.training:
        hint = "; it is in training mode, so try eval()"
    elif code.foreign:
        hint = f"; it runs {code.foreign}"
    return Refusal(
        f"{name} gives other logits for several tokens in one pass than one by one{hint}"
    )


def _is_synchronised(model: Any, arguments: dict[str, Any]) -> bool:
    """Transformers says so for FSDP and ZeRO-3. Tensor parallelism shares each pass as well."""
    if compat.is_synced(model, arguments.get("synced_gpus")):
        return True
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    meshes = (getattr(part, "device_mesh", None) for part in model.parameters())
    return any(mesh and mesh.size() > 1 for mesh in (compat.device_mesh(model), *meshes))
