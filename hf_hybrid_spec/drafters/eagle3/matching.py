"""A head beside a target: whether it suits, which states it reads, and what it borrows."""

import copy
from typing import Any

from torch import Tensor

from hf_hybrid_spec.drafters.eagle3.config import HeadConfig
from hf_hybrid_spec.drafters.eagle3.head import Eagle3Head
from hf_hybrid_spec.drafters.kind import output_device
from hf_hybrid_spec.drafters.layouts import embedding_scale
from hf_hybrid_spec.drafters.vocabulary import is_same_vocabulary, resized, within
from hf_hybrid_spec.target.knowledge import knowledge_of
from hf_hybrid_spec.target.model import CausalLM
from hf_hybrid_spec.target.taps import HiddenStateTap, layer_stack


def check_head(head: Eagle3Head, target: Any) -> None:
    tap_for(head.config, target)
    if target.config.get_text_config(decoder=True).hidden_size != head.config.layer.hidden_size:
        for name in "embed_tokens", "lm_head":
            if getattr(head, name) is None:
                raise ValueError(
                    "`assistant_model` is a head of another width than the target, so it needs its "
                    f"own `{name}.weight`."
                )


def tap_for(config: HeadConfig, target: Any) -> HiddenStateTap:
    """A tap on the states that a head reads, unless it was made for another target."""
    text = target.config.get_text_config(decoder=True)
    layers = text.num_hidden_layers
    kinds = config.target_architectures
    ids = config.state_ids(layers)
    stack = layer_stack(target)
    if text.hidden_size != config.target_hidden_size:
        fault = f"a hidden size of {config.target_hidden_size}, not {text.hidden_size}"
    elif not is_same_vocabulary(config.layer.vocab_size, text.vocab_size):
        fault = f"a vocabulary of {config.layer.vocab_size}, not {text.vocab_size}"
    elif config.target_layers not in (None, layers):
        fault = f"{config.target_layers} layers, not {layers}"
    elif kinds and {type(target).__name__, *(target.config.architectures or ())}.isdisjoint(kinds):
        fault = f"the architecture {kinds[0]}, not {type(target).__name__}"
    elif stack is None or not 0 <= min(ids) <= max(ids) <= layers:
        fault = f"the hidden states {ids} (`layer_ids`), which these {layers} layers do not give"
    else:
        return HiddenStateTap.on(target, ids)
    name = f" ({config.target_name})" if config.target_name else ""
    raise ValueError(
        f"`assistant_model` is an EAGLE-3 head for another target{name}, with {fault}. "
        "Choose a head that was trained for this model."
    )


def beside(network: Any, target: CausalLM) -> Any:
    """A head that is on the CPU runs as a copy on the target's device and in its dtype."""
    weight, place = next(network.parameters()), (target.device, target.dtype)
    if not weight.is_cpu or (weight.device, weight.dtype) == place:
        return network
    key = weight.dtype, place
    return knowledge_of(network).once(key, lambda: copy.deepcopy(network).to(*place))


def embed(head: Eagle3Head, target: CausalLM, ids: Tensor) -> Tensor:
    """The head's embeddings of `ids`, or the target's if it has none."""
    table = head.embed_tokens
    if table is None:
        return target.module.get_input_embeddings()(ids.to(target.device)).to(head.fc.weight)
    embedded, scale = table(within(ids, table.num_embeddings)), embedding_scale(head.config.layer)
    return embedded if scale == 1 else embedded * scale


def logits_for(head: Eagle3Head, target: CausalLM, states: Tensor) -> Tensor:
    """The logits [tokens, target vocabulary] of the head's output `states`."""

    def borrowed(normed: Tensor) -> Tensor:
        layer = target.module.get_output_embeddings()
        logits = layer(normed.to(output_device(target), target.dtype))
        return resized(logits.to(states.device), head.config.draft_vocab_size)

    return head.over_target(head.logits(states, borrowed), target.vocab_size)
