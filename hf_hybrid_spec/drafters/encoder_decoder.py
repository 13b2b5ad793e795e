"""A smaller model of an encoder-decoder's family as a kind of drafter."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq, GenerationMixin

from hf_hybrid_spec.backends.eager import linear
from hf_hybrid_spec.drafters.base import BaseDrafter
from hf_hybrid_spec.drafters.draft_model import ModelDrafter
from hf_hybrid_spec.drafters.kind import ASSISTANT, DrafterKind, Pairing, placed
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.inputs import ExtraInputs
from hf_hybrid_spec.target.loading import load_model, stored_config
from hf_hybrid_spec.target.model import CausalLM
from hf_hybrid_spec.target.notices import Refusal
from hf_hybrid_spec.target.vocabulary import MAX_PADDING, find_tokenizer, mismatch, same_tokens

_NAME = "an encoder-decoder model"


def _recognises(model: Any) -> bool:
    """Distil-Whisper is also used as a bare decoder, which reads what the target has encoded."""
    return isinstance(model, GenerationMixin) and (
        model.config.is_encoder_decoder
        or "encoder_outputs" in inspect.signature(model.forward).parameters
    )


def _check(model: Any, pairing: Pairing) -> None:
    target = pairing.target
    draft_tokenizer = find_tokenizer(model.name_or_path)
    if not target.has_encoder:
        raise ValueError(f"`{ASSISTANT}` is {_NAME}, and can only draft for another.")
    if draft_tokenizer is not None and pairing.tokenizer is not None:
        differs = not same_tokens(pairing.tokenizer, draft_tokenizer)
    else:
        differs = abs(CausalLM(model).vocab_size - target.vocab_size) > MAX_PADDING
    if differs:
        raise mismatch(model, ASSISTANT)


def _open(model: Any, pairing: Pairing) -> BaseDrafter:
    target, needs = pairing.target, pairing.needs
    model = placed(model, target)
    rows, given = target.extra.rows, target.extra.prompt
    if model.config.is_encoder_decoder:
        inputs = {}
        if "attention_mask" in given:
            inputs["attention_mask"] = given["attention_mask"].to(model.device)
        with linear.attached(model), linear.active(needs.fast, needs.measured):
            inputs["encoder_outputs"] = _encoded(model, target.extra, inputs)
    else:
        states = given["encoder_outputs"][0]
        if states.shape[-1] != model.config.hidden_size:
            raise ValueError(f"`{ASSISTANT}` has no encoder, and is too narrow for the target's.")
        inputs = {"encoder_outputs": (states.to(model.device, model.dtype),)}
    ids = torch.zeros((rows, 1), dtype=torch.long, device=model.device)
    extra = ExtraInputs.of(model, ids, inputs)
    return ModelDrafter(model, replace(pairing, prefixes=None), extra=extra)


def _encoded(model: Any, extra: ExtraInputs, inputs: dict[str, Any]) -> Any:
    source = extra.source
    reads_ids = model.main_input_name == "input_ids"
    if (
        source is None
        or source.is_floating_point() == reads_ids
        or (reads_ids and source.min() < 0)
    ):
        raise Refusal(f"its encoder needs `{model.main_input_name}`, which this call does not give")
    source = source.repeat_interleave(extra.rows // len(source), 0)
    source = source.to(model.device, None if reads_ids else model.dtype)
    return model.get_encoder()(source, **inputs, return_dict=True)


def _load(name: str, argument: str, dtype: str | None, device: str | None) -> Any:
    config = stored_config(name)
    if not config.get("is_encoder_decoder"):
        return None
    is_speech = compat.is_speech_model(config.get("model_type"))
    auto = AutoModelForSpeechSeq2Seq if is_speech else AutoModelForSeq2SeqLM
    return load_model(name, argument, dtype, device, auto)


KIND = DrafterKind(_NAME, _recognises, _check, _open, _load, follows_layers=False)
