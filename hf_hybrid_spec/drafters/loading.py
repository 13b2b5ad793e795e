"""From what a user gives as a drafter, to the drafter that runs beside a target."""

import os
from typing import Any

import torch

from hf_hybrid_spec.drafters import early_exit, encoder_decoder, gemma4, language_model
from hf_hybrid_spec.drafters.base import BaseDrafter
from hf_hybrid_spec.drafters.dflash import kind as dflash
from hf_hybrid_spec.drafters.eagle3 import kind as eagle3
from hf_hybrid_spec.drafters.kind import ASSISTANT, FOLLOWS, DrafterKind, Pairing
from hf_hybrid_spec.drafters.mtp import kind as mtp
from hf_hybrid_spec.target.loading import loading
from hf_hybrid_spec.target.notices import Refusal

# The first that recognises a drafter, or loads a name, has it.
KINDS = (
    early_exit.KIND,
    mtp.KIND,
    dflash.KIND,
    eagle3.PARALLEL_KIND,
    eagle3.KIND,
    gemma4.KIND,
    encoder_decoder.KIND,
    language_model.KIND,
)


def kind_of(drafter: Any, argument: str = ASSISTANT) -> DrafterKind:
    kind = next((kind for kind in KINDS if kind.recognises(drafter)), None)
    if kind is None or (kind.needs_target and argument != ASSISTANT):
        raise TypeError(
            f"`{argument}` must be a language model, or the Hub id or folder of one, not "
            f"{kind.name if kind else 'a ' + type(drafter).__name__}."
        )
    return kind


def load_drafter(name: str, argument: str, dtype: str | None, device: str | None) -> Any:
    loaded = (kind.load(name, argument, dtype, device) for kind in KINDS)
    drafter = next(drafter for drafter in loaded if drafter is not None)
    with loading(argument, name):
        kind = kind_of(drafter)
        if kind.needs_target and "assistant" not in argument:
            raise ValueError(f"it is {kind.name}, which can only be the assistant")
    return drafter


def resolve_drafter(value: Any, argument: str) -> Any:
    if isinstance(value, str | os.PathLike):
        value = load_drafter(os.fspath(value), f"`{argument}`", "auto", "cpu")
        if isinstance(value, torch.nn.Module):
            setattr(value, FOLLOWS, True)
    if hasattr(value, "get_base_model"):  # PEFT puts its adapters inside the base model
        value = value.get_base_model()
    if isinstance(value, torch.nn.Module):
        value = getattr(value, "_orig_mod", value)  # torch.compile
    if value is not None:
        kind_of(value, argument)
    return value


def open_drafter(drafter: Any, pairing: Pairing) -> BaseDrafter:
    """Check `drafter` against the target, and set it up for one call.

    A `Refusal` says why a drafter that suits the target must sit out this one call.
    """
    kind = kind_of(drafter, pairing.argument)
    if kind.needs_target and pairing.target is None:
        raise ValueError(f"Drafting with {kind.name} needs the target: use generate(), unchanged.")
    if kind.follows_layers and pairing.target.has_encoder:
        raise ValueError(f"An encoder-decoder model cannot draft with {kind.name}.")
    if kind.follows_layers and "inputs_embeds" in pairing.target.extra.prompt:
        raise Refusal(f"{kind.name} needs the prompt's tokens, and this call has `inputs_embeds`")
    kind.check(drafter, pairing)
    return kind.open(drafter, pairing)
