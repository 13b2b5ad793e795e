"""Under a simulated clock."""

import itertools

import numpy as np
import pytest

from hf_hybrid_spec.policy.context import PolicyContext, TargetInfo
from hf_hybrid_spec.policy.cost import CostByContext, FixedCost
from hf_hybrid_spec.policy.draft import Draft, Outcome
from hf_hybrid_spec.policy.protocols import Policy
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.scheduling import throttle


@pytest.fixture
def decode(monkeypatch):
    """Passes take a second. Returns the time of a call, and the places at which it drafted."""
    clock, context = [0.0], PolicyContext(TargetInfo(FixedCost({1: 1.0})))
    monkeypatch.undo()  # here the throttle is at work
    monkeypatch.setattr(throttle.time, "perf_counter", lambda: clock[0])

    def decode(tokens, overhead, right=lambda place: False):
        places, start, request = [], clock[0], Request(0, [1], tokens, None)

        class Slow(Policy):
            def propose(self, max_depth):
                clock[0] += overhead() if callable(overhead) else overhead
                places.append(request.generated)
                return {0: Draft.chain([2] * 4)}

        policy = throttle.Throttle(Slow(), context)
        policy.add(request)
        while request.generated < tokens:
            draft = policy.propose({0: 4})[0]
            emitted = [2] * (1 + len(draft) * right(request.generated))
            request.tokens += emitted
            clock[0] += 1
            policy.observe({0: Outcome(draft, list(range(len(emitted) - 1)), emitted, {})}, 1.0)
        policy.remove(0)
        return clock[0] - start, places

    return decode


@pytest.mark.parametrize("overhead", [0.1, 2.6])
@pytest.mark.parametrize(("calls", "tokens"), [(1, 2000), (100, 20)])
def test_drafts_that_never_pay_cost_under_three_percent_and_are_still_tried(
    decode, overhead, calls, tokens
):
    runs = [decode(tokens, overhead) for _ in range(calls)]
    assert sum(seconds for seconds, _ in runs) < 1.03 * calls * tokens
    assert sum(len(places) for _, places in runs) > 5


def test_drafts_that_pay_are_never_held_back(decode):
    assert len(decode(500, 0.3, lambda place: True)[1]) == 100


def test_it_starts_again_when_the_text_turns_to_copying(decode):
    seconds, _ = decode(1000, 0.2, lambda place: place >= 500)
    assert seconds < 500 * 1.03 + 25 + 100 * 1.2


def test_a_debt_at_one_batch_size_does_not_stop_drafting_at_another(monkeypatch):
    """As in a server, one throttle sees requests come and go. The clock stands still."""
    monkeypatch.undo()  # here the throttle is at work
    monkeypatch.setattr(throttle.time, "perf_counter", lambda: 0.0)

    class Guessing(Policy):
        def propose(self, max_depth):
            return {id: Draft.chain([0] * 4) for id in max_depth}

    # Drafts are free for one row. For eight they make a pass five times as long.
    context = PolicyContext(TargetInfo(FixedCost({1: 1.0, 8: 1.0, 40: 5.0})))
    policy, novel_tokens = throttle.Throttle(Guessing(), context), itertools.count(2)

    def drafts_at(batch_size):
        """Whether a step with this many rows drafts. The target rejects every draft."""
        for id in range(len(policy.requests), batch_size):
            policy.add(Request(id, [1], 20, None))
        for id in range(batch_size, len(policy.requests)):
            policy.remove(id)
        drafts = policy.propose(dict.fromkeys(policy.requests, 4))
        outcomes = {id: Outcome(drafts[id], [], [next(novel_tokens)], {}) for id in drafts}
        for id, outcome in outcomes.items():
            policy.requests[id].tokens += outcome.tokens
        policy.observe(outcomes, 1.0)
        return any(drafts.values())

    assert [drafts_at(size) for size in (8, 8, 1, 8, 1)] == [True, False, True, False, True]


def test_a_long_context_has_a_curve_of_its_own():
    cost, widths = CostByContext({}, knee=200, parity=1000), np.array([1, 16])
    for _ in range(20):
        for context, slope in (100, 0.0), (30_000, 0.5):
            cost.select(1, context)
            for width in widths:
                cost.observe(width, 1 + slope * (width - 1))
    for context, ratio in (120, 1.0), (28_000, 8.5):
        cost.select(1, context)
        narrow, wide = cost.of(widths)
        assert wide / narrow == pytest.approx(ratio, rel=0.2)


def test_one_long_pause_does_not_stop_drafting(decode):
    pauses = iter([0.1, 30.0])
    assert len(decode(500, lambda: next(pauses, 0.1), lambda place: True)[1]) == 100
