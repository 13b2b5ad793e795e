import copy

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

from hf_hybrid_spec import HybridCandidateGenerator, ModelCandidateGenerator
from hf_hybrid_spec.drafters.companion import quantized
from hf_hybrid_spec.drafters.companion.blend import CompanionBlend
from hf_hybrid_spec.drafters.companion.model import ModelCompanion
from tests import exact, tiny

SLOPED = {1: 1.0, 64: 6.0}


def judged(drafter, companion, **options):
    return ModelCandidateGenerator(drafter, companion_model=companion, **{"cost": SLOPED} | options)


@pytest.mark.parametrize("lengths", [(9,), (9, 4, 13)])
@pytest.mark.parametrize("kind", ["same", "chains", "padded", "short", "bfloat16", "folder"])
def test_any_companion_leaves_the_output_alone(model, model_folder, lengths, kind):
    companion = {
        "same": model,
        "chains": tiny.shared("lfm2"),
        "padded": tiny.shared(vocab_size=tiny.VOCAB + 8),
        "short": tiny.shared("gpt2", n_positions=24),
        "bfloat16": copy.deepcopy(model).bfloat16(),
        "folder": model_folder,
    }[kind]
    generator = HybridCandidateGenerator(
        tiny.imitator(model, 0.005), companion_model=companion, cost=tiny.FLAT
    )
    for _ in range(2):  # the second time, the cache's tokens compete for the same slots
        tiny.assert_same(model, tiny.prompts(*lengths), generator)
        stats = generator.last_stats
        assert 0 < stats.companion_passes <= stats.target_passes  # one a step, and its prefill


@pytest.mark.parametrize("library", ["bitsandbytes", "optimum.quanto"])
def test_a_quantized_copy_of_the_drafter(batch, monkeypatch, library):
    monkeypatch.setattr(quantized, "_installed", lambda name: name == library)
    model = tiny.shared(hidden_size=64)
    drafter = tiny.imitator(model, 0.005)
    before = copy.deepcopy(drafter.state_dict())
    generator = judged(drafter, "quantized", cost=tiny.FLAT)
    tiny.assert_same(model, batch, generator)
    layer = generator._setup.companion.model.layers[0].mlp.up_proj
    assert type(layer).__module__.startswith(library)
    assert 0.5 < generator._setup.companion_tables[False].table.samples[:, 0].mean() < 1
    torch.testing.assert_close(drafter.state_dict(), before, atol=0, rtol=0)


def test_s_and_a_equal_an_uncached_recomputation(model, inputs, monkeypatch):
    drafter, companion = tiny.imitator(model), tiny.imitator(model, 0.05)
    judge, seen = ModelCompanion.judge, []

    def spy(self, drafts):
        result = judge(self, drafts)
        for node, path in enumerate(drafts[0].paths(), -1):
            seen.append((self._companion.sequences[0].sampler.ids(path), result[0][node]))
        return result

    monkeypatch.setattr(ModelCompanion, "judge", spy)
    tiny.assert_same(model, inputs, judged(drafter, companion))
    assert len(seen) > 20
    for ids, (token, overlap, ratio) in seen:
        q, c = (module(ids).logits[0, -1].softmax(0).detach() for module in (drafter, companion))
        assert token == q.argmax()
        expected = float(q.minimum(c).sum()), min(1, float(c[token] / q[token]))
        assert (overlap, ratio) == pytest.approx(expected, abs=1e-4)


def test_a_companion_that_knows_the_target_wastes_fewer_slots(model):
    drafter, shares = tiny.imitator(model), []
    for companion in None, model:
        generator = judged(drafter, companion, cost={1: 1.0, 64: 4.0})
        for seed in range(3):
            tiny.assert_same(model, tiny.prompts(9, seed=seed), generator, max_new_tokens=150)
        stats = generator.last_stats
        shares.append(stats.accepted.total() / stats.drafted.total())
    assert shares[1] > 1.05 * shares[0]


