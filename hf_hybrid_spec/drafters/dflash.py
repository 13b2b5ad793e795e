"""DFlash: a network that fills a whole block of tokens in one pass, from the target's states."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, DynamicCache

from hf_hybrid_spec.drafters import z_lab
from hf_hybrid_spec.drafters.kind import (
    ASSISTANT,
    DrafterKind,
    Pairing,
    for_another_target,
    output_device,
    placed,
)
from hf_hybrid_spec.drafters.row_cache import FULL, SLIDING, CacheView, RowCache
from hf_hybrid_spec.drafters.state_drafter import Level, StateDrafter, taking_masks
from hf_hybrid_spec.policy.draft import Id, Path
from hf_hybrid_spec.target.loading import (
    load_model,
    loading,
    pick_device,
    pick_dtype,
    stored_config,
)
from hf_hybrid_spec.target.model import CACHE_KEYWORDS
from hf_hybrid_spec.target.taps import HiddenStateTap, final_norm, layer_stack


class DFlashDrafter(StateDrafter):
    """Drafts with a DFlash network, in one pass a step.

    The cache holds keys and values of the target's states. A block's own are then forgotten.
    A place in the block does not depend on the tokens before it, so all nodes of one depth get the
    same scores, from which the scheduler grows its tree, best first.
    """

    stepwise = False
    blockwise = True

    def __init__(self, network: Any, pairing: Pairing) -> None:
        config, target = network.config, pairing.target
        states = [layer + 1 for layer in config.target_layer_ids]
        tap = HiddenStateTap.on(target.module, states)
        super().__init__(taking_masks(network), network.norm.weight, tap, pairing)
        self._store = RowCache(network.norm.weight)
        self.depth = config.block_size - 1
        last = target.config.num_hidden_layers
        norm = final_norm(target.module)
        self._norms = [norm if state == last else nn.Identity() for state in states]
        self._embeddings = _without_norm(target.module.get_input_embeddings())
        parameters = inspect.signature(type(network).forward).parameters
        self._cache_keyword = next(name for name in CACHE_KEYWORDS if name in parameters)
        self._blocks: dict[Id, Tensor] = {}  # logits [depth, vocab]
        self._first: dict[tuple[Id, int], Path] = {}  # the first path of each length to be asked

    def begin(self, id: Id, states: Tensor) -> None:
        end = len(self.sequences[id].request.tokens)
        cache = DynamicCache()
        positions = torch.arange(end - 1 - len(states), end)[None]
        masks = dict.fromkeys((FULL, SLIDING))
        self._forward([[0]], self._features(states)[None], positions, masks, cache)
        tensors = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
        self._store.join(id, [tensor[0, :, : len(states) - 1] for tensor in tensors])

    def catch_up(self, states: dict[Id, Tensor]) -> None:
        """Each row's slots hold its cache, its new states, padding, and then its block."""
        config, store = self.network.config, self._store
        context, counts = store.padded({id: self._features(row) for id, row in states.items()})
        texts = [self.sequences[id].request.tokens for id in store.ids]
        width, size = context.shape[1], config.block_size
        cached = torch.tensor(store.lengths)[:, None]
        new = torch.tensor(counts)[:, None]
        anchors = torch.tensor([len(text) - 1 for text in texts])[:, None]
        block = torch.arange(size)
        positions = torch.cat([anchors - new + torch.arange(width), anchors + block], 1)
        slots = torch.arange(max(store.lengths) + width + size)
        in_block = (slots >= cached + width) & (slots < cached + width + size)
        visible = (in_block | (slots < cached + new))[:, None].expand(-1, size, -1)
        offsets = slots - cached - torch.where(in_block, width, new)  # from the block's start
        ahead = offsets[:, None] - block[:, None]  # [rows, block, slots]
        starts, masks = {}, {}
        for kind in dict.fromkeys(config.layer_types):
            reach = config.sliding_window if kind == SLIDING else len(slots)
            is_causal = kind in getattr(config, "causal_layer_types", ())
            seen = visible & (ahead >= -reach) & (ahead <= (0 if is_causal else reach))
            starts[kind] = max(min(store.lengths) - reach, 0)
            masks[kind] = store.mask(seen[..., starts[kind] :])
        store.begin(width + size)
        cache = CacheView(store, {i: starts[kind] for i, kind in enumerate(config.layer_types)})
        ids = [text[-1:] + [config.mask_token_id] * (size - 1) for text in texts]
        outputs = self._forward(ids, context, positions, masks, cache)[:, 1:]
        store.append(counts)
        head = self.target.module.get_output_embeddings()
        logits = head(outputs.to(output_device(self.target), self.target.dtype))
        logits *= getattr(config, "output_multiplier", 1.0)
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        self._blocks = dict(zip(store.ids, logits, strict=True))
        self._first = {}

    def end(self, id: Id) -> None:
        self._store.leave(id)
        self._blocks.pop(id, None)

    def expand(self, level: Level) -> None:
        places = [(id, path) for id, paths in level.items() for path in paths]
        firsts = [self._first.setdefault((id, len(path)), path) for id, path in places]
        new = [place for place, first in zip(places, firsts, strict=True) if place[1] == first]
        if new:
            self.note(torch.stack([self._blocks[id][len(path)] for id, path in new]), new)
        for (id, path), first in zip(places, firsts, strict=True):
            self.known[id][path] = self.known[id][first]

    def _features(self, states: Tensor) -> Tensor:
        parts = zip(self._norms, states.chunk(len(self._norms), 1), strict=True)
        return torch.cat([norm(part).to(self.device, self.dtype) for norm, part in parts], 1)

    def _forward(
        self, ids: list[list[int]], context: Tensor, positions: Tensor, masks: Any, cache: Any
    ) -> Tensor:
        embedded = self._embeddings(torch.tensor(ids, device=self.target.device))
        if scale := getattr(self.network.config, "input_embedding_scale", None):
            embedded *= scale / getattr(self._embeddings, "embed_scale", 1)  # for the target's own
        return self.network(
            noise_embeds=embedded.to(context),
            context_hidden_states=context,
            position_ids=positions.to(self.device),
            attention_mask=masks,
            **{self._cache_keyword: cache},
        ).last_hidden_state


