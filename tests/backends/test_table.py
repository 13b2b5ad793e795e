"""One entry in the table gives a backend all of the product. Plain decoding is the oracle."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import GenerationConfig

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.backends import contract, table
from tests import tiny
from tests.backends.toy import ToyBackend
from tests.serving import harness, models

TEXT = tiny.prompts(120)["input_ids"][0].tolist()


@pytest.fixture(autouse=True)
def toy_first(monkeypatch):
    monkeypatch.setattr(table, "BACKENDS", [ToyBackend, *table.BACKENDS])


@pytest.mark.parametrize("lengths", [(9,), (9, 4, 13)])
def test_it_verifies_drafts(model, lengths):
    _, generator = tiny.assert_same(model, tiny.prompts(*lengths))
    assert generator.last_stats.runner == "toy"


def test_a_draft_model_runs_on_it_too(model, inputs):
    generator = HybridCandidateGenerator(tiny.imitator(model), cost=tiny.FLAT, max_draft_tokens=4)
    tiny.assert_same(model, inputs, generator)
    assert generator.last_stats.runner == "toy" and generator.last_stats.accepted["model"]


@pytest.mark.parametrize("has_state_dir", [False, True])
def test_its_prefixes_are_reused(model, has_state_dir, tmp_path):
    state_dir = tmp_path / "state" if has_state_dir else None
    generator = HybridCandidateGenerator(cost=tiny.FLAT, max_draft_tokens=4, state_dir=state_dir)
    counts = []
    for prompt in TEXT[:40], TEXT[:30] + TEXT[60:80], TEXT[:30] + TEXT[60:70] + TEXT[100:105]:
        ids = torch.tensor([prompt])
        ours = model.generate(ids, max_new_tokens=5, candidate_generator=generator)
        assert ours.equal(model.generate(ids, max_new_tokens=5))
        counts.append(generator.last_stats.reused_tokens)
    assert (generator.last_stats.runner, counts) == ("toy", [0, 30, 40])


def test_its_rows_come_and_go_with_long_prompts_in_chunks(model, monkeypatch):
    monkeypatch.setattr(contract, "CPU_CHUNK_TOKENS", 16)
    prompts = [TEXT[:5], TEXT[:70], TEXT[20:29], TEXT[:50] + TEXT[90:110], TEXT[7:9]]
    config = GenerationConfig(max_new_tokens=12)
    plain = [model.generate(torch.tensor([ids]), config)[0, -12:].tolist() for ids in prompts]
    generator = tiny.primed(torch.tensor(plain), max_draft_tokens=6)
    two_rows = type("Batching", (), {"max_requests_per_batch": 2})
    outputs = model.generate_batch(prompts, config, two_rows, candidate_generator=generator)
    assert [output.generated_tokens for output in outputs.values()] == plain
    stats = generator.last_stats
    assert stats.runner == "toy" and stats.accepted.total() and stats.reused_tokens


def test_it_serves(tmp_path, monkeypatch):
    folder, texts = models.saved(tmp_path), [f"{'the same start ' * 3}{n}" for n in range(3)]

    def answers():
        with harness.in_thread(folder, max_draft_tokens=4) as server, ThreadPoolExecutor(3) as pool:
            replies = list(pool.map(lambda text: server.chat(text, max_tokens=12), texts * 2))
            counts = server.tokens("drafted"), server.tokens("cached")
        runner = server.worker.generator.total_stats.runner
        return [harness.text_of(reply) for reply in replies], runner, counts

    ours, runner, (drafted, cached) = answers()
    assert runner == "toy" and drafted and cached
    monkeypatch.setattr(table, "BACKENDS", [])  # every request then decodes plainly
    with pytest.warns(UserWarning, match="is not speeding up"):
        assert answers()[0] == ours


def test_its_reason_to_decline_becomes_advice_and_the_next_backend_runs(model, inputs):
    options = {**inputs, "max_new_tokens": 20, "return_dict_in_generate": True}
    plain = model.generate(**options).sequences
    generator = tiny.primed(plain)
    assert model.generate(**options, candidate_generator=generator).sequences.equal(plain)
    tiny.assert_speculated(generator, 20)
    assert generator.last_stats.runner == "fused"
    assert ToyBackend.DECLINED in generator.last_stats.advice
