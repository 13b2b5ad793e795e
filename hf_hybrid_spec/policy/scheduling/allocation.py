"""The arrays over which native/allocation.h shares out a pass's slots."""

import numpy as np

from hf_hybrid_spec.policy.context import TargetInfo
from hf_hybrid_spec.policy.native import structs

RANKED = np.dtype(structs.Ranked)


class SlotPlan(structs.Plan):
    """Each row's `width` likeliest nodes, and how many of them the next pass verifies.

    `tokens` is what that pass is expected to emit over all rows, and `time` the cost of the step.
    """

    def __init__(self, target: TargetInfo, max_rows: int, width: int) -> None:
        super().__init__(padding=target.padding, width=width, lockstep=target.lockstep)
        self._cost = target.cost
        self._sizes = np.arange(1, max_rows * (width + 1) + 2)
        self._times = np.empty(len(self._sizes))
        self.nodes = np.empty((max_rows, width), RANKED)
        self.lengths, self.counts = np.zeros((2, max_rows), np.int32)
        order, scratch = np.empty((2, max_rows * width), np.int32)
        self.point(ranked=self.nodes, available=self.lengths, taken=self.counts, times=self._times)
        self.point(reach=np.empty((max_rows, width + 1)), order=order, scratch=scratch)

    def reset(self, rows: int) -> None:
        """Start an empty plan under the cost as it is now."""
        end = rows * (self.width + 1) + 1
        self._times[:end] = self._cost.of(self._sizes[:end])
        self.counts[:] = 0
        self.rows = rows

    def charge(self, seconds: float) -> None:
        """Count time that the step spends on drafting. The more that is, the wider a pass pays."""
        self._times[: self.rows * (self.width + 1) + 1] += seconds
        self.time += seconds

    def time_of_more(self, nodes: int) -> float:
        """What it would add to the pass, to verify so many further nodes."""
        size = self.rows + int(self.counts[: self.rows].sum())
        before, after = self._cost.of(np.array([size, size + nodes]))
        return float(after - before)

    def gain_over(self, tokens: float, time: float, rate: float) -> float:
        """Its tokens beyond an earlier plan's, less those that its further time is worth."""
        return self.tokens - tokens - rate * (self.time - time)
