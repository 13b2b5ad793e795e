"""Gemma 4 assistants, which attend to the keys and values of the target itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_hybrid_spec.drafters.kind import ASSISTANT, DrafterKind, Pairing, for_another_target, placed
from hf_hybrid_spec.drafters.row_cache import SLIDING, RowCache
from hf_hybrid_spec.drafters.state_drafter import Level, StateDrafter, taking_masks
from hf_hybrid_spec.policy.draft import Id, Path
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


class Gemma4Drafter(StateDrafter):
    """Drafts with a Gemma 4 assistant, one level of the tree in each pass.

    Every node stands at the last token's position, and sees only the tokens before that.
    It knows its path through its parent's output, so the nodes of a level go side by side.
    """

    def __init__(self, network: Any, pairing: Pairing) -> None:
        target = pairing.target
        self._attentions = _shared_attention(target.module)
        tap = _SharedStatesTap(list(self._attentions.values()), final_norm(target.module))
        super().__init__(taking_masks(network), network.model.norm.weight, tap, pairing)
        self._store = RowCache(network.model.norm.weight)
        self._sizes = [
            module.k_proj.out_features
            for module in self._attentions.values()
            for _ in (KEYS, VALUES)
        ]
        self._embeddings = target.module.get_input_embeddings()
        self._inputs: dict[str, Any] = {}  # those that all passes of a step share
        self._states: dict[Id, dict[Path, Tensor]] = {}  # for the children of each path
        self._roots: dict[Id, Tensor] = {}
        place = vars(self.network), "create_attention_masks"
        pairing.stack.enter_context(patched([(place, partial(_given_masks, self.network))]))

    def begin(self, id: Id, states: Tensor) -> None:
        states = states[None, :-1].to(self.device, self.dtype)
        self._store.join(id, [tensor[0] for tensor in self._keys_and_values(states)])

    def catch_up(self, states: dict[Id, Tensor]) -> None:
        store = self._store
        batch, counts = store.padded(states)
        self._roots |= {id: batch[store.ids.index(id), len(row) - 1] for id, row in states.items()}
        self._states |= {id: {} for id in states}
        ends = [length + count for length, count in zip(store.lengths, counts, strict=True)]
        store.begin(batch.shape[1])
        slots = torch.arange(max(store.lengths) + batch.shape[1])
        back = torch.tensor(ends)[:, None, None] - 1 - slots  # how far before each row's end
        tensors = self._keys_and_values(batch)
        pairs, masks = {}, {}
        window = self.network.config.get_text_config().sliding_window
        for index, kind in enumerate(self._attentions):
            reach = window if kind == SLIDING else len(slots)
            start = max(min(ends) - 1 - reach, 0)
            places = 2 * index, 2 * index + 1
            pairs[kind] = [store.write(place, tensors[place], start) for place in places]
            masks[kind] = store.mask(((back >= 0) & (back <= reach))[..., start:])
        store.append(counts)
        lasts = [[len(self.sequences[id].request.tokens) - 1] for id in store.ids]
        self._inputs = {
            "shared_kv_states": {kind: tuple(pair) for kind, pair in pairs.items()},
            "attention_mask": masks,
            "position_ids": torch.tensor(lasts, device=self.device),
        }

    def end(self, id: Id) -> None:
        self._store.leave(id)
        del self._roots[id], self._states[id]

    def expand(self, level: Level) -> None:
        width = max(map(len, level.values()))
        ids, states = [], []
        for id in self._store.ids:
            last = self.sequences[id].request.tokens[-1]
            root = self._roots[id][sum(self._sizes) :]
            paths = level.get(id, []) + [()] * (width - len(level.get(id, [])))
            ids.append([path[-1] if path else last for path in paths])
            states += [self._states[id][path[:-1]] if path else root for path in paths]
        previous = torch.stack(states).unflatten(0, (-1, width))
        embedded = self._embeddings(torch.tensor(ids, device=self.target.device)).to(previous)
        output = self.network(inputs_embeds=torch.cat([embedded, previous], 2), **self._inputs)
        places = {
            (id, path): self._store.ids.index(id) * width + column
            for id, paths in level.items()
            for column, path in enumerate(paths)
        }
        outputs = output.last_hidden_state.flatten(0, 1)
        for (id, path), place in places.items():
            self._states[id][path] = outputs[place]
        self.note(output.logits.flatten(0, 1)[list(places.values())], list(places))

    def _keys_and_values(self, states: Tensor) -> list[Tensor]:
        """Split what the tap gave into keys and values, each [rows, heads, tokens, head size]."""
        parts = states[..., : sum(self._sizes)].split(self._sizes, 2)
        sizes = [module.head_dim for module in self._attentions.values() for _ in (KEYS, VALUES)]
        return [
            part.unflatten(2, (part.shape[2] // size, size)).transpose(1, 2)
            for part, size in zip(parts, sizes, strict=True)
        ]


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


KIND = DrafterKind(
    "a Gemma 4 assistant",
    _recognises,
    _check,
    lambda model, pairing: Gemma4Drafter(placed(model, pairing.target), pairing),
    stock=lambda model, _: {ASSISTANT: model},
)
