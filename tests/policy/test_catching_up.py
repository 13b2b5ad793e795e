"""The work that a policy puts off until the device is busy."""

import pytest

from hf_hybrid_spec.policy.context import PolicyContext, TargetInfo, TargetState
from hf_hybrid_spec.policy.cost import FixedCost
from hf_hybrid_spec.policy.draft import ROOT, Draft, Outcome
from hf_hybrid_spec.policy.estimation.shapes import TokenShapes
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.scheduling import throttle
from hf_hybrid_spec.policy.scheduling.goodput import Goodput
from hf_hybrid_spec.policy.sources.history import History, store_of


class LoggedCost(FixedCost):
    passes = 1

    def __init__(self):
        super().__init__({1: 1.0})
        self.rows, self.log = 1, []

    def select(self, rows, context):
        self.rows = rows

    def observe(self, tokens, seconds):
        self.log.append((self.rows, seconds))


@pytest.fixture
def context(monkeypatch):
    """The clock stands still."""
    monkeypatch.setattr(throttle.time, "perf_counter", lambda: 0.0)
    return PolicyContext(TargetInfo(LoggedCost()))


def throttled(context, rows=1):
    policy = throttle.Throttle(Goodput(context), context)
    for id in range(rows):
        policy.add(Request(id, [1, 2, 3], 1000, None))
    return policy


def step(policy, seconds, rows=(0,)):
    """A pass in which each row emits one token."""
    drafts = policy.propose(dict.fromkeys(rows, 4))
    for id in rows:
        policy.requests[id].tokens.append(9)
    policy.observe({id: Outcome(drafts[id], [], [9], {}) for id in rows}, seconds)


def test_a_pass_is_learned_once_and_only_on_catching_up(context):
    policy = throttled(context)
    step(policy, 0.5)
    policy.propose({0: 4})
    assert context.target.cost.log == []
    policy.catch_up()
    policy.catch_up()
    assert context.target.cost.log == [(1, 0.5)]


def test_the_first_measurement_is_not_put_off(context):
    context.target.cost.passes = 0
    policy = throttled(context)
    step(policy, 0.5)
    policy.propose({0: 4})
    assert context.target.cost.log == [(1, 0.5)]


@pytest.mark.parametrize("has_throttle", [False, True])
def test_no_pass_is_lost_if_nobody_catches_up(context, has_throttle):
    policy = throttled(context) if has_throttle else Goodput(context)
    if not has_throttle:
        policy.add(Request(0, [1, 2, 3], 1000, None))
    for seconds in 0.5, 0.6, 0.7:
        step(policy, seconds)
    policy.remove(0)
    assert context.target.cost.log == [(1, 0.5), (1, 0.6), (1, 0.7)]
    if has_throttle:
        balance = context.state.ledgers[1].balance
        assert balance == pytest.approx(throttle.MAX_ADVANCE + 3 * throttle.ALLOWANCE)


def test_a_pass_goes_to_the_curve_of_its_own_batch_size(context):
    policy = throttled(context, rows=2)
    step(policy, 0.5, rows=(0, 1))
    step(policy, 0.6)
    policy.catch_up()
    assert context.target.cost.log == [(2, 0.5), (1, 0.6)]


def test_the_throttle_charges_for_work_that_was_put_off(context, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(throttle.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(context.target.cost, "observe", lambda *_: clock.insert(0, clock[0] + 0.25))
    policy = throttled(context)
    step(policy, 1.0)
    policy.catch_up()
    assert context.state.ledgers[1].policy_seconds == 0.25


def test_a_prompt_and_the_history_are_ready_after_the_prefill():
    decoded = []
    shapes = TokenShapes(lambda token: decoded.append(token) or "a")
    policy = Goodput(PolicyContext(TargetInfo(FixedCost({1: 1.0})), state=TargetState(shapes)))
    history = History()
    store_of(history).add([[7, 8]])
    request = Request(0, [1, 2, -200, 2**30, 1, 2], 10, history)
    policy.add(request)
    policy.catch_up(prefilling=[0])
    assert [storage.sorted for storage in request.storages()] == [6, 3]
    assert sorted(decoded) == [1, 2]


def test_the_likeliest_tokens_can_be_read_at_any_time():
    request = Request(0, [1], 10, None)
    request.tokens += [2]
    request.learn(Outcome(Draft(), [], [2], {ROOT: {2: 1.0}}), recycle=False)
    request.tokens += [3, 4]
    request.learn(Outcome(Draft.chain([3]), [0], [3, 4], {ROOT: {3: 1.0}, 0: {4: 1.0}}), False)
    assert request.tops == [{2: 1.0}, {3: 1.0}, {4: 1.0}]
    assert len(request.tops) == 3
