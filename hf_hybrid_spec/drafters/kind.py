"""What each kind of drafter says of itself, and what it is given for a call."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from hf_hybrid_spec.backends.needs import Needs
from hf_hybrid_spec.drafters.base import BaseDrafter
from hf_hybrid_spec.prefixes.cache import PrefixCache
from hf_hybrid_spec.target.knowledge import knowledge_of
from hf_hybrid_spec.target.model import CausalLM

ASSISTANT = "assistant_model"
FOLLOWS = "hybrid_spec_follows_target"  # marks a model that we loaded, and so may place


@dataclass(frozen=True)
class Pairing:
    """A drafter's place beside a target, for one call: until `stack` closes."""

    argument: str  # what errors call the drafter
    target: Any  # a CausalLM, or None if it is out of sight
    needs: Needs
    stack: ExitStack
    prefixes: PrefixCache | None = None
    tokenizer: Any = None  # the target's, if it is known
    draft_tokenizer: Any = None  # the drafter's, if the call gave it


@dataclass(frozen=True)
class DrafterKind:
    name: str  # as in "it is an EAGLE-3 head"
    recognises: Callable[[Any], bool]
    check: Callable[[Any, Pairing], None]  # raises unless the drafter suits the target
    open: Callable[[Any, Pairing], BaseDrafter]
    # From a name, what errors call it, a dtype and a device. None if the name is another kind's.
    load: Callable[[str, str, str | None, str | None], Any] = lambda *_: None
    # From a drafter and the target's tokenizer: the arguments for Transformers' own loop, if any.
    stock: Callable[[Any, Any], dict[str, Any] | None] = lambda *_: None
    needs_target: bool = True  # then it can only be the assistant, and only in generate()
    follows_layers: bool = True  # whether it reads or shares those of a decoder-only target


def placed(model: Any, target: CausalLM | None) -> Any:
    """A model that we loaded runs as a copy on the target's device. Any other stays."""
    if target is None or not getattr(model, FOLLOWS, False) or model.device == target.device:
        return model
    return knowledge_of(model).once(target.device, lambda: copy.deepcopy(model).to(target.device))


def output_device(target: CausalLM) -> torch.device:
    """Where the target's output layer takes its inputs."""
    weight = next(target.module.get_output_embeddings().parameters())  # it may be packed
    return target.device if weight.is_meta else weight.device


def for_another_target(name: str, fault: str) -> ValueError:
    return ValueError(
        f"`{ASSISTANT}` is {name} for another target, with {fault}. "
        "Choose one that was trained for this model."
    )
