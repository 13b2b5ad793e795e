"""From what a user gives as a drafter, to the drafter that runs beside a target."""

import copy
import os
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import GenerationMixin

from hf_hybrid_spec.drafters.base import BaseDrafter
from hf_hybrid_spec.drafters.draft_model import ModelDrafter
from hf_hybrid_spec.drafters.eagle3.attached import AttachedHead
from hf_hybrid_spec.drafters.eagle3.checkpoint import is_head
from hf_hybrid_spec.drafters.eagle3.drafter import HeadDrafter
from hf_hybrid_spec.drafters.eagle3.head import Eagle3Head
from hf_hybrid_spec.models.causal_lm import CausalLM
from hf_hybrid_spec.models.loading import load_model, loading
from hf_hybrid_spec.models.prefix_cache import PrefixCache
from hf_hybrid_spec.models.profile import ProfiledModel, Usage
from hf_hybrid_spec.models.vocabulary import check_same_vocabulary

_FOLLOWS = "hybrid_spec_follows_target"  # marks a model that we loaded, and so may place
_placed: WeakKeyDictionary[Any, dict[torch.device, Any]] = WeakKeyDictionary()


def load_drafter(name: str, argument: str, dtype: str | None, device: str | None) -> Any:
    """A head follows the target's device and dtype, whatever is asked for."""
    if not is_head(name):
        return load_model(name, argument, dtype, device)
    with loading(argument, name):
        if "assistant" not in argument:
            raise ValueError("it is an EAGLE-3 head, which can only be the assistant")
        return Eagle3Head.from_pretrained(name)


def resolve_drafter(value: Any, argument: str) -> Any:
    if isinstance(value, str | os.PathLike):
        value = load_drafter(os.fspath(value), f"`{argument}`", "auto", "cpu")
        setattr(value, _FOLLOWS, True)
    if hasattr(value, "get_base_model"):  # PEFT puts its adapters inside the base model
        value = value.get_base_model()
    if isinstance(value, torch.nn.Module):
        value = getattr(value, "_orig_mod", value)  # torch.compile
    if (
        value is None
        or (isinstance(value, Eagle3Head) and argument == "assistant_model")
        or (isinstance(value, GenerationMixin) and not value.config.is_encoder_decoder)
    ):
        return value
    raise TypeError(
        f"`{argument}` must be a decoder-only language model, or the Hub id or folder of one, "
        f"not a {type(value).__name__}."
    )


def check_drafter(model: Any, argument: str, target: Any, tokenizer: Any) -> None:
    """A head is checked when it is attached."""
    if not isinstance(model, Eagle3Head):
        check_same_vocabulary(target, tokenizer, model, argument)


def open_drafter(
    model: Any,
    argument: str,
    target: CausalLM | None,
    usage: Usage,
    stack: ExitStack,
    prefixes: PrefixCache | None = None,
) -> BaseDrafter:
    """For one call, until `stack` closes. `target` is None if it is out of sight."""
    if isinstance(model, Eagle3Head):
        if target is None:
            raise ValueError("An EAGLE-3 head needs the target: use generate(), unchanged.")
        return HeadDrafter(AttachedHead(model, target, usage, stack), target.vocab_size)
    if target is not None and getattr(model, _FOLLOWS, False) and model.device != target.device:
        copies = _placed.setdefault(model, {})
        if target.device not in copies:
            copies[target.device] = copy.deepcopy(model).to(target.device)
        model = copies[target.device]
    own = ProfiledModel(model, usage, stack)
    return ModelDrafter(own, (target or own).vocab_size, argument, prefixes)
