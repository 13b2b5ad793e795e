"""Drafting with a DFlash network, which fills a whole block of tokens in one pass."""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from hf_hybrid_spec.drafters.blockwise import BlockwiseDrafter, Place
from hf_hybrid_spec.drafters.dflash.config import Sight
from hf_hybrid_spec.drafters.dflash.dspark import with_confidence
from hf_hybrid_spec.drafters.dflash.network import DFlashNetwork
from hf_hybrid_spec.drafters.kind import Pairing, output_device
from hf_hybrid_spec.drafters.row_cache import CacheView
from hf_hybrid_spec.drafters.vocabulary import resized, soft_capped, spread, within
from hf_hybrid_spec.engine.transfer import Upload
from hf_hybrid_spec.policy.draft import Id, Path
from hf_hybrid_spec.target.taps import HiddenStateTap, final_norm


class DFlashDrafter(BlockwiseDrafter):
    """The cache holds keys and values of the target's states. A block's own are then forgotten.

    In the first DFlash, all nodes of one depth get the same scores. DSpark and DFlash2 rescore a
    node by the tokens that lead to it, which takes no further pass of the layers.
    """

    network: DFlashNetwork

    def __init__(self, network: DFlashNetwork, pairing: Pairing) -> None:
        config, target = network.config, pairing.target
        tap = HiddenStateTap.on(target.module, config.state_ids)
        super().__init__(network, network.norm.weight, tap, pairing)
        self.depth = config.depth
        normed = target.config.num_hidden_layers if config.norms_last_state else None
        norm = final_norm(target.module)
        self._norms = [norm if state == normed else nn.Identity() for state in config.state_ids]
        self._embeddings = _without_norm(target.module.get_input_embeddings())
        self._memory = network.memory
        self._outputs: dict[Id, Tensor] = {}  # [depth, width]
        self._logits: dict[Id, Tensor] = {}  # [depth, the network's vocabulary]

    def begin(self, id: Id, states: Tensor) -> None:
        anchor = len(self.sequences[id].request.tokens) - 1
        positions = torch.arange(anchor - len(states), anchor, device=self.device)
        tensors = self.network.keys_and_values(self._features(states)[None], positions[None])
        self.store.join(id, [tensor[0, :, :-1] for tensor in tensors])

    def fill_blocks(self, states: dict[Id, Tensor]) -> None:
        """Each row's slots hold its cache, its new states, padding, and then its block."""
        config, store = self.network.config, self.store
        features, counts = store.padded({id: self._features(row) for id, row in states.items()})
        texts = [self.sequences[id].request.tokens for id in store.ids]
        width, size = features.shape[1], config.block_size
        cached = torch.tensor(store.lengths)[:, None]
        new = torch.tensor(counts)[:, None]
        anchors = torch.tensor([len(text) - 1 for text in texts])[:, None]
        positions = torch.cat(
            [anchors - new + torch.arange(width), anchors + torch.arange(size)], 1
        )
        slots = torch.arange(max(store.lengths) + width + size)
        in_block = (slots >= cached + width) & (slots < cached + width + size)
        is_filled = in_block | (slots < cached + new)
        offsets = slots - cached - torch.where(in_block, width, new)  # from the anchor
        starts, masks = {}, {}
        for sight in set(config.sights):
            start = 0 if sight.reach is None else max(min(store.lengths) - sight.reach, 0)
            visible = is_filled[:, None, start:] & _in_sight(sight, offsets[:, start:], size)
            starts[sight], masks[sight] = start, store.mask(visible)
        store.begin(width + size)
        cache = CacheView(store, {i: starts[sight] for i, sight in enumerate(config.sights)})
        blocks = [text[-1:] + [config.mask_token_id] * (size - 1) for text in texts]
        outputs = self.network(
            self._embed(blocks), features, positions.to(self.device), masks, cache
        )
        store.append(counts)
        outputs = outputs[:, size - self.depth :]
        self._outputs = dict(zip(store.ids, outputs, strict=True))
        self._logits = dict(zip(store.ids, self._output_layer(outputs), strict=True))

    def end(self, id: Id) -> None:
        super().end(id)
        self._outputs.pop(id, None)
        self._logits.pop(id, None)

    def likeness(self, path: Path) -> Hashable:
        return len(path), path[max(len(path) - self._memory, 0) :]

    def score(self, places: list[Place]) -> None:
        network = self.network
        self.expect(places)
        logits = torch.stack([self._logits[id][len(path)] for id, path in places])
        confidence = None
        if self._memory or network.confidence_head is not None:
            logits, confidence = self._rescored(logits, places)
        if network.d2t is not None:
            logits = spread(logits, network.d2t, network.config.layer.vocab_size)
        self.note(logits, places)
        if confidence is not None:
            for (id, path), chance in zip(places, confidence.tolist(), strict=True):
                top, scores = self.known[id][path]
                self.known[id][path] = with_confidence(top, chance), scores

    def _rescored(self, logits: Tensor, places: list[Place]) -> tuple[Tensor, Tensor | None]:
        depths = [len(path) for _, path in places]
        deepest = max(depths)
        previous = [
            [self.sequences[id].request.tokens[-1], *path, *[0] * (deepest - len(path))]
            for id, path in places
        ]
        previous_upload, depths_upload = Upload(previous, self.device), Upload(depths, self.device)
        states = torch.stack([self._outputs[id][: deepest + 1] for id, _ in places])
        config = self.network.config
        logits = resized(logits, config.draft_vocab_size or config.layer.vocab_size)
        logits = logits.to(self.device)
        return self.network.rescored(logits, states, previous_upload.get(), depths_upload.get())

    def _features(self, states: Tensor) -> Tensor:
        parts = zip(self._norms, states.chunk(len(self._norms), 1), strict=True)
        return torch.cat([norm(part).to(self.device, self.dtype) for norm, part in parts], 1)

    def _embed(self, blocks: list[list[int]]) -> Tensor:
        table, scale = self.network.embed_tokens, self.network.config.embedding_scale
        if table is not None:
            ids = torch.tensor(blocks, device=self.device)
            return table(within(ids, table.num_embeddings)) * scale
        embedded = self._embeddings(torch.tensor(blocks, device=self.target.device))
        if scale is not None:
            embedded *= scale / getattr(self._embeddings, "embed_scale", 1)  # for the target's own
        return embedded.to(self.device, self.dtype)

    def _output_layer(self, outputs: Tensor) -> Tensor:
        config, layer = self.network.config, self.network.lm_head
        if layer is None:
            layer = self.target.module.get_output_embeddings()
            outputs = outputs.to(output_device(self.target), self.target.dtype)
        return soft_capped(layer(outputs) * config.logit_scale, config.logit_cap)


def _in_sight(sight: Sight, offsets: Tensor, size: int) -> Tensor:
    """Which slots each place of a block sees [rows, size, slots], by their `offsets` from it."""
    ahead = offsets[:, None] - torch.arange(size)[:, None]
    visible = ahead <= 0 if sight.is_causal else torch.ones_like(ahead, dtype=torch.bool)
    if sight.reach is None:
        return visible
    if sight.from_anchor:
        return visible & (offsets[:, None] >= -sight.reach)
    return visible & (ahead.abs() <= sight.reach)


def _without_norm(embeddings: Any) -> Any:
    """Some targets normalise their embeddings, which DFlash takes raw."""
    if not hasattr(embeddings, "embed_norm"):
        return embeddings
    twin = copy.copy(embeddings)
    twin._modules = {**embeddings._modules, "embed_norm": nn.Identity()}
    return twin
