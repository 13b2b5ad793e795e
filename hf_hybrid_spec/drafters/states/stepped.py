"""A draft network that the host leads pass by pass, to just the nodes that it wants."""

from collections.abc import Hashable

import torch
from torch import Tensor

from hf_hybrid_spec.drafters.guesses import with_confidence
from hf_hybrid_spec.drafters.kind import Pairing
from hf_hybrid_spec.drafters.state_drafter import Asked
from hf_hybrid_spec.drafters.states.cache import RowCache
from hf_hybrid_spec.drafters.states.drafter import NetworkDrafter
from hf_hybrid_spec.drafters.states.network import DraftNetwork, NetworkOutput
from hf_hybrid_spec.drafters.states.step import DraftStep, Level
from hf_hybrid_spec.engine.transfer import Upload
from hf_hybrid_spec.policy.draft import Id, Path

Place = tuple[Id, Path]


class SteppedDrafter(NetworkDrafter):
    """Nodes that the network cannot tell apart share their scores.

    The rows that it is asked about after they have grown are a step. Until they grow again, it can
    be asked about only those.
    """

    _step: DraftStep

    def __init__(self, network: DraftNetwork, pairing: Pairing) -> None:
        super().__init__(network, pairing, RowCache())
        self.stepwise, self.blockwise = not network.is_blockwise, network.is_blockwise
        self.tune_linear_layers(pairing)
        self._ids: list[Id] = []  # the step's rows
        self._scored: dict[Id, dict[Hashable, Path]] = {}  # the first path of each likeness
        self._outputs: dict[Place, Tensor] = {}
        self._lineages: dict[Place, list[int]] = {}
        self._spare_used = 0

    def catch_up(self, states: dict[Id, list[Tensor]]) -> None:
        states = self.in_cache_order(states)
        self._ids = list(states)
        roots: list[Place] = [(id, ()) for id in states]
        self._scored = {id: {self.network.likeness(()): ()} for id in states}
        self._outputs, self._lineages = {}, {root: [] for root in roots}
        self._spare_used = 0
        self.expect(roots)
        self._step = self.new_step(states)
        self.network.read(self._step)
        self._take(self.network.root(self._step), roots, list(range(len(roots))))
        self.count_pass()

    def expand(self, asked: Asked) -> None:
        firsts = {
            (id, path): self._scored[id].setdefault(self.network.likeness(path), path)
            for id, paths in asked.items()
            for path in paths
        }
        if new := [(id, path) for (id, path), first in firsts.items() if path == first]:
            self._score(new)
        for (id, path), first in firsts.items():
            self.known[id][path] = self.known[id][first]

    def _score(self, places: list[Place]) -> None:
        by_row: dict[Id, list[Path]] = {id: [] for id in self._ids}
        columns = []
        for id, path in places:
            columns.append(len(by_row[id]))
            by_row[id].append(path)
        width = max(columns) + 1
        starts = {id: row * width for row, id in enumerate(self._ids)}
        wanted = [starts[id] + column for (id, _), column in zip(places, columns, strict=True)]
        nodes = [
            (id, paths[column] if column < len(paths) else None)
            for id, paths in by_row.items()
            for column in range(width)
        ]
        self.expect(places)
        level = self._level(nodes, width, wanted)
        self._take(self.network.extend(self._step, level), places, wanted)
        if self.stepwise:
            self.count_pass()

    def _level(self, nodes: list[tuple[Id, Path | None]], width: int, wanted: list[int]) -> Level:
        """`nodes` has `width` for each row. Those without a path are padding, under the root."""
        first, depths = self._spare_used, [len(path) for _, path in nodes if path]
        deepest = max(depths)
        lines, inputs = [], []
        for number, (id, path) in enumerate(nodes):
            tokens, lineage = path or (0,), [0]
            if self.stepwise:
                parent = id, tokens[:-1]
                lineage = [*self._lineages[parent], first + number % width]
                inputs.append(self._outputs[parent])
                if path:
                    self._lineages[id, path] = lineage
            lines.append([len(tokens), *_filled(tokens, deepest), *_filled(lineage, deepest)])
        table_upload, wanted_upload = Upload(lines, self.device), Upload(wanted, self.device)
        table = table_upload.get().unflatten(0, (-1, width))
        if self.stepwise:
            self._spare_used += width
            self._step.make_spare(self._spare_used)
        return Level(
            paths=table[..., 1 : 1 + deepest],
            depths=table[..., 0],
            lineage=table[..., 1 + deepest :],
            first=first,
            least_depth=min(depths),
            inputs=torch.stack(inputs).unflatten(0, (-1, width)) if inputs else None,
            wanted=wanted_upload.get(),
        )

    def _take(self, prediction: NetworkOutput, places: list[Place], wanted: list[int]) -> None:
        if prediction.outputs is not None:
            outputs = prediction.outputs.flatten(0, 1)
            self._outputs |= {place: outputs[n] for place, n in zip(places, wanted, strict=True)}
        self.note(prediction.logits, places)
        if prediction.confidence is not None:
            for (id, path), chance in zip(places, prediction.confidence.tolist(), strict=True):
                top, scores = self.known[id][path]
                self.known[id][path] = with_confidence(top, chance), scores


def _filled(numbers: Path | list[int], length: int) -> list[int]:
    return [*numbers, *[numbers[-1]] * (length - len(numbers))]
