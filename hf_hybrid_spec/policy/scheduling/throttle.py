"""Stopping drafting, and paying for it, for as long as it loses time."""

import itertools
import time
from collections.abc import Iterable

import numpy as np

from hf_hybrid_spec.policy.context import Ledger, PolicyContext
from hf_hybrid_spec.policy.cost import charged
from hf_hybrid_spec.policy.draft import SUFFIX, Draft, Id, Outcome
from hf_hybrid_spec.policy.protocols import Policy
from hf_hybrid_spec.policy.request import Request

# All in plain steps.
ALLOWANCE = 0.01  # what each step may lose, which pays for trying again
ADVANCE, MAX_ADVANCE = 0.015, 2.0  # what a new request may lose: for each token, and in all
MAX_CREDIT, MAX_DEBT = 8.0, 4.0
MAX_CARRIED = 1.0  # of the credit, into another call or batch size, whose text may differ in kind
_AMPLE_CREDIT = 1.0  # with this much, the next draft need not wait for the last step's account

_OBSERVE_EVERY = 8  # steps at rest; on a small model, even updating the curve shows
_LOOK_EVERY = 4  # steps at rest, for a sign that the output is copying
_LOOKED_ROWS = 8  # the most, which stand for the others of a wide batch


class Throttle(Policy):
    """Keeps a balance of the time that `policy` saves, less its own, and rests it while in debt.

    The balance outlives the call, so that many short calls lose no more than one long one. One
    wrong guess, at a price that a busy machine has driven up, can take hundreds of steps to repay.
    So the debt is written off when the output is seen to copy text that could have been drafted.
    """

    drafts_aside = True

    def __init__(self, policy: Policy, context: PolicyContext) -> None:
        super().__init__()
        self._policy, self._context, self._cost = policy, context, context.target.cost
        reviser_model = None if context.reviser is None else context.reviser.model
        models = context.drafter, reviser_model, context.self_drafter
        self._models = [model for model in models if model is not None]
        self._ledger: Ledger | None = None
        self._balance = 0.0
        self._advance = 0.0
        self._propose_seconds = 0.0
        # A step that drafted and is not yet in the balance: its outcomes, and the policy's time.
        self._unsettled: tuple[dict[Id, Outcome], float] | None = None
        self._rests = False
        self._rested, self._looked = itertools.count(), itertools.count()

    def add(self, request: Request) -> None:
        super().add(request)
        self._policy.add(request)
        self._advance += min(ADVANCE * request.budget, MAX_ADVANCE)

    def remove(self, id: Id, length: int | None = None) -> None:
        self._settle()
        del self.requests[id]
        self._policy.remove(id, length)

    def propose(self, max_depth: dict[Id, int]) -> dict[Id, Draft]:
        if not self._can_settle_later(max_depth):
            self._settle()
        self._select_curve(max_depth)
        ledger = self._open_ledger(len(max_depth))
        self._balance += self._advance / len(self.requests)
        self._advance = 0.0
        if self._balance < 0 and self._is_copying(ledger, max_depth):
            self._balance = 0.0
        self._rests = self._balance < 0 or not any(max_depth.values())
        if self._rests:
            return {id: Draft() for id in max_depth}
        start = self._clock()
        drafts = self._policy.propose(max_depth)
        self._propose_seconds = self._clock() - start
        return drafts

    def propose_aside(self, max_depth: dict[Id, int]) -> dict[Id, Draft]:
        """It stays out of the balance, since the engine itself measures whether this pays."""
        self._settle()
        self._select_curve(max_depth)
        return self._policy.propose(max_depth)

    def observe(self, outcomes: dict[Id, Outcome], seconds: float | None = None) -> None:
        self._settle()
        ledger = self._ledger
        if seconds is None or ledger is None:
            self._policy.observe(outcomes, seconds)
        elif self._rests:
            if next(self._rested) % _OBSERVE_EVERY == 0:
                self._cost.observe(len(outcomes), seconds)
            for id, outcome in outcomes.items():
                self.requests[id].learn(outcome, recycle=False)
            self._credit(ledger, 0.0)
        else:
            start = self._clock()
            self._policy.observe(outcomes, seconds)
            policy_seconds = self._propose_seconds + self._clock() - start
            self._unsettled = outcomes, policy_seconds

    def catch_up(self, prefilling: Iterable[Id] = ()) -> None:
        self._settle()
        self._policy.catch_up(prefilling)

    def _select_curve(self, rows: dict[Id, int]) -> None:
        self._cost.select(len(rows), sum(len(self.requests[id].tokens) for id in rows) / len(rows))

    def _can_settle_later(self, rows: dict[Id, int]) -> bool:
        """Whether these rows can be drafted for without what the last step has taught."""
        if self._unsettled is None:
            return True
        outcomes, _ = self._unsettled
        has_same_rows = outcomes.keys() == rows.keys()  # others may have another ledger and curve
        is_measured = self._cost.passes > 0  # until then, the curve is not in seconds
        return has_same_rows and is_measured and self._balance >= _AMPLE_CREDIT

    def _settle(self) -> None:
        """Put the last step into the balance, with the work that the policy had put off."""
        ledger = self._ledger
        if self._unsettled is None or ledger is None:
            return
        outcomes, policy_seconds = self._unsettled
        self._unsettled = None
        plain, wide = self._prices(outcomes)
        start = self._clock()
        self._policy.catch_up()
        policy_seconds += self._clock() - start
        saved = self._saved(outcomes, ledger, policy_seconds, plain, wide)
        if self._balance + saved > MAX_CARRIED:
            ledger.patience = Ledger.patience
        self._credit(ledger, saved)

    def _credit(self, ledger: Ledger, saved: float) -> None:
        ledger.balance = min(max(self._balance + saved + ALLOWANCE, -MAX_DEBT), MAX_CREDIT)
        self._balance = ledger.balance

    def _open_ledger(self, rows: int) -> Ledger:
        """Turn to the ledger for this many rows, as drafts that pay for one may lose for many."""
        ledger = self._context.state.ledgers.setdefault(rows.bit_length(), Ledger())
        if ledger is not self._ledger:
            self._ledger = ledger
            self._balance = min(ledger.balance, MAX_CARRIED)
        return ledger

    def _is_copying(self, ledger: Ledger, rows: dict[Id, int]) -> bool:
        """Whether at least half of the rows are copying a known text, which ends a rest.

        Each rest that this ends makes it ask for a longer copy, until drafts pay.
        """
        if next(self._looked) % _LOOK_EVERY or SUFFIX not in self._context.config.sources:
            return False
        sample = [*rows][:: -(-len(rows) // _LOOKED_ROWS)]
        copying = sum(self.requests[id].copied() >= ledger.patience for id in sample)
        if 2 * copying < len(sample):
            return False
        ledger.patience *= 3
        return True

    def _prices(self, outcomes: dict[Id, Outcome]) -> np.ndarray:
        """The times of a plain step and of this pass, before the curve learns of a stall in it."""
        rows = len(outcomes)
        widths = [1 + len(outcome.draft) for outcome in outcomes.values()]
        size = charged(sum(widths), rows * max(widths), self._context.target.padding)
        return self._cost.of(np.array([rows, size]))

    def _saved(
        self,
        outcomes: dict[Id, Outcome],
        ledger: Ledger,
        policy_seconds: float,
        plain: float,
        wide: float,
    ) -> float:
        """The plain steps that this step has saved, which is negative if it lost time.

        A pause or a one-off, such as indexing the prompt, must not count against drafting. So
        passes are priced by the curve, and the policy's time by the less of its last two readings.
        """
        overhead = min(policy_seconds, ledger.policy_seconds)
        ledger.policy_seconds = policy_seconds
        tokens = sum(len(outcome.tokens) for outcome in outcomes.values())
        return tokens / len(outcomes) - (wide + overhead) / plain

    def _clock(self) -> float:
        """The time, less the drafters' prefills, which are done once and have their own gate."""
        return time.perf_counter() - sum(model.prefill_seconds for model in self._models)
