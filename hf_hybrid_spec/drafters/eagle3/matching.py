"""Whether a head suits a target, and which of the target's hidden states it reads."""

from typing import Any

from hf_hybrid_spec.drafters.eagle3.config import HeadConfig
from hf_hybrid_spec.drafters.eagle3.head import Eagle3Head
from hf_hybrid_spec.target.taps import HiddenStateTap, layer_stack
from hf_hybrid_spec.target.vocabulary import MAX_PADDING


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
    elif abs(text.vocab_size - config.layer.vocab_size) > min(MAX_PADDING, text.vocab_size // 50):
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