def test_the_table_is_saved_with_the_generator(model, inputs, tmp_path):
    _, generator = tiny.assert_same(model, inputs, judged(tiny.imitator(model), model))
    generator.save_pretrained(tmp_path)
    options = {"assistant_model": model, "companion_model": model}
    loaded = HybridCandidateGenerator.from_pretrained(tmp_path, **options)
    saved, read = (
        holder._setup.companion_tables[False].table.samples for holder in (generator, loaded)
    )
    assert len(saved) > 10
    assert read.tolist() == saved.tolist()
    (path := tmp_path / "companion.safetensors").write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ValueError, match="cut short"):
        HybridCandidateGenerator.from_pretrained(tmp_path, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"assistant_model": None},
        {"policy": "score"},
        {"sources": ["suffix"]},
        {"companion_model": 5},
    ],
)
def test_a_companion_that_could_not_run_is_refused(model, options):
    with pytest.raises((ValueError, TypeError), match="`companion_model`"):
        HybridCandidateGenerator(**{"assistant_model": model, "companion_model": model} | options)


def test_a_companion_with_another_vocabulary_is_refused(model, inputs):
    generator = judged(model, tiny.shared(vocab_size=3000))
    with pytest.raises(ValueError, match=r"`companion_model`.*another tokenizer"):
        model.generate(**inputs, max_new_tokens=5, candidate_generator=generator)


@pytest.fixture
def trimmed(monkeypatch):
    """Makes the scheduler drop every token whose A is under 1, and notes which it dropped."""
    dropped = []

    def chances(self, views):
        dropped.extend(views[:, 1] < 1)
        return np.where(views[:, 1] < 1, 0.0, 1.0)

    monkeypatch.setattr(CompanionBlend, "chances", chances)
    return dropped


def naive(p, q, c):
    """Drop the drawn token if its A is under 1, and otherwise use the usual ratio test."""
    drawn = torch.multinomial(q, 1)
    at = lambda chances: chances.gather(1, drawn)  # noqa: E731
    residual = torch.multinomial((p - q).clamp(min=1e-12), 1)
    tested = torch.where(torch.rand(drawn.shape) < at(p) / at(q), drawn, residual)
    return torch.where(at(c) < at(q), torch.multinomial(p, 1), tested)


def constant(*chances):
    model = tiny.build(vocab_size=2)
    model.lm_head = torch.nn.Linear(32, 2).requires_grad_(False)
    model.lm_head.weight.zero_()
    model.lm_head.bias.copy_(torch.tensor(chances).log())
    return model


def test_the_two_token_case(trimmed):
    """Target and companion (0.5, 0.5), draft (0.9, 0.1): the naive rule draws 0.55."""
    target, count = constant(0.5, 0.5), 40 * 100
    generator = judged(constant(0.9, 0.1), target, max_draft_tokens=1, cost=tiny.FLAT)
    options = {"do_sample": True, "max_new_tokens": 101, "candidate_generator": generator}
    torch.manual_seed(0)
    ours = target.generate(torch.ones(40, 2).long(), **options)
    assert 0.2 < np.mean(trimmed) < 0.95
    assert generator.last_stats.accepted["model"] > 100
    assert binomtest(int(ours[:, 3:].sum()), count).pvalue > 0.01

    p, q = (torch.tensor([shares]).expand(count, 2) for shares in ([0.5, 0.5], [0.9, 0.1]))
    biased = naive(p, q, p)
    assert biased.float().mean() == pytest.approx(0.55, abs=0.02)
    assert binomtest(int(biased.sum()), count).pvalue < 1e-4


def test_trimming_keeps_the_distribution_where_the_naive_rule_does_not(trimmed):
    target, drafter = exact.model(), tiny.imitator(exact.model(), 0.15)
    generator = judged(drafter, target, max_draft_tokens=3, cost=tiny.FLAT)
    ours = exact.sample(generator, calls=60, rows=64)
    assert 0.2 < np.mean(trimmed) < 0.95
    assert exact.p_value(ours) > 0.01

    drawn = torch.empty(len(ours), 0).long()
    for _ in range(exact.STEPS):
        p, q = (exact.chances(module, drawn)[:, -1] for module in (target, drafter))
        drawn = torch.cat([drawn, naive(p, q, p)], 1)
    assert exact.p_value(drawn) < 1e-4


def test_one_seed_gives_one_text_with_or_without_a_companion(model, batch):
    texts = []
    for companion in None, model:
        torch.manual_seed(0)
        options = {"do_sample": True, "candidate_generator": judged(model, companion)}
        texts.append(model.generate(**batch, **options, max_new_tokens=30).tolist())
    assert texts[0] == texts[1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_another_device_than_the_target(model, batch):
    tiny.assert_same(model, batch, judged(model, copy.deepcopy(model).cuda(), cost=tiny.FLAT))
