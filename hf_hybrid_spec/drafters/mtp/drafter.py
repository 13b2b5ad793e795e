"""Drafting with a target's multi-token prediction (MTP) layers."""

from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.drafters.kind import Pairing, output_device
from hf_hybrid_spec.drafters.mtp.layers import MtpInput, Nodes, layers_of
from hf_hybrid_spec.drafters.state_drafter import Level, StateDrafter
from hf_hybrid_spec.policy.draft import Id, Path
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.taps import HiddenStateTap, final_norm


class MtpDrafter(StateDrafter):
    """Each layer pairs a token with the layer before's output for the token before.

    The first layer takes the target's states. A path of d tokens is scored by layer d, and deeper
    paths take the last layer again on its own output, as an EAGLE head does.
    """

    def __init__(self, network: Any, pairing: Pairing) -> None:
        target = pairing.target
        tap = HiddenStateTap.on(target.module, [target.config.num_hidden_layers])
        super().__init__(network, network.layers[0].enorm.weight, tap, pairing)
        self._layers = pairing.stack.enter_context(layers_of(network, target.device))
        self._norm = final_norm(target.module)
        self._outputs: list[Nodes] = [{} for _ in self._layers]  # at () for the last emitted token
        if hasattr(network.layers[0], "hyper_connection_mixer"):  # it takes more than it gives
            self.depth = len(self._layers)

    def backlog(self) -> int:
        return max((sum(map(len, parts)) for parts in self.waiting.values()), default=0)

    def begin(self, id: Id, states: Tensor) -> None:
        text = self.sequences[id].request.tokens
        states = self._features(states)[:-1]
        for layer, outputs in zip(self._layers, self._outputs, strict=True):
            outputs[id] = {}
            states = _shifted(layer.join(id, MtpInput(states, text, len(text) - 1)), outputs, id)

    def catch_up(self, states: dict[Id, Tensor]) -> None:
        texts = {id: self.sequences[id].request.tokens for id in states}
        states = {id: self._features(row) for id, row in states.items()}
        for layer, outputs in zip(self._layers, self._outputs, strict=True):
            spans = {id: MtpInput(row, texts[id], len(texts[id])) for id, row in states.items()}
            states = {id: _shifted(row, outputs, id) for id, row in layer.extend(spans).items()}

    def end(self, id: Id) -> None:
        for layer, outputs in zip(self._layers, self._outputs, strict=True):
            layer.leave(id)
            del outputs[id]

    def expand(self, level: Level) -> None:
        last = len(self._layers) - 1
        places = {(id, path): min(len(path), last) for id, paths in level.items() for path in paths}
        for index in sorted(set(places.values())):
            nodes = self._unrun(index, [place for place in places if places[place] == index])
            if nodes:
                for id, new in self._layers[index].branch(nodes).items():
                    self._outputs[index][id] |= new
        states = torch.stack([self._outputs[i][id][path] for (id, path), i in places.items()])
        logits = compat.project_to_logits(self.network, states.to(output_device(self.target)))
        self.note(logits, list(places))

    def _unrun(self, index: int, places: list[tuple[Id, Path]]) -> Nodes:
        """The inputs of these nodes and their ancestors, where this layer has yet to run them."""
        nodes: Nodes = {}
        for id, path in places:
            for depth in range(1, len(path) + 1):
                parent_layer = index - 1 if depth <= index else index
                state = self._outputs[parent_layer][id].get(path[: depth - 1])
                if state is not None and path[:depth] not in self._outputs[index][id]:
                    nodes.setdefault(id, {})[path[:depth]] = state
        return nodes

    def _features(self, states: Tensor) -> Tensor:
        return self._norm(states).to(self.device, self.dtype)


def _shifted(new: Tensor, outputs: Nodes, id: Id) -> Tensor:
    """The next layer's inputs. The last output waits for its token; an earlier one has it now."""
    waited = outputs[id].get(())
    outputs[id] = {(): new[-1].clone()} if len(new) else {}
    return new[:-1] if waited is None else torch.cat([waited[None], new[:-1]])
