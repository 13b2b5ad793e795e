import random
from statistics import mean

import numpy as np
import pytest

from hf_hybrid_spec.data.traces import Trace
from hf_hybrid_spec.drafters.companion.blend import CompanionBlend
from hf_hybrid_spec.drafters.companion.reviser import CompanionReviser
from hf_hybrid_spec.drafters.companion.table import Agreement
from hf_hybrid_spec.policy.context import PolicyConfig, PolicyContext, TargetInfo, TargetState
from hf_hybrid_spec.policy.cost import FixedCost, MeasuredCost
from hf_hybrid_spec.policy.draft import MODEL, ROOT, SUFFIX
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.scheduling.goodput import Goodput
from hf_hybrid_spec.policy.speculator import Speculator
from hf_hybrid_spec.training.replay import Recording

COPYING = [*range(100, 200), 5, *range(100, 130)]
NOVEL = list(range(300, 340))
CPU = {1: 1.0, 8: 1.2, 64: 8.0}


def proposed(*prompts, depths=None, cost=CPU, trees=True, drafter=None, **options):
    """The first drafts of a new policy. `drafter` makes one from the first request."""
    requests = [Request(id, prompt, 100, None) for id, prompt in enumerate(prompts)]
    target = TargetInfo(FixedCost(cost), trees=trees)
    drafter = drafter and drafter(requests[0])
    policy = Speculator().policy(PolicyConfig(**options), target, TargetState(), drafter)
    for request in requests:
        policy.add(request)
    return policy.propose(depths or {0: 64})


class Oracle:
    """A drafter that knows `output`, at a price in seconds."""

    trees, stepwise, blockwise, unrolls = True, False, False, False

    def __init__(self, request, output, seconds=None):
        self.request, self.output, self.passes = request, output, 0
        self.cost = seconds and MeasuredCost(knee=1000)
        if seconds:
            self.cost.observe(1, seconds)

    def max_depth(self):
        return 1000

    def backlog(self):
        return 1

    def evaluate(self, drafts):
        self.passes += 1
        ahead = [*self.output[self.request.generated :], 0]
        depths = [0, *(depth + 1 for depth in drafts[0].depths())]
        return {0: {node: {ahead[depth]: 1.0} for node, depth in enumerate(depths, ROOT)}}


def replay(prompt, output, cost=CPU, drafter=None):
    recording = Recording(Trace("", "", "", len(output), prompt, output, [], []), None)
    drafter = drafter and Oracle(recording.request, *drafter)
    policy = Goodput(PolicyContext(TargetInfo(FixedCost(cost)), drafter=drafter))
    return recording.decode(policy), drafter


def test_goodput_drafts_as_much_as_the_curve_pays_for():
    curves = {1: 1.0}, {1: 1.0, 8: 1.0, 9: 9.0, 64: 64.0}, {1: 1.0, 64: 64.0}
    drafts = [proposed(COPYING, cost=cost)[0] for cost in curves]
    assert drafts[0].tokens[:40] == list(range(130, 170))
    assert drafts[1].tokens == list(range(130, 137))
    assert drafts[2].tokens == []


def test_goodput_looks_past_a_step_in_the_curve():
    draft = proposed(COPYING, cost={1: 1.0, 2: 3.0, 64: 3.0})[0]
    assert len(draft) > 20


def test_goodput_keeps_within_the_room_and_the_cap():
    depths = {0: 2, 1: 64, 2: 64}
    drafts = proposed(COPYING, COPYING, NOVEL, depths=depths, cost={1: 1.0}, max_draft_tokens=5)
    assert [len(drafts[row]) for row in range(3)] == [2, 5, 0]


@pytest.mark.parametrize("trees", [True, False])
def test_goodput_branches_only_where_the_target_takes_trees(trees):
    forked = [1, 2, 3, 10, 9, 1, 2, 3, 20, 8, 1, 2, 3]
    draft = proposed(forked, cost={1: 1.0}, trees=trees)[0]
    assert draft.parents.count(ROOT) == (2 if trees else 1)


def test_goodput_costs_little_on_text_that_only_seems_to_copy():
    rng, cost = random.Random(0), {1: 1.0, 2: 1.7, 8: 4.3, 64: 8.7}
    widths, _ = replay(*([rng.randrange(40) for _ in range(300)] for _ in "io"), cost)
    assert FixedCost(cost).of(np.array(widths)).sum() < 299 / 0.97


def test_a_cheap_good_drafter_is_used():
    widths, _ = replay([1], NOVEL, drafter=(NOVEL, 0.05))
    assert len(widths) < len(NOVEL) / 4


@pytest.mark.parametrize(
    ("knows", "seconds"),
    [(range(1000, 1300), 2.0), (range(2000, 2300), 0.2)],
    ids=["dear", "wrong"],
)
def test_a_drafter_that_does_not_pay_is_mostly_skipped(knows, seconds):
    widths, drafter = replay([1], list(range(1000, 1300)), drafter=(list(knows), seconds))
    assert drafter.passes < 0.3 * len(widths)
    assert mean(widths[-100:]) < 1.5


@pytest.mark.parametrize(
    ("prompt", "threshold", "source"),
    [
        (COPYING, 6, SUFFIX),
        (COPYING, 100, MODEL),
        ([*NOVEL, 7, 310], 6, MODEL),
        (COPYING, None, SUFFIX),
        ([*NOVEL, 7, 310], None, MODEL),
    ],
)
def test_the_published_rules_choose_one_source(prompt, threshold, source):
    made = []
    rule = (
        {"policy": "score"}
        if threshold is None
        else {"policy": "threshold", "threshold": threshold}
    )

    def new_oracle(request):
        made.append(Oracle(request, NOVEL))
        return made[0]

    drafts = proposed(prompt, drafter=new_oracle, **rule)
    assert set(drafts[0].sources) == {source}
    assert (made[0].passes > 0) == (source == MODEL)


@pytest.mark.parametrize("policy", ["threshold", "score"])
def test_without_a_drafter_they_take_even_a_weak_chain(policy):
    assert proposed([*NOVEL, 7, 310], policy=policy, threshold=100)[0].tokens == [311]


class Shrugging(Oracle):
    """A companion that has the same thing to say about everything."""

    def judge(self, drafts):
        tops = self.evaluate(drafts)[0]
        return {0: {node: Agreement(next(iter(top)), 0.8, 1.0) for node, top in tops.items()}}


@pytest.mark.parametrize(
    ("seconds", "least", "most"), [(None, 1, 1), (0.005, 0.1, 0.95), (0.5, 0, 0)]
)
def test_a_companion_is_skipped_while_its_cost_outweighs_its_gain(seconds, least, most):
    output = list(range(1000, 3000))
    recording = Recording(Trace("", "", "", len(output), [1], output, [], []), None)
    companion = Shrugging(recording.request, output, seconds)
    context = PolicyContext(
        TargetInfo(FixedCost(CPU)),
        drafter=Oracle(recording.request, output),
        reviser=CompanionReviser(companion, CompanionBlend()),
    )
    steps = len(recording.decode(Goodput(context)))
    assert least * (steps - 1) <= companion.passes <= most * steps
