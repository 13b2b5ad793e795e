"""Running one MTP layer: on the tokens that were emitted, and on drafts that are then forgotten."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.drafters.row_cache import FULL, SLIDING, CacheView, RowCache
from hf_hybrid_spec.policy.draft import Id, Path
from hf_hybrid_spec.target.caches import PLAIN_LAYERS
from hf_hybrid_spec.target.compat import MtpCache
from hf_hybrid_spec.target.patches import patched

Nodes = dict[Id, dict[Path, Tensor]]  # a state for each path, parents first


@dataclass(frozen=True)
class Span:
    states: Tensor  # [tokens, width]: one for each of the tokens that come before `end`
    text: list[int]
    end: int

    @property
    def positions(self) -> range:
        return range(self.end - len(self.states), self.end)

    @property
    def tokens(self) -> list[int]:
        return self.text[self.positions.start : self.end]


class Layer:
    """It may hold any kind of state, so each row has a cache and passes of its own."""

    def __init__(self, network: Any, index: int, device: torch.device) -> None:
        """`device` is where the target's embeddings take their ids."""
        self.network, self.index, self._device = network, index, device
        self.ends: dict[Id, int] = {}  # the position of each row's first drafted token
        self._caches: dict[Id, Any] = {}
        self._inputs: Nodes = {}

    def join(self, id: Id, feed: Span) -> Tensor:
        self._caches[id] = MtpCache(config=self.network.config)
        return self.extend({id: feed})[id]

    def leave(self, id: Id) -> None:
        del self._caches[id], self._inputs[id], self.ends[id]

    def extend(self, feeds: dict[Id, Span]) -> dict[Id, Tensor]:
        """The outputs for emitted tokens, which stay in the cache."""
        outputs = {}
        for id, feed in feeds.items():
            self.ends[id], self._inputs[id], outputs[id] = feed.end, {}, feed.states
            if len(feed.states):
                given = feed.states[None], [feed.tokens], [feed.positions], self._caches[id]
                outputs[id] = self.forward(*given)[0]
        return outputs

    def branch(self, nodes: Nodes) -> Nodes:
        """The outputs for drafted tokens. Each whole path runs on a copy of its row's cache."""
        outputs: Nodes = {id: {} for id in nodes}
        for id, new in nodes.items():
            inputs = self._inputs[id] = self._inputs[id] | new
            leaves = new.keys() - {path[:-1] for path in new}
            for depth in sorted(set(map(len, leaves))):
                chains = [lineage(path, inputs) for path in new if path in leaves]
                chains = [chain for chain in chains if len(chain[-1]) == depth]
                states = torch.stack([torch.stack([inputs[p] for p in own]) for own in chains])
                tokens = [[path[-1] for path in chain] for chain in chains]
                positions = [[self.ends[id] + len(path) - 1 for path in own] for own in chains]
                rows = self.forward(states, tokens, positions, self._copies(id, len(chains)))
                for chain, row in zip(chains, rows, strict=True):
                    outputs[id] |= dict(zip(chain, row, strict=True))
        return outputs

    def forward(self, states: Tensor, tokens: Any, positions: Any, cache: Any) -> Tensor:
        ids, at = torch.tensor(tokens, device=self._device), torch.tensor(positions)
        return self.network.forward_layer(self.index, states, at.to(states.device), cache, ids)

    def _copies(self, id: Id, count: int) -> Any:
        cache = copy.copy(self._caches[id])
        cache.layers = list(cache.layers)
        cache.layers[self.index] = copy.deepcopy(cache.layers[self.index])
        cache.layers[self.index].reorder_cache(torch.zeros(count, dtype=torch.long))
        return cache


