import random
from types import SimpleNamespace

import pytest
import torch

from hf_hybrid_spec import HybridCandidateGenerator, ModelCandidateGenerator
from hf_hybrid_spec.engine import acceptance
from hf_hybrid_spec.engine.sampler import NO_TOKEN, draw_on_cpu, gumbel
from tests import exact, tiny


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.5, "top_k": 8}, {"top_p": 0.8, "repetition_penalty": 1.2}]
)
def test_one_row_draws_the_tokens_of_plain_sampling(model, inputs, options):
    tiny.assert_same(model, inputs, do_sample=True, **options)
    after_ours = torch.rand(3)
    torch.manual_seed(0)
    model.generate(**inputs, max_new_tokens=30, do_sample=True, **options)
    assert torch.rand(3).equal(after_ours), "the random stream is left where plain leaves it"


@pytest.mark.parametrize("rows", [1, 3])
def test_one_seed_gives_one_text_however_the_passes_fall(model, inputs, rows):
    def sample(seed, **settings):
        generator = HybridCandidateGenerator(tiny.imitator(model), **settings)
        torch.manual_seed(seed)
        options = {"do_sample": True, "num_return_sequences": rows, "max_new_tokens": 25}
        return model.generate(**inputs, **options, candidate_generator=generator), generator

    wide, generator = sample(1, cost=tiny.FLAT)
    tiny.assert_speculated(generator, 25)
    assert len({tuple(row) for row in wide.tolist()}) == rows
    for settings in ({}, {"max_draft_tokens": 0}, {"policy": "score"}):
        assert sample(1, **settings)[0].equal(wide)
    assert not sample(2, cost=tiny.FLAT)[0].equal(wide)


@pytest.mark.parametrize("temperature", [0.2, 1.0, 5.0])
def test_a_drafter_equal_to_the_target_is_accepted(model, batch, temperature):
    options = {"do_sample": True, "temperature": temperature, "top_p": 0.9, "max_new_tokens": 61}
    torch.manual_seed(0)
    chains = ModelCandidateGenerator(model, policy="score", cost=tiny.FLAT)
    model.generate(**batch, **options, candidate_generator=chains)
    assert chains.last_stats.accepted["model"] >= 0.97 * chains.last_stats.drafted["model"] > 0
    trees = ModelCandidateGenerator(model, cost=tiny.FLAT)
    model.generate(**batch, **options, candidate_generator=trees)
    assert trees.last_stats.accepted["model"] >= 0.75 * trees.last_stats.new_tokens


def p_value(drafter, calls, rows, lockstep=False):
    assistant = tiny.imitator(exact.model(), 0.08) if drafter else None
    generator = HybridCandidateGenerator(assistant, cost=tiny.FLAT, max_draft_tokens=4)
    options = {"logits_processor": [lambda ids, scores: scores] if lockstep else None}
    return exact.p_value(exact.sample(generator, calls, rows, **options))


@pytest.mark.parametrize(
    "case", [(False, 30, 64), (True, 30, 64), (True, 600, 1), (True, 400, 2, True)], ids=str
)
def test_the_targets_distribution_is_kept(case):
    assert p_value(*case) > 0.01


def test_a_biased_sampler_fails_that_test(monkeypatch):
    rng = random.Random(0)

    def lenient(samplers, scores):
        """Now and then takes the likeliest token, as a too-forgiving acceptance rule would."""
        pairs = zip(scores.argmax(1).tolist(), draw_on_cpu(samplers, scores), strict=True)
        return [best if rng.random() < 0.15 else drawn for best, drawn in pairs]

    monkeypatch.setattr(acceptance, "draw_on_cpu", lenient)
    assert p_value(True, 30, 64) < 1e-4


def test_the_compiled_draw_is_the_highest_score_with_its_noise():
    generator = torch.Generator().manual_seed(0)
    scores = torch.randn(400, 5001, generator=generator) * torch.logspace(-2, 2, 400)[:, None]
    scores[::3, 100:] = -torch.inf
    scores[1] += 1e30
    keys = torch.randint(-(2**31), 2**31, (400, 2), generator=generator).int()
    expected = (scores + gumbel(*keys.chunk(2, 1), scores)).argmax(1).tolist()
    scores[-1], scores[-2, 7], scores[-3, 7] = -torch.inf, torch.nan, torch.inf

    def sampler(key):
        noise = SimpleNamespace(key=lambda _: key, forget=lambda _: None)
        return SimpleNamespace(noise=noise, request=SimpleNamespace(generated=0))

    drawn = draw_on_cpu([sampler(key) for key in keys.tolist()], scores)
    assert drawn == expected[:-3] + [NO_TOKEN] * 3
