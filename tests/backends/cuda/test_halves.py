"""Drafting for one half of the rows while the other is verified."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.backends.cuda.backend import GraphBackend
from hf_hybrid_spec.backends.cuda.runner import GraphRunner
from hf_hybrid_spec.engine.overlap import WINDOW, Overlap, StepSums
from hf_hybrid_spec.policy.cost import FixedCost
from hf_hybrid_spec.policy.scheduling.throttle import Throttle
from tests import tiny
from tests.backends.cuda import harness
from tests.drafters.eagle3 import heads

BY_ARITHMETIC, BY_MEMORY = FixedCost({1: 1.0, 100: 100.0}), FixedCost({1: 1.0})


@pytest.fixture
def events(monkeypatch):
    """Halves take turns for three steps of every five. It lists the passes and the drafting."""
    seen, forward, aside = [], GraphRunner.forward, Throttle.propose_aside

    start = Overlap.__init__

    def switched_on(self, *given):
        start(self, *given)
        self.is_on, self.steps = True, 1

    def switch(self, *_):
        self.steps += 1
        self.is_on = self.steps % 5 in (1, 2, 3)

    def logged_forward(self, feeds, skip=0):
        seen.append(("pass", set(feeds)))
        return forward(self, feeds, skip)

    def logged_aside(self, rows):
        seen.append(("aside", set(rows)))
        return aside(self, rows)

    monkeypatch.setattr(GraphBackend, "runs_aside", True)
    monkeypatch.setattr(Overlap, "observe", switch)
    monkeypatch.setattr(Overlap, "__init__", switched_on)
    monkeypatch.setattr(GraphRunner, "forward", logged_forward)
    monkeypatch.setattr(Throttle, "propose_aside", logged_aside)
    return seen


@pytest.mark.parametrize("drafter", [None, "head", "judged model"])
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 4}])
def test_the_output_does_not_depend_on_it(events, drafter, options):
    model = heads.target(num_hidden_layers=2).to(harness.DEVICE)
    small = {
        None: {},
        "head": {"assistant_model": heads.head(layer_ids=[0, 1, 2])},
        "judged model": {
            "assistant_model": tiny.imitator(model),
            "companion_model": tiny.imitator(model, 0.01),
        },
    }[drafter]
    options = {**harness.prompts(9, 4, 13, 6, 5, vocab=heads.VOCAB), **options}
    options |= {"max_new_tokens": 12, "eos_token_id": 3}
    torch.manual_seed(0)
    stepwise = (
        HybridCandidateGenerator(max_draft_tokens=0, cost=tiny.FLAT) if "top_k" in options else None
    )
    expected = model.generate(**options, candidate_generator=stepwise)
    events.clear()
    generator = HybridCandidateGenerator(**small, max_draft_tokens=3)
    torch.manual_seed(0)
    assert model.generate(**options, candidate_generator=generator).equal(expected)
    assert generator.last_stats.accepted.total()
    pairs = pairwise(events)
    overlapped = [(a, b) for (first, a), (then, b) in pairs if (first, then) == ("pass", "aside")]
    assert sum(verified.isdisjoint(drafted) for verified, drafted in overlapped) >= 2


def share_of_halves(cost, draft_seconds, half_seconds, rows=lambda _: 8):
    """A whole step takes a second, and every row emits one token in a pass."""
    overlap, states = Overlap(cost, torch.device("cpu")), []
    for step in range(200 * WINDOW):
        states.append(overlap.is_on)
        if overlap.is_on:
            overlap.observe(rows(step), False, StepSums(1, 4, half_seconds, 0.0, 20))
        else:
            overlap.observe(rows(step), True, StepSums(1, 8, 1.0, draft_seconds, 40))
    return np.mean(states)


def test_it_is_kept_only_where_it_measures_a_gain():
    assert share_of_halves(BY_ARITHMETIC, 0.3, half_seconds=0.4) > 0.9
    assert 0 < share_of_halves(BY_ARITHMETIC, 0.3, half_seconds=0.6) < 0.1


def test_it_is_not_even_tried_where_the_curve_promises_nothing():
    assert not share_of_halves(BY_MEMORY, 0.3, half_seconds=0.1)
    assert not share_of_halves(BY_ARITHMETIC, 0.02, half_seconds=0.1)
    assert not share_of_halves(BY_ARITHMETIC, 0.3, 0.1, rows=lambda _: 1)
    assert not share_of_halves(BY_ARITHMETIC, 0.3, 0.1, rows=lambda step: 8 << step // 4 % 2)
