"""The pool of slots: sharing, growing, running full, and giving memory back."""

import gc
import random
from collections import defaultdict

import pytest
import torch

from hf_hybrid_spec import HybridCandidateGenerator, attach, detach
from hf_hybrid_spec.backends.cuda import backend, pool, runner
from hf_hybrid_spec.backends.cuda.slots import RESERVED
from hf_hybrid_spec.generator.generator import begin_call, setup_of
from hf_hybrid_spec.machine import memory
from hf_hybrid_spec.session.batcher import Batcher
from hf_hybrid_spec.session.job import Job
from tests import tiny
from tests.backends.cuda.harness import DEVICE, assert_same, build, pool_of, prompts

SLOT_BYTES = 256  # of the tiny models


def limit_memory(monkeypatch, model, slots):
    """The device has room for so many slots, and the pool starts small."""

    def free_bytes(_):
        return slots * SLOT_BYTES - getattr(pool_of(model), "nbytes", 0)

    monkeypatch.setattr(memory, "free_bytes", free_bytes)
    monkeypatch.setattr(pool, "FIRST_SLOTS", 16)
    for module in pool, backend:
        monkeypatch.setattr(module, "HEADROOM", 0)


def slots_in_use(model):
    gc.collect()
    table = pool_of(model).table
    return table.capacity - RESERVED - table.sweep()


def plain(model, job):
    ids = torch.tensor([job.tokens], device=DEVICE)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=job.budget)
    return output[0, len(job.tokens) :].tolist()


def text(length, seed=0):
    return tiny.prompts(length, seed=seed)["input_ids"][0].tolist()


def step(batcher, tokens):
    for update in batcher.step():
        assert update.error is None
        tokens[update.job] += update.tokens


@pytest.mark.parametrize(("seed", "slots"), list(enumerate([90, 140, 400] * 2)))
@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_rows_that_join_leave_and_share_a_full_pool_equal_themselves_alone(name, seed, slots):
    rng, model = random.Random(seed), build(name)
    generator = HybridCandidateGenerator(cost=tiny.FLAT, max_draft_tokens=3)
    waiting = [
        Job(text(40, rng.randrange(2))[: rng.choice([1, 25, 40])] + text(rng.randint(1, 9), n), 10)
        for n in range(10)
    ]
    jobs, tokens = [], defaultdict(list)
    with pytest.MonkeyPatch.context() as monkeypatch:
        limit_memory(monkeypatch, model, slots)
        monkeypatch.setattr("hf_hybrid_spec.backends.contract.CPU_CHUNK_TOKENS", 32)
        with Batcher(model, setup_of(generator), begin_call(generator), rows=4) as batcher:
            while waiting or not batcher.is_idle:
                while waiting and rng.random() < 0.5:
                    jobs.append(waiting.pop())
                    batcher.submit(jobs[-1])
                if jobs and rng.random() < 0.1:
                    rng.choice(jobs).is_cancelled = True
                if rng.random() < 0.05:  # as another model's call does when memory is short
                    pool_of(model).shrink(0)
                step(batcher, tokens)
                assert pool_of(model).nbytes <= slots * SLOT_BYTES
        assert generator.last_stats.runner == "graphs" and generator.last_stats.accepted.total()
        assert slots_in_use(model) * SLOT_BYTES <= setup_of(generator).prefixes.nbytes
        setup_of(generator).prefixes.shrink(0)
        assert slots_in_use(model) == 0
    for job in jobs:
        expected = plain(model, job)
        assert tokens[job] == (expected[: len(tokens[job])] if job.is_cancelled else expected)


def test_rows_and_calls_share_the_slots_of_a_prefix():
    model, shared = build("gemma3_text"), text(60)
    ids = torch.tensor([shared + text(3, seed) for seed in range(1, 5)], device=DEVICE)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    _, generator = tiny.assert_same(model, inputs, max_new_tokens=5)
    assert generator.last_stats.reused_tokens == 3 * 60
    assert slots_in_use(model) <= 60 + 4 * (3 + 5)
    tiny.assert_same(model, inputs, generator, max_new_tokens=5)
    assert generator.last_stats.runner == "graphs" and generator.last_stats.reused_tokens == 4 * 62


