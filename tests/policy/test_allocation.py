import itertools
import math
import random
from ctypes import byref

import pytest

from hf_hybrid_spec.policy.context import TargetInfo
from hf_hybrid_spec.policy.cost import FixedCost
from hf_hybrid_spec.policy.native.library import library
from hf_hybrid_spec.policy.scheduling.allocation import SlotPlan


def planned(rows, target):
    """Each row is the chances along a chain."""
    plan = SlotPlan(target, len(rows), 8)
    plan.reset(len(rows))
    for row, chances in enumerate(rows):
        plan.lengths[row] = len(chances)
        plan.nodes[row, : len(chances)] = [(p, 0, depth) for depth, p in enumerate(chances, 1)]
    library().allocate(byref(plan))
    return plan


def drawn(seed):
    rng = random.Random(seed)
    rows = [sorted((rng.random() for _ in range(rng.randrange(5))), reverse=True) for _ in "abc"]
    points = {1: 1.0, 5: 1 + rng.random(), 6: 2 + rng.random(), 15: 3 + 4 * rng.random()}
    return rows, FixedCost(points)


@pytest.mark.parametrize("padding", [1.0, 0.25, 0.0])
@pytest.mark.parametrize("seed", range(20))
def test_the_plan_is_the_best_of_all_ways_to_share_out_slots(padding, seed):
    rows, cost = drawn(seed)

    def goodput(counts):
        tokens = 3 + sum(sum(row[:k]) for row, k in zip(rows, counts, strict=True))
        return tokens / cost.of(3 + sum(counts) + padding * (3 * max(counts) - sum(counts)))

    plan = planned(rows, TargetInfo(cost, padding=padding))
    best = max(map(goodput, itertools.product(*(range(len(row) + 1) for row in rows))))
    assert goodput(plan.counts.tolist()) == pytest.approx(best)
    assert plan.tokens / plan.time == pytest.approx(best)


@pytest.mark.parametrize("seed", range(20))
def test_in_lockstep_a_depth_counts_only_if_every_row_reaches_it(seed):
    rows, cost = drawn(seed)[0], FixedCost({1: 1.0, 15: 1.2})
    together = [math.prod(chances) for chances in zip(*rows, strict=False)]
    best = max(3 * (1 + sum(together[:width])) / cost.of(3 + 3 * width) for width in range(5))
    plan = planned(rows, TargetInfo(cost, lockstep=True))
    assert plan.tokens / plan.time == pytest.approx(best)


@pytest.mark.parametrize(("padding", "counts"), [(0.1, [8, 0, 0, 0]), (1.0, [0, 0, 0, 0])])
def test_one_sure_row_runs_ahead_only_where_padding_is_cheap(padding, counts):
    target = TargetInfo(FixedCost({4: 2.0, 36: 10.0}), padding=padding)
    assert planned([[1.0] * 8, [0.1], [0.1], []], target).counts.tolist() == counts
