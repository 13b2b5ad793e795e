"""The shipped default, with its measured costs and its throttle, on a virtual clock."""

import random
import time

import pytest

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.runners.model_runner import ModelRunner
from tests import tiny


@pytest.fixture
def busy(monkeypatch):
    """A pass takes 50 ms and 10 more for each token, but a third of them stall, up to 20-fold."""
    monkeypatch.undo()  # of the fixtures that steady the costs and lift the throttle
    clock, rng, forward = [0.0], random.Random(), ModelRunner.forward

    def stalling(runner, feeds, skip=0):
        seconds = 0.05 + 0.01 * sum(map(len, feeds.values()))
        clock[0] += seconds * (rng.choice([2, 3, 5, 20]) if rng.random() < 1 / 3 else 1)
        return forward(runner, feeds, skip)

    def now():
        clock[0] += 0.0002
        return clock[0]

    monkeypatch.setattr(ModelRunner, "forward", stalling)
    monkeypatch.setattr(time, "perf_counter", now)
    return rng


@pytest.mark.parametrize("given", ["history", "prediction"])
@pytest.mark.parametrize("seed", range(15))
def test_a_known_answer_is_drafted_after_wrong_guesses_at_a_bad_time(busy, seed, given):
    busy.seed(seed)
    model, generator = tiny.build(), HybridCandidateGenerator()
    first, second = (tiny.prompts(20, seed=seed + more) for more in (0, 100))
    right = model.generate(**first, max_new_tokens=2)[0, 20:].tolist()
    model.generate(
        **first, max_new_tokens=24, prediction=right + [5] * 22, assistant_model=generator
    )
    assert generator.last_stats.drafted["prediction"] > generator.last_stats.accepted["prediction"]
    plain = model.generate(**second, max_new_tokens=24)
    options = {"max_new_tokens": 24, "candidate_generator": generator}
    if given == "history":
        generator.history.warm(plain[:, 20:].tolist())
    else:
        options["prediction"] = plain[0, 20:].tolist()
    assert model.generate(**second, **options).equal(plain)
    assert generator.last_stats.target_passes <= 16