def _without_norm(embeddings: Any) -> Any:
    """Some targets normalise their embeddings, which DFlash takes raw."""
    if not hasattr(embeddings, "embed_norm"):
        return embeddings
    twin = copy.copy(embeddings)
    twin._modules = {**embeddings._modules, "embed_norm": nn.Identity()}
    return twin


def _recognises(model: Any) -> bool:
    return getattr(model, "main_input_name", None) == "noise_embeds"


def _check(model: Any, pairing: Pairing) -> None:
    config, target = model.config, pairing.target.config
    ids, layers = config.target_layer_ids, target.num_hidden_layers
    if config.hidden_size != target.hidden_size:
        fault = f"a hidden size of {config.hidden_size}, not {target.hidden_size}"
    elif layer_stack(pairing.target.module) is None or not 0 <= min(ids) <= max(ids) < layers:
        fault = f"the layers {ids} (`target_layer_ids`), which are not among these {layers}"
    elif config.mask_token_id >= target.vocab_size:
        fault = f"the mask token {config.mask_token_id}, beyond these {target.vocab_size} tokens"
    else:
        return
    raise for_another_target(KIND.name, fault)


def _load(name: str, argument: str, dtype: str | None, device: str | None) -> Any:
    saved = stored_config(name)
    if "dflash_config" not in saved:
        is_dflash = {"block_size", "mask_token_id", "target_layer_ids"} <= saved.keys()
        return load_model(name, argument, dtype, device, AutoModel) if is_dflash else None
    place = pick_device(device)
    with loading(argument, name):
        return z_lab.load(name, saved, pick_dtype(dtype, str(place))).to(place)


KIND = DrafterKind(
    "a DFlash drafter",
    _recognises,
    _check,
    lambda model, pairing: DFlashDrafter(placed(model, pairing.target), pairing),
    _load,
    stock=lambda model, _: {ASSISTANT: model, "speculation_type": "dflash"},
)
