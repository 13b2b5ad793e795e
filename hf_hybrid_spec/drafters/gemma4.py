"""Gemma 4 assistants, which attend to the keys and values of the target itself."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_hybrid_spec.drafters.base import BaseDrafter
from hf_hybrid_spec.drafters.kind import ASSISTANT, DrafterKind, Pairing, for_another_target, placed
from hf_hybrid_spec.drafters.layouts import SLIDING, TAKE_MASKS
from hf_hybrid_spec.drafters.states.network import DraftNetwork, NetworkOutput
from hf_hybrid_spec.drafters.states.opening import drafter_for
from hf_hybrid_spec.drafters.states.step import CacheView, DraftStep, Level
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.knowledge import knowledge_of
from hf_hybrid_spec.target.model import CACHE_KEYWORDS
from hf_hybrid_spec.target.patches import patched
from hf_hybrid_spec.target.taps import KEYS, OUTPUT, VALUES, HiddenStateTap, final_norm

_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")


def _shared_attention(target: Any) -> dict[str, Any]:
    """For each type of layer, the target's attention whose keys and values the assistant reads."""
    return {
        module.layer_type: module
        for module in target.modules()
        if getattr(module, "store_full_length_kv", False)
    }


class _SharedStatesTap(HiddenStateTap):
    """Gives each token's shared keys and values, and then its last hidden state.

    They are taken on their way into the cache, so it does not matter how a runner stores them.
    """

    def __init__(self, attentions: list[Any], norm: nn.Module) -> None:
        super().__init__([], ())
        self.places = [(module, True) for module in (*attentions, norm)]
        shared = [(part, module.layer_idx) for module in attentions for part in (KEYS, VALUES)]
        self.names = (*shared, OUTPUT)

    def hear(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        heard = self.heard[module, True]
        if module is self.places[-1][0]:  # the target skips the tokens that need no logits
            output = call(*args, **kwargs)
            width = self.heard[self.places[0]][-1].shape[1]
            heard.append(nn.functional.pad(output, (0, 0, width - output.shape[1], 0)))
            return output
        cache = next(kwargs[name] for name in CACHE_KEYWORDS if name in kwargs)

        def update(original: Any, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
            heard.append(torch.cat([keys, values], 1).transpose(1, 2).flatten(2))
            return (original or partial(type(cache).update, cache))(keys, values, *args, **kwargs)

        with patched([((vars(cache), "update"), update)]):
            return call(*args, **kwargs)


class Gemma4Network(DraftNetwork):
    """Every node stands at the last token's position, and sees only the tokens before that.

    It knows its path through its parent's output, so the nodes of a level go side by side.
    """

    _inputs: dict[str, Any]  # those that all passes of a step share

    def __init__(self, model: Any, pairing: Pairing) -> None:
        self._target = target = pairing.target
        self._attentions = _shared_attention(target.module)
        tap = _SharedStatesTap(list(self._attentions.values()), final_norm(target.module))
        super().__init__(_taking_masks(model), model.model.norm.weight, tap)
        self._embeddings = target.module.get_input_embeddings()
        self._sizes = [
            module.k_proj.out_features
            for module in self._attentions.values()
            for _ in (KEYS, VALUES)
        ]
        place = vars(self.module), "create_attention_masks"
        pairing.stack.enter_context(patched([(place, partial(_given_masks, self.module))]))

    def read(self, step: DraftStep) -> None:
        parts = step.states[..., : sum(self._sizes)].split(self._sizes, 2)
        window = self.module.config.get_text_config().sliding_window
        pairs, masks = {}, {}
        for layer, (kind, attention) in enumerate(self._attentions.items()):
            keys, values = (
                part.unflatten(2, (-1, attention.head_dim)).transpose(1, 2)
                for part in parts[2 * layer : 2 * layer + 2]
            )
            mask = step.causal_mask(step.slots[:, -1:], window + 1 if kind == SLIDING else None)
            pairs[kind] = CacheView(step, step.slots, {layer: mask}).update(keys, values, layer)
            masks[kind] = mask.values
        self._inputs = {
            "shared_kv_states": pairs,
            "attention_mask": masks,
            "position_ids": step.anchors,
        }

    def root(self, step: DraftStep) -> NetworkOutput:
        output = self._run(step.tokens[:, -1:], step.states[:, -1:, sum(self._sizes) :])
        return NetworkOutput(output.logits[:, 0], output.last_hidden_state)

    def extend(self, step: DraftStep, level: Level) -> NetworkOutput:
        assert level.inputs is not None
        output = self._run(level.tokens, level.inputs)
        return NetworkOutput(level.pick(output.logits), output.last_hidden_state)

    def _run(self, tokens: Tensor, previous: Tensor) -> Any:
        embedded = self._embeddings(tokens.to(self._target.device)).to(previous)
        return self.module(inputs_embeds=torch.cat([embedded, previous], 2), **self._inputs)


def _taking_masks(model: Any) -> Any:
    """The model if its attention takes a 4D mask, or else a twin of it under sdpa."""
    if compat.attention(model.config) in TAKE_MASKS:
        return model

    def twin() -> Any:
        made = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
        compat.use_sdpa(made.config)
        return made

    return knowledge_of(model).once(("sdpa", model.device, model.dtype), twin)


def _given_masks(network: Any, _: None, embedded: Tensor, masks: Any, states: Any) -> Any:
    """The network's own masks suit one query, and rows that end together."""
    if isinstance(masks, dict):
        return masks
    return type(network).create_attention_masks(network, embedded, masks, states)


def _recognises(model: Any) -> bool:
    return isinstance(model, nn.Module) and (
        getattr(getattr(model, "config", None), "model_type", None) in _TYPES
    )


def _check(model: Any, pairing: Pairing) -> None:
    config, target = model.config, pairing.target
    sizes = {kind: module.head_dim for kind, module in _shared_attention(target.module).items()}
    needed = {layer.self_attn.layer_type: layer.self_attn.head_dim for layer in model.model.layers}
    if not sizes:
        fault = f"shared keys and values, which {type(target.module).__name__} does not give"
    elif config.backbone_hidden_size != target.config.hidden_size:
        fault = f"a hidden size of {config.backbone_hidden_size}, not {target.config.hidden_size}"
    elif not needed.items() <= sizes.items():
        fault = f"the head sizes {needed}, not {sizes}"
    else:
        return
    raise for_another_target(KIND.name, fault)


def _open(model: Any, pairing: Pairing) -> BaseDrafter:
    return drafter_for(Gemma4Network(placed(model, pairing.target), pairing), pairing)


KIND = DrafterKind(
    "a Gemma 4 assistant",
    _recognises,
    _check,
    _open,
    stock=lambda model, _: {ASSISTANT: model},
)
