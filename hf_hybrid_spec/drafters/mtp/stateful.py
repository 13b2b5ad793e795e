"""Drafting with MTP layers that keep more than keys and values, so that no graph can hold them."""

from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.drafters.kind import Pairing, output_device
from hf_hybrid_spec.drafters.mtp.layers import Layer, MtpInput, Nodes
from hf_hybrid_spec.drafters.state_drafter import Asked, StateDrafter
from hf_hybrid_spec.drafters.states.network import UNLIMITED
from hf_hybrid_spec.policy.draft import Id, Path
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.taps import HiddenStateTap, final_norm


class StatefulMtpDrafter(StateDrafter):
    """It computes what `MtpNetwork` does, on the layers' own caches and one row at a time."""

    def __init__(self, module: Any, pairing: Pairing) -> None:
        target, weight = pairing.target, module.layers[0].enorm.weight
        tap = HiddenStateTap.on(target.module, [target.config.num_hidden_layers])
        super().__init__(module, weight.device, weight.dtype, tap, pairing)
        self.tune_linear_layers(pairing)
        self._layers = [Layer(module, index, target.device) for index in range(len(module.layers))]
        self._norm = final_norm(target.module)
        self._outputs: list[Nodes] = [{} for _ in self._layers]  # at () for the last emitted token
        takes_more_than_it_gives = hasattr(module.layers[0], "hyper_connection_mixer")
        self.depth = len(self._layers) if takes_more_than_it_gives else UNLIMITED

    def read_apart(self, id: Id, parts: list[Tensor]) -> list[Tensor]:
        if id in self._outputs[0]:
            return parts
        text, given = self.sequences[id].request.tokens, torch.cat(parts)
        states = self._features(given[:-1])
        for layer, outputs in zip(self._layers, self._outputs, strict=True):
            outputs[id] = {}
            states = _shifted(layer.join(id, MtpInput(states, text, len(text) - 1)), outputs, id)
        return [given[-1:]]

    def catch_up(self, given: dict[Id, list[Tensor]]) -> None:
        texts = {id: self.sequences[id].request.tokens for id in given}
        states = {id: self._features(torch.cat(parts)) for id, parts in given.items()}
        for layer, outputs in zip(self._layers, self._outputs, strict=True):
            spans = {id: MtpInput(row, texts[id], len(texts[id])) for id, row in states.items()}
            states = {id: _shifted(row, outputs, id) for id, row in layer.extend(spans).items()}

    def end(self, id: Id) -> None:
        for layer, outputs in zip(self._layers, self._outputs, strict=True):
            if outputs.pop(id, None) is not None:
                layer.leave(id)

    def expand(self, asked: Asked) -> None:
        last = len(self._layers) - 1
        places = {(id, path): min(len(path), last) for id, paths in asked.items() for path in paths}
        for index in sorted(set(places.values())):
            nodes = self._unrun(index, [place for place in places if places[place] == index])
            if nodes:
                for id, new in self._layers[index].branch(nodes).items():
                    self._outputs[index][id] |= new
        states = torch.stack([self._outputs[i][id][path] for (id, path), i in places.items()])
        logits = compat.project_to_logits(self.module, states.to(output_device(self.target)))
        self.note(logits, list(places))
        self.count_pass()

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
