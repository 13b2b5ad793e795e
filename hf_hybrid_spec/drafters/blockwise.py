"""The base of the drafters that guess at every depth in one pass: DFlash's family, and P-EAGLE."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from hf_hybrid_spec.drafters.kind import Pairing
from hf_hybrid_spec.drafters.row_cache import RowCache
from hf_hybrid_spec.drafters.state_drafter import Level, StateDrafter
from hf_hybrid_spec.policy.draft import Id, Path
from hf_hybrid_spec.target.taps import HiddenStateTap

Place = tuple[Id, Path]


class BlockwiseDrafter(StateDrafter):
    """Runs its network once a step. The scheduler then grows a tree from the block, best first.

    Nodes that the network cannot tell apart share their scores.
    """

    stepwise = False
    blockwise = True

    def __init__(self, network: Any, weight: Tensor, tap: HiddenStateTap, pairing: Pairing) -> None:
        super().__init__(network, weight, tap, pairing)
        self.store = RowCache(weight)
        self._scored: dict[Id, dict[Hashable, Path]] = {}  # the first path of each `likeness`

    def fill_blocks(self, states: dict[Id, Tensor]) -> None:
        """Take in these rows' new states, and run the network on a block for each."""
        raise NotImplementedError

    def score(self, places: list[Place]) -> None:
        """Make `places` known, from the blocks."""
        raise NotImplementedError

    def likeness(self, path: Path) -> Hashable:
        """All that the scores after `path` depend on."""
        return len(path)

    def catch_up(self, states: dict[Id, Tensor]) -> None:
        self.fill_blocks(states)
        self._scored |= {id: {} for id in states}

    def end(self, id: Id) -> None:
        self.store.leave(id)
        self._scored.pop(id, None)

    def expand(self, level: Level) -> None:
        firsts = {
            (id, path): self._scored[id].setdefault(self.likeness(path), path)
            for id, paths in level.items()
            for path in paths
        }
        if new := [(id, path) for (id, path), first in firsts.items() if path == first]:
            self.score(new)
        for (id, path), first in firsts.items():
            self.known[id][path] = self.known[id][first]
