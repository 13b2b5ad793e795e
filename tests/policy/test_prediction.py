"""Predictions, by replay: the outputs are made so that nothing else can guess them."""

import random

import numpy as np
import pytest

from hf_hybrid_spec.data.traces import Trace
from hf_hybrid_spec.policy.context import PolicyConfig, TargetInfo, TargetState
from hf_hybrid_spec.policy.cost import FixedCost
from hf_hybrid_spec.policy.draft import PREDICTION
from hf_hybrid_spec.policy.speculator import Speculator
from hf_hybrid_spec.training.replay import Recording

CPU = FixedCost({1: 1.0, 8: 1.3, 64: 6.0})
TEXT, OTHER = list(range(1000, 1200)), list(range(2000, 2200))


def policy_of(speculator, cost=CPU, **options):
    return speculator.policy(PolicyConfig(**options), TargetInfo(cost, 5000), TargetState())


def widths(output, prediction, speculator=None, **options):
    speculator = speculator or Speculator()
    recording = Recording(Trace("", "", "", len(output), [1], output, [], []), None)
    recording.request = speculator.request(0, [1], len(output), prediction)
    passes = recording.decode(policy := policy_of(speculator, **options))
    policy.remove(0)
    return passes


def test_the_start_of_each_text_is_drafted_before_anything_matches():
    policy = policy_of(speculator := Speculator(), FixedCost({1: 1.0}))
    policy.add(speculator.request(0, [1], 99, [TEXT, [], OTHER]))
    draft = policy.propose({0: 20})[0]
    assert draft.follow(TEXT)[3:]
    assert draft.follow(OTHER)
    assert set(draft.sources) == {PREDICTION}


@pytest.mark.parametrize("policy", ["goodput", "threshold", "score"])
@pytest.mark.parametrize("prediction", [[TEXT], [OTHER, TEXT], [OTHER + TEXT]])
def test_a_right_prediction_takes_few_passes(prediction, policy):
    assert len(widths(TEXT, prediction, policy=policy)) <= len(TEXT) / 12


@pytest.mark.parametrize(("drops", "writes"), [(1, 1), (0, 3), (9, 0), (2, 4), (60, 1)])
def test_an_edit_costs_little_more_than_the_tokens_that_it_writes(drops, writes):
    # Over so few tokens, a short match could be anywhere.
    text = random.Random(0).choices(range(10, 40), k=500)
    output = text[:]
    for at in range(400, 0, -80):
        output[at : at + drops] = OTHER[at // 4 :][:writes]
    assert len(widths(output, [text])) <= len(widths(output, [output])) + 5 * (writes + 3)


def test_a_useless_prediction_costs_little():
    rng = random.Random(0)
    output, prediction = (rng.choices(range(10, 400), k=400) for _ in "op")
    cost = [CPU.of(np.array(widths(output, texts))).sum() for texts in ([prediction], [])]
    assert cost[0] < 1.03 * cost[1]


def test_a_prediction_is_forgotten_with_its_request():
    widths(TEXT[:20], [TEXT], speculator := Speculator())
    assert len(widths(TEXT, [], speculator)) >= len(TEXT) - 21


def test_ids_that_the_target_lacks_end_a_draft():
    policy = policy_of(speculator := Speculator())
    policy.add(speculator.request(0, [1], 99, [[7, 8, 5000, 9]]))
    assert policy.propose({0: 64})[0].tokens == [7, 8]
