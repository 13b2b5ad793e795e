"""Drafting with a P-EAGLE head."""

import torch
from torch import Tensor
from transformers import DynamicCache

from hf_hybrid_spec.drafters.blockwise import BlockwiseDrafter, Place
from hf_hybrid_spec.drafters.eagle3.matching import beside, embed, logits_for, tap_for
from hf_hybrid_spec.drafters.eagle3.parallel import ParallelHead
from hf_hybrid_spec.drafters.kind import Pairing
from hf_hybrid_spec.drafters.row_cache import CacheView
from hf_hybrid_spec.policy.draft import Id

_CHUNK = 512  # tokens of a prompt in one pass, which bounds the size of its mask


class ParallelDrafter(BlockwiseDrafter):
    """A cache slot pairs a state with the token after it, and predicts the token after that.

    A row's last such slot is the anchor, and the masked slots that follow it predict the rest of
    the block. They are then forgotten.
    """

    network: ParallelHead

    def __init__(self, network: ParallelHead, pairing: Pairing) -> None:
        network = beside(network, pairing.target)
        tap = tap_for(network.head.config, pairing.target.module)
        super().__init__(network, network.head.fc.weight, tap, pairing)
        self.depth = network.depth
        self._logits: dict[Id, Tensor] = {}  # [depth, vocabulary]

    def begin(self, id: Id, states: Tensor) -> None:
        tokens = self.sequences[id].request.tokens[-len(states) :]
        cache = DynamicCache()
        for start in range(0, len(states), _CHUNK):
            features = states[None, start : start + _CHUNK].to(self.device, self.dtype)
            stop = start + features.shape[1]
            positions = torch.arange(start, stop)[None]
            masks = {
                window: self.store.mask(_visible(positions, torch.arange(stop), window, stop))
                for window in set(self.network.windows)
            }
            embedded = self._embed([tokens[start:stop]])
            self.network(features, embedded, positions.to(self.device), masks, cache)
        tensors = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
        self.store.join(id, [tensor[0, :, :-1] for tensor in tensors])

    def fill_blocks(self, states: dict[Id, Tensor]) -> None:
        """Each row's slots hold its cache, its new states, its masked slots, and then padding."""
        network, store = self.network, self.store
        masked = network.mask_hidden[0].expand(self.depth - 1, -1)
        rows = {id: torch.cat([row.to(masked), masked]) for id, row in states.items()}
        features, _ = store.padded(rows)
        width = features.shape[1]
        counts = [len(states.get(id, ())) for id in store.ids]
        ids = []
        for id, count in zip(store.ids, counts, strict=True):
            text = self.sequences[id].request.tokens
            ids.append(text[len(text) - count :] + [network.mask_token_id] * (width - count))
        cached = torch.tensor(store.lengths)[:, None]
        positions = cached + torch.arange(width)
        anchors = cached + torch.tensor(counts)[:, None] - 1
        starts, masks = {}, {}
        for window in set(network.windows):
            starts[window] = 0 if window is None else max(min(store.lengths) - window, 0)
            slots = torch.arange(starts[window], max(store.lengths) + width)
            masks[window] = store.mask(_visible(positions, slots, window, anchors[..., None]))
        store.begin(width)
        cache = CacheView(store, {i: starts[window] for i, window in enumerate(network.windows)})
        outputs = network(features, self._embed(ids), positions.to(self.device), masks, cache)
        store.append(counts)
        blocks = {
            id: row[count - 1 :][: self.depth]
            for id, row, count in zip(store.ids, outputs, counts, strict=True)
            if count
        }
        logits = logits_for(network.head, self.target, torch.cat(list(blocks.values())))
        self._logits |= zip(blocks, logits.split(self.depth), strict=True)

    def end(self, id: Id) -> None:
        super().end(id)
        self._logits.pop(id, None)

    def score(self, places: list[Place]) -> None:
        self.note(torch.stack([self._logits[id][len(path)] for id, path in places]), places)

    def _embed(self, ids: list[list[int]]) -> Tensor:
        return embed(self.network.head, self.target, torch.tensor(ids, device=self.device))


def _visible(positions: Tensor, slots: Tensor, window: int | None, anchors: Tensor | int) -> Tensor:
    """Which slots each position sees [rows, positions, slots]. A window spares the block."""
    behind = positions[..., None] - slots
    if window is None:
        return behind >= 0
    return (behind >= 0) & ((behind < window) | (slots >= anchors))
