"""Running one MTP layer: on the tokens that were emitted, and on drafts that are then forgotten."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.policy.draft import Id, Path
from hf_hybrid_spec.target.compat import MtpCache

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


def lineage(path: Path, known: Any) -> list[Path]:
    """The path after its ancestors. At a text's very start, a later layer lacks the first."""
    return [path[:depth] for depth in range(1, len(path) + 1) if path[:depth] in known]
