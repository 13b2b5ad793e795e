"""Stopping drafting, and paying for it, for as long as it loses time."""

import time

import numpy as np

from hf_hybrid_spec.policy.context import PolicyContext
from hf_hybrid_spec.policy.draft import Draft, Id, Outcome
from hf_hybrid_spec.policy.protocols import Policy
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.scheduling.cost import charged

# All in plain steps.
ALLOWANCE = 0.01  # what each step may lose, which pays for trying again
ADVANCE, MAX_ADVANCE = 0.015, 2.0  # what a new request may lose: for each token, and in all
MAX_CREDIT, MAX_DEBT = 8.0, 4.0


class Throttle(Policy):
    """Keeps a balance of the time that `policy` saves, less its own, and rests it while in debt.

    A debt outlives the call, so that many short calls lose no more than one long one.
    """

    def __init__(self, policy: Policy, context: PolicyContext) -> None:
        super().__init__()
        self._policy, self._context, self._cost = policy, context, context.target.cost
        self._debts = context.state.debts
        self._balance: float | None = None
        self._advance = self._own = 0.0
        self._size, self._rests = 0, False

    def add(self, request: Request) -> None:
        super().add(request)
        self._policy.add(request)
        self._advance += min(ADVANCE * request.budget, MAX_ADVANCE)

    def remove(self, id: Id, length: int | None = None) -> None:
        del self.requests[id]
        self._policy.remove(id, length)

    def propose(self, max_depth: dict[Id, int]) -> dict[Id, Draft]:
        rows = len(max_depth)
        self._cost.select(rows, sum(len(self.requests[id].tokens) for id in max_depth) / rows)
        if self._balance is None:
            self._size = rows.bit_length()
            self._balance = -self._debts.get(self._size, 0.0)
        self._balance, self._advance = self._balance + self._advance / len(self.requests), 0.0
        self._rests = self._balance < 0 or not any(max_depth.values())
        if self._rests:
            return {id: Draft() for id in max_depth}
        start = self._clock()
        drafts = self._policy.propose(max_depth)
        self._own = self._clock() - start
        return drafts

    def observe(self, outcomes: dict[Id, Outcome], seconds: float | None = None) -> None:
        rows, saved = len(outcomes), 0.0
        if self._rests and seconds is not None:
            self._cost.observe(rows, seconds)
            for id, outcome in outcomes.items():
                self.requests[id].learn(outcome, recycle=False)
        else:
            start = self._clock()
            self._policy.observe(outcomes, seconds)
            own = self._own + self._clock() - start
            widths = [1 + len(outcome.draft) for outcome in outcomes.values()]
            size = charged(sum(widths), rows * max(widths), self._context.target.padding)
            plain, wide = self._cost.of(np.array([rows, size]))  # the curve has less noise
            saved = (
                sum(len(each.tokens) for each in outcomes.values()) / rows - (wide + own) / plain
            )
        if seconds is not None and self._balance is not None:
            self._balance = min(max(self._balance + saved + ALLOWANCE, -MAX_DEBT), MAX_CREDIT)
            self._debts[self._size] = max(-self._balance, 0.0)

    def _clock(self) -> float:
        """It stands still during a drafter's prefill, which is done once and has its own gate."""
        models = self._context.drafter, self._context.companion
        return time.perf_counter() - sum(own.prefill_seconds for own in models if own is not None)