class AttentionLayer(Layer):
    """It holds only keys and values, so all rows and nodes share a pass, and no node runs twice."""

    def __init__(self, network: Any, index: int, device: torch.device, window: int | None) -> None:
        super().__init__(network, index, device)
        self._store, self._window = RowCache(network.layers[index].enorm.weight), window or 2**31
        self._drafted: dict[Id, dict[Path, int]] = {}  # their slots, after the emitted tokens'

    def join(self, id: Id, feed: Span) -> Tensor:
        """Under the network's own masks. With no token, a blank one shows the cache's shape."""
        count, cache = len(feed.states), _Recorder(config=self.network.config)
        own = feed if count else Span(feed.states.new_zeros(1, feed.states.shape[1]), feed.text, 1)
        outputs = self.forward(own.states[None], [own.tokens], [own.positions], cache)
        self._store.join(id, [tensor[0, :, :count] for tensor in cache.written])
        self.ends[id], self._drafted[id] = feed.end, {}
        return outputs[0, :count]

    def leave(self, id: Id) -> None:
        self._store.leave(id)
        del self._drafted[id], self.ends[id]

    def extend(self, feeds: dict[Id, Span]) -> dict[Id, Tensor]:
        store = self._store
        for id, feed in feeds.items():
            store.lengths[store.ids.index(id)] -= len(self._drafted[id])
            self.ends[id], self._drafted[id] = feed.end, {}
        states = {id: feed.states for id, feed in feeds.items()}
        if not (width := max(map(len, states.values()))):
            return states
        places = torch.tensor(store.lengths)[:, None] + torch.arange(width)
        tokens = {id: list(zip(f.tokens, f.positions, strict=True)) for id, f in feeds.items()}
        return self._pass(states, tokens, places, places + 1, [])

    def branch(self, nodes: Nodes) -> Nodes:
        store, width = self._store, max(map(len, nodes.values()))
        emitted, places, seen = [], [], []
        for row, id in enumerate(store.ids):
            slots, new = self._drafted[id], nodes.get(id, {})
            emitted.append([count := store.lengths[row] - len(slots)])
            slots |= {path: slot for slot, path in enumerate(new, store.lengths[row])}
            chains = [lineage(path, slots) for path in new]
            places.append([count + len(own) - 1 for own in chains] + [count] * (width - len(new)))
            for column, chain in enumerate(chains):
                seen += [(row, column, slots[path]) for path in chain[-self._window :]]
        states = {id: torch.stack(list(new.values())) for id, new in nodes.items()}
        tokens = {id: [(p[-1], self.ends[id] + len(p) - 1) for p in nodes[id]] for id in nodes}
        outputs = self._pass(states, tokens, torch.tensor(places), torch.tensor(emitted), seen)
        return {id: dict(zip(new, outputs[id], strict=True)) for id, new in nodes.items()}

    def _pass(
        self,
        states: dict[Id, Tensor],
        tokens: dict[Id, list[tuple[int, int]]],
        places: Tensor,
        limits: Tensor,
        seen: list[tuple[int, int, int]],
    ) -> dict[Id, Tensor]:
        """`tokens` come with their positions, and `places` are the slots they would have as chains.

        Each sees its window of the slots before its limit, and those that `seen` gives it.
        """
        store, (batch, counts) = self._store, self._store.padded(states)
        width, start = batch.shape[1], max(int(places.min()) + 1 - self._window, 0)
        slots = torch.arange(max(store.lengths) + width)
        visible = (slots < limits[..., None]) & (slots > places[..., None] - self._window)
        if seen:
            visible[tuple(torch.tensor(seen).T)] = True
        # Padding repeats a token that is run anyway, since no mask would stop another's NaN.
        padding = max(tokens.values(), key=len)[:1] * width
        rows = [(tokens.get(id, []) + padding)[:width] for id in store.ids]
        ids, positions = ([[pair[part] for pair in row] for row in rows] for part in (0, 1))
        cache = _Masked(store, {self.index: start})
        cache.mask = store.mask(visible[..., start:])
        store.begin(width)
        outputs = self.forward(batch, ids, positions, cache)
        store.append(counts)
        return {id: outputs[store.ids.index(id), : len(own)] for id, own in states.items()}


class _Recorder(MtpCache):
    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.written = keys, values
        return super().update(keys, values, *args, **kwargs)


class _Masked(CacheView):
    mask: Tensor


def lineage(path: Path, known: Any) -> list[Path]:
    """The path after its ancestors. At a text's very start, a later layer lacks the first."""
    return [path[:depth] for depth in range(1, len(path) + 1) if path[:depth] in known]


@contextmanager
def layers_of(network: Any, device: torch.device) -> Iterator[list[Layer]]:
    def masks(_: None, index: int, embedded: Tensor, cache: Any, positions: Tensor) -> Any:
        if isinstance(cache, _Masked):
            return {"attention_mask": cache.mask}
        return type(network).create_masks_for_mtp_layer(network, index, embedded, cache, positions)

    kinds, layers = getattr(network.config, "layer_types", None), list[Layer]()
    for index, held in enumerate(MtpCache(config=network.config).layers):
        make: Any = Layer
        if type(held) in PLAIN_LAYERS and (not kinds or kinds[index] in (FULL, SLIDING)):
            make = partial(AttentionLayer, window=getattr(held, "sliding_window", None))
        layers.append(make(network, index, device))
    with patched([((vars(network), "create_masks_for_mtp_layer"), masks)]):
        yield layers
