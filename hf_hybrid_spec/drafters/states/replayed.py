"""A draft network on a GPU: a step's whole draft takes one upload, one replay and one read."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.backends.cuda.attention import power_of_two
from hf_hybrid_spec.backends.cuda.forward import without_cast_weights
from hf_hybrid_spec.drafters.guesses import read_trees, warps_of
from hf_hybrid_spec.drafters.kind import Pairing
from hf_hybrid_spec.drafters.state_drafter import Asked
from hf_hybrid_spec.drafters.states.beam import whole_draft
from hf_hybrid_spec.drafters.states.drafter import MAX_NEW, NetworkDrafter
from hf_hybrid_spec.drafters.states.network import DraftNetwork
from hf_hybrid_spec.drafters.states.step import DraftStep, Extent
from hf_hybrid_spec.drafters.states.workspace import borrowed_workspace
from hf_hybrid_spec.engine.transfer import Upload
from hf_hybrid_spec.policy.draft import Draft, Id, Path
from hf_hybrid_spec.policy.drafter_gate import LEVELS

# A graph holds its sizes, so each is rounded up to one of a few.
_NEW_STATES = (4, 16, MAX_NEW)
_LEAST_SLOTS = 256
_MOST_BRANCHES = 8
_LEVEL_NODES = 64  # of all rows together, for as long as that leaves each row one


class ReplayedDrafter(NetworkDrafter):
    """The device chooses the nodes. Of any other node, it has no view."""

    stepwise, blockwise = False, True

    def __init__(self, network: DraftNetwork, pairing: Pairing) -> None:
        self._workspace = pairing.stack.enter_context(borrowed_workspace(network, pairing.target))
        super().__init__(network, pairing, self._workspace.cache)
        self.unrolls = not network.is_blockwise
        self.unroll(LEVELS[-1] if self.unrolls else network.depth)
        self._scored: dict[Id, dict[Hashable, Path]] = {}  # a known path of each likeness

    def unroll(self, levels: int) -> None:
        self._levels = min(levels, self.network.depth)
        self.cost = self.measured_cost(self._levels)

    @contextmanager
    def running(self) -> Iterator[None]:
        """What is made here outlives the call, so it must be no inference tensor."""
        on_device = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        outlasting = torch.inference_mode(False)
        with on_device, outlasting, torch.no_grad(), without_cast_weights(), super().running():
            yield

    def catch_up(self, states: dict[Id, list[Tensor]]) -> None:
        most_new = max(sum(map(len, parts)) for parts in states.values())
        new = next(size for size in _NEW_STATES if size >= most_new)
        table = self.next_table(states, new)
        warps = warps_of([self.sequences[id].sampler for id in states], self._levels)
        step_columns = table.shape[1]
        if warps is not None:
            table = np.hstack([table, warps])
        rows = power_of_two(len(states))
        table = table[np.arange(rows).clip(max=len(states) - 1)]  # padding repeats the last row
        extent = Extent(0, max(power_of_two(self.longest(states)), _LEAST_SLOTS), self.spare)
        self.reserve(extent)
        width = min(max(_LEVEL_NODES // rows, 1), _MOST_BRANCHES)
        integers = Upload(table, self.device).get()
        integers, features = self._workspace.load(integers, self.joined(states), rows * new)

        def work() -> list[Tensor]:
            step = DraftStep(self.cache, extent, integers[:, :step_columns], features)
            settings = None if warps is None else integers[:, step_columns:]
            vocab = self.target.vocab_size
            return whole_draft(self.network, step, settings, self._levels, width, vocab)

        key = rows, new, extent.text, self._levels, warps is None
        tree, is_cold = self._workspace.run(key, work)
        vocab_size = self.target.vocab_size if self.keeps_scores else None
        for id, known in zip(states, read_trees(tree, len(states), vocab_size), strict=True):
            self.known[id] = known
            self._scored[id] = {self.network.likeness(path): path for path in known}
        self.count_pass(is_cold)

    def end(self, id: Id) -> None:
        super().end(id)
        self._scored.pop(id, None)

    def look_at(self, drafts: dict[Id, Draft]) -> None:
        self.expand({id: draft.paths() for id, draft in drafts.items()})

    def expand(self, asked: Asked) -> None:
        for id, paths in asked.items():
            known = self.known[id]
            for path in paths:
                if (alike := self._scored[id].get(self.network.likeness(path))) is not None:
                    known.setdefault(path, known[alike])
