"""Models with recurrent layers, and with media, in whole calls of the graph runner."""

import gc
from collections import defaultdict

import pytest
import torch
from transformers import DynamicCache

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.backends.cuda import imitation
from hf_hybrid_spec.generator.generator import begin_call, setup_of
from hf_hybrid_spec.runners.reuse import CHECKED_TOKENS, TAIL_TOKENS
from hf_hybrid_spec.session.batcher import Batcher
from hf_hybrid_spec.session.job import Job
from tests import tiny
from tests.backends.cpu import families
from tests.backends.cuda import test_pool
from tests.backends.cuda.harness import DEVICE, assert_same, build, prompts
from tests.zoo import building
from tests.zoo.inputs import with_images

pytestmark = pytest.mark.kernels
slow = pytest.mark.slow


def qwen(**changes):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    return families.build("qwen3_5_text", eos_token_id=None, **layers | changes).to(DEVICE)


def lfm2():
    return build("lfm2")


both = pytest.mark.parametrize("make", [pytest.param(qwen, marks=slow), lfm2])


@both
def test_rows_take_trees_and_advance_independently(make):
    stats = assert_same(make(), prompts(9, 2), max_new_tokens=16)
    assert not stats.advice


@slow
@both
def test_a_prompt_resumes_at_a_checkpoint(make):
    model, inputs = make(), prompts(70)
    _, generator = tiny.assert_same(model, inputs, max_new_tokens=6)
    tiny.assert_same(model, inputs, generator, max_new_tokens=6)
    assert generator.last_stats.runner == "graphs"
    assert generator.last_stats.reused_tokens == 70 - TAIL_TOKENS + CHECKED_TOKENS


@slow
@both
def test_a_users_cache_goes_in_and_comes_back(make):
    """A row ends early, after it has run past its end."""
    model, batch, results = make(), prompts(9, 4), []
    whole = model.generate(**batch, max_new_tokens=16)
    generator = tiny.primed(whole, max_draft_tokens=7)
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    for turns in (None, None, None), (generator, generator, None):
        inputs, logits = batch | {tiny.CACHE: DynamicCache(config=model.config)}, ()
        for turn, turn_generator in enumerate(turns):
            end = {"eos_token_id": int(whole[0, 11])} if turn == 0 else {}
            result = model.generate(**inputs, **options, **end, candidate_generator=turn_generator)
            mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 6), value=1)
            inputs |= {"input_ids": result.sequences, "attention_mask": mask}
            logits += tuple(step[1] for step in result.logits) if turn == 0 else result.logits
        results.append(logits)
    assert generator.total_stats.runner == "graphs" and generator.total_stats.accepted.total()
    torch.testing.assert_close(*results, atol=5e-4, rtol=0)


@slow
def test_rows_join_in_chunks_and_leave_no_memory_behind(monkeypatch):
    monkeypatch.setattr("hf_hybrid_spec.backends.contract.CPU_CHUNK_TOKENS", 16)
    model, generator = qwen(), HybridCandidateGenerator(cost=tiny.FLAT, max_draft_tokens=3)
    jobs = [Job(test_pool.text(length), 6) for length in (5, 40, 3)]
    tokens, before = defaultdict(list), set(map(id, imitation.addressed()))
    with Batcher(model, setup_of(generator), begin_call(generator), rows=3) as batcher:
        for job in jobs:
            batcher.submit(job)
            test_pool.step(batcher, tokens)
        while not batcher.is_idle:
            test_pool.step(batcher, tokens)
    assert generator.last_stats.runner == "graphs"
    assert tokens == {job: test_pool.plain(model, job) for job in jobs}
    generator.history.clear()
    gc.collect()
    assert set(map(id, imitation.addressed())) <= before


@slow
def test_a_recurrent_model_drafts_too():
    model = lfm2()
    drafter = tiny.imitator(tiny.build("lfm2")).to(DEVICE)
    generator = HybridCandidateGenerator(drafter, cost=tiny.FLAT, max_draft_tokens=3)
    tiny.assert_same(model, prompts(9), generator, max_new_tokens=10)
    assert generator.last_stats.accepted["model"] and test_pool.pool_of(drafter).graphs.replays > 2


def test_a_convolution_with_a_bias_keeps_chains():
    stats = tiny.assert_same(build("lfm2", conv_bias=True), prompts(9))[1].last_stats
    assert stats.runner == "chains" and "a convolution has a bias" in stats.advice[0]


@slow
@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3", "llava"])
def test_after_an_image_the_logits_do_not_depend_on_the_drafts(kind):
    model = building.build("image", kind).to(DEVICE)
    inputs = {name: value.to(DEVICE) for name, value in with_images(model, 11).items()}
    options = {"max_new_tokens": 8, "do_sample": False, **inputs}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    plain, logits = model.generate(**options), []
    for most in 1, 7:
        generator = tiny.primed(plain.sequences, max_draft_tokens=most)
        ours = model.generate(**options, candidate_generator=generator)
        assert ours.sequences.equal(plain.sequences) and generator.last_stats.runner == "graphs"
        logits.append(torch.cat(ours.logits))
    tiny.assert_speculated(generator, 8)
    assert torch.equal(*logits)
