import itertools
import random

import pytest

from hf_hybrid_spec.policy.context import TargetInfo
from hf_hybrid_spec.policy.estimation.node_features import Node
from hf_hybrid_spec.policy.scheduling.allocation import best_plan
from hf_hybrid_spec.policy.scheduling.cost import FixedCost


def row(*chances):
    return [
        Node((0, 0, 0), depth, path_probability=chance) for depth, chance in enumerate(chances, 1)
    ]


@pytest.mark.parametrize("padding", [1.0, 0.25, 0.0])
@pytest.mark.parametrize("seed", range(20))
def test_the_plan_is_the_best_of_all_ways_to_share_out_slots(padding, seed):
    rng = random.Random(seed)
    rows = [
        row(*sorted((rng.random() for _ in range(rng.randrange(5))), reverse=True)) for _ in "abc"
    ]
    cost = FixedCost({1: 1.0, 5: 1 + rng.random(), 6: 2 + rng.random(), 15: 3 + 4 * rng.random()})

    def goodput(counts):
        tokens = 3 + sum(
            n.path_probability for own, k in zip(rows, counts, strict=True) for n in own[:k]
        )
        return tokens / cost.of(3 + sum(counts) + padding * (3 * max(counts) - sum(counts)))

    plan = best_plan(dict(enumerate(rows)), TargetInfo(cost, padding=padding))
    best = max(map(goodput, itertools.product(*(range(len(own) + 1) for own in rows))))
    assert goodput([len(nodes) for nodes in plan.nodes.values()]) == pytest.approx(best)
    assert plan.tokens / plan.time == pytest.approx(best)


@pytest.mark.parametrize(("padding", "counts"), [(0.1, [8, 0, 0, 0]), (1.0, [0, 0, 0, 0])])
def test_one_sure_row_runs_ahead_only_where_padding_is_cheap(padding, counts):
    rows = [row(*[1.0] * 8), row(0.1), row(0.1), []]
    target = TargetInfo(FixedCost({4: 2.0, 36: 10.0}), padding=padding)
    assert [
        len(nodes) for nodes in best_plan(dict(enumerate(rows)), target).nodes.values()
    ] == counts