@pytest.mark.skipif(DEVICE.type == "cuda", reason="its model is shared with tests on the CPU")
@pytest.mark.parametrize("kind", ["llava", "gemma4"])
def test_a_prompt_with_an_image_goes_on_from_the_slots_of_a_text(kind):
    from tests.prefixes import test_checkpoints

    test_checkpoints.test_a_chat_of_text_that_goes_on_with_an_image(kind)
    assert pool_of(test_checkpoints.shared(kind)).nbytes


def test_a_prefix_that_no_longer_holds_is_not_reused():
    model, inputs = build(), prompts(40)
    _, generator = tiny.assert_same(model, inputs)
    for tensor in pool_of(model).tensors:
        tensor[RESERVED:] *= -1
    tiny.assert_same(model, inputs, generator)
    assert generator.last_stats.reused_tokens == 0


def test_long_prompts_take_several_passes(monkeypatch):
    monkeypatch.setattr(runner, "PREFILL_TOKENS", 600)
    assert assert_same(build(), prompts(700, 3, 530)).runner == "graphs"


def test_kept_prefixes_go_before_a_row_has_to_wait(monkeypatch):
    model, generator = build(), HybridCandidateGenerator(cost=tiny.FLAT, max_draft_tokens=3)
    limit_memory(monkeypatch, model, 150)
    monkeypatch.setattr(Batcher, "_recover", None)
    jobs, tokens = [Job(text(50, seed), 5) for seed in range(6)], defaultdict(list)
    with Batcher(model, setup_of(generator), begin_call(generator), rows=2) as batcher:
        for job in jobs:
            batcher.submit(job)
        while not batcher.is_idle:
            step(batcher, tokens)
        assert 0 < setup_of(generator).prefixes.nbytes <= 150 * SLOT_BYTES
    assert tokens == {job: plain(model, job) for job in jobs}


def test_a_row_that_the_pool_cannot_hold_runs_in_another_runner(monkeypatch):
    """In plain decoding, its layers hold only a window of it."""
    model, generator = build("mistral"), HybridCandidateGenerator(cost=tiny.FLAT)
    limit_memory(monkeypatch, model, 60)
    long, short, tokens = Job(text(50), 30), Job(text(5), 5), defaultdict(list)
    with Batcher(model, setup_of(generator), begin_call(generator)) as batcher:
        runners = []
        for job in long, short:
            batcher.submit(job)
            while not batcher.is_idle:
                step(batcher, tokens)
            runners.append(batcher._session.backend.name)
    assert runners[0] != "graphs" == runners[1]
    assert tokens == {job: plain(model, job) for job in (long, short)}
    stats = tiny.assert_same(model, prompts(50))[1].last_stats
    assert stats.runner != "graphs" and "might outgrow the free memory" in stats.advice[0]


def test_a_large_pool_shrinks_after_the_call(monkeypatch):
    model = build()
    limit_memory(monkeypatch, model, 400)
    generator = HybridCandidateGenerator(cost=tiny.FLAT, prefix_cache=False)
    model.generate(**prompts(100, 100), max_new_tokens=5, candidate_generator=generator)
    assert generator.last_stats.runner == "graphs"
    assert pool_of(model).nbytes == pool.IDLE_SHARE * 400 * SLOT_BYTES


def test_memory_is_given_back_on_request(monkeypatch):
    monkeypatch.setattr(pool, "FIRST_SLOTS", 16)
    model, inputs = build(), prompts(100)
    expected, generator = model.generate(**inputs, max_new_tokens=5), attach(model)
    for give_back, slots in (generator.history.clear, 16), (lambda: detach(model), 104):
        assert model.generate(**inputs, max_new_tokens=5).equal(expected)
        used = pool_of(model)
        assert used.nbytes > 104 * SLOT_BYTES
        give_back()
        assert {len(tensor) for tensor in used.tensors} == {RESERVED + slots}
    assert pool_of(model) is None
    assert model.generate(**inputs, max_new_tokens=5, candidate_generator=generator).equal(expected)
    assert generator.last_stats.reused_tokens == 0, "its prefix lay in the pool that has gone"
