"""Running one MTP layer: on the tokens that were emitted, and on drafts that are then forgotten."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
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
class MtpInput:
    """A run of emitted tokens in a row's `text`, with the layer's input for each."""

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
    """An MTP layer with any kind of state, so each row has a cache and passes of its own."""

    def __init__(self, network: Any, index: int, device: torch.device) -> None:
        """`device` is where the target's embeddings take their ids."""
        self.network, self.index, self._device = network, index, device
        self.ends: dict[Id, int] = {}  # the position of each row's first drafted token
        self._caches: dict[Id, Any] = {}
        self._inputs: Nodes = {}

    def join(self, id: Id, span: MtpInput) -> Tensor:
        self._caches[id] = MtpCache(config=self.network.config)
        return self.extend({id: span})[id]

    def leave(self, id: Id) -> None:
        del self._caches[id], self._inputs[id], self.ends[id]

    def extend(self, spans: dict[Id, MtpInput]) -> dict[Id, Tensor]:
        """The outputs for emitted tokens, which stay in the cache."""
        outputs = {}
        for id, span in spans.items():
            self.ends[id] = span.end
            self._inputs[id] = {}
            outputs[id] = span.states
            if len(span.states):
                given = span.states[None], [span.tokens], [span.positions], self._caches[id]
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
                states = torch.stack(
                    [torch.stack([inputs[path] for path in chain]) for chain in chains]
                )
                tokens = [[path[-1] for path in chain] for chain in chains]
                positions = [[self.ends[id] + len(path) - 1 for path in chain] for chain in chains]
                rows = self.forward(states, tokens, positions, self._copies(id, len(chains)))
                for chain, row in zip(chains, rows, strict=True):
                    outputs[id] |= dict(zip(chain, row, strict=True))
        return outputs

    def forward(self, states: Tensor, tokens: Any, positions: Any, cache: Any) -> Tensor:
        ids = torch.tensor(tokens, device=self._device)
        position_ids = torch.tensor(positions).to(states.device)
        return self.network.forward_layer(self.index, states, position_ids, cache, ids)

    def _copies(self, id: Id, count: int) -> Any:
        cache = copy.copy(self._caches[id])
        cache.layers = list(cache.layers)
        cache.layers[self.index] = copy.deepcopy(cache.layers[self.index])
        cache.layers[self.index].reorder_cache(torch.zeros(count, dtype=torch.long))
        return cache


class AttentionLayer(Layer):
    """An MTP layer with only keys and values: rows and nodes share a pass, and none runs twice."""

    def __init__(self, network: Any, index: int, device: torch.device, window: int | None) -> None:
        super().__init__(network, index, device)
        self._store = RowCache(network.layers[index].enorm.weight)
        self._window = window or 2**31
        self._drafted: dict[Id, dict[Path, int]] = {}  # their slots, after the emitted tokens'

    def join(self, id: Id, span: MtpInput) -> Tensor:
        """Start a row, under the network's own masks."""
        count = len(span.states)
        cache = _Recorder(config=self.network.config)
        # With no token, a blank one shows the cache's shape.
        fed = (
            span
            if count
            else MtpInput(span.states.new_zeros(1, span.states.shape[1]), span.text, 1)
        )
        outputs = self.forward(fed.states[None], [fed.tokens], [fed.positions], cache)
        self._store.join(id, [tensor[0, :, :count] for tensor in cache.written])
        self.ends[id] = span.end
        self._drafted[id] = {}
        return outputs[0, :count]

    def leave(self, id: Id) -> None:
        self._store.leave(id)
        del self._drafted[id], self.ends[id]

    def extend(self, spans: dict[Id, MtpInput]) -> dict[Id, Tensor]:
        store = self._store
        for id, span in spans.items():
            store.lengths[store.ids.index(id)] -= len(self._drafted[id])
            self.ends[id] = span.end
            self._drafted[id] = {}
        states = {id: span.states for id, span in spans.items()}
        width = max(map(len, states.values()))
        if not width:
            return states
        places = torch.tensor(store.lengths)[:, None] + torch.arange(width)
        tokens = {
            id: list(zip(span.tokens, span.positions, strict=True)) for id, span in spans.items()
        }
        return self._pass(states, tokens, places, places + 1, [])

    def branch(self, nodes: Nodes) -> Nodes:
        store = self._store
        width = max(map(len, nodes.values()))
        emitted, places, seen = [], [], []
        for row, id in enumerate(store.ids):
            slots, new = self._drafted[id], nodes.get(id, {})
            count = store.lengths[row] - len(slots)
            emitted.append([count])
            slots |= {path: slot for slot, path in enumerate(new, store.lengths[row])}
            chains = [lineage(path, slots) for path in new]
            padding = [count] * (width - len(new))
            places.append([count + len(chain) - 1 for chain in chains] + padding)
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
        """Run the layer once over all rows, and return each row's outputs.

        `tokens` come with their positions, and `places` are the slots they would have as chains.
        Each sees its window of the slots before its limit, and those that `seen` gives it.
        """
        store = self._store
        batch, counts = store.padded(states)
        width = batch.shape[1]
        start = max(int(places.min()) + 1 - self._window, 0)
        slots = torch.arange(max(store.lengths) + width)
        visible = (slots < limits[..., None]) & (slots > places[..., None] - self._window)
        if seen:
            visible[tuple(torch.tensor(seen).T)] = True
        # Padding repeats a token that is run anyway, since no mask would stop another's NaN.
        padding = max(tokens.values(), key=len)[:1] * width
        rows = [(tokens.get(id, []) + padding)[:width] for id in store.ids]
        ids = [[token for token, _ in row] for row in rows]
        positions = [[position for _, position in row] for row in rows]
        cache = _Masked(store, {self.index: start})
        cache.mask = store.mask(visible[..., start:])
        store.begin(width)
        outputs = self.forward(batch, ids, positions, cache)
        store.append(counts)
        return {id: outputs[store.ids.index(id), : len(row)] for id, row in states.items()}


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

    kinds = getattr(network.config, "layer_types", None)
    layers: list[Layer] = []
    for index, cache_layer in enumerate(MtpCache(config=network.config).layers):
        if type(cache_layer) in PLAIN_LAYERS and (not kinds or kinds[index] in (FULL, SLIDING)):
            window = getattr(cache_layer, "sliding_window", None)
            layers.append(AttentionLayer(network, index, device, window))
        else:
            layers.append(Layer(network, index, device))
    with patched([((vars(network), "create_masks_for_mtp_layer"), masks)]):
        yield layers
