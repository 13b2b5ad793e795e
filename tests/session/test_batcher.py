import gc
import random
import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.backends import contract
from hf_hybrid_spec.backends.cpu.runner import FusedRunner
from hf_hybrid_spec.engine.sampler import SamplingConfig
from hf_hybrid_spec.engine.sequence import Stopping
from hf_hybrid_spec.generator.generator import begin_call, setup_of
from hf_hybrid_spec.session.batcher import Batcher
from hf_hybrid_spec.session.job import Job
from tests import tiny


def opened(model, generator=None, **options):
    generator = generator or HybridCandidateGenerator(cost=tiny.FLAT)
    return Batcher(model, setup_of(generator), begin_call(generator), **options)


def drain(batcher):
    """Each job's tokens, and its last update. The jobs are in the order in which they ended."""
    tokens, last = defaultdict(list), {}
    while not batcher.is_idle:
        for update in batcher.step():
            assert update.job not in last
            tokens[update.job] += update.tokens
            if update.is_last:
                last[update.job] = update
    return tokens, last


def alone(model, job):
    """Without drafts, neighbours or history."""
    generator = HybridCandidateGenerator(max_draft_tokens=0, history=False)
    job = replace(job, is_cancelled=False)
    with opened(model, generator) as batcher:
        batcher.submit(job)
        return drain(batcher)[0][job]


def prompt(length, seed=0):
    return tiny.prompts(length, seed=seed)["input_ids"][0].tolist()


def random_job(rng):
    processors = [RepetitionPenaltyLogitsProcessor(1.3), TopKLogitsWarper(3)]
    processors = [processor for processor in processors if rng.random() < 0.5]
    return Job(
        prompt(rng.choice([1, 5, 12, 45]), rng.randrange(3)),
        rng.randint(1, 25),
        SamplingConfig(rng.random() < 0.5, processors, processors),
        Stopping(frozenset(rng.sample(range(tiny.VOCAB), rng.choice([0, 3])))),
        seed=rng.randrange(4),
    )


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(contract, "CPU_CHUNK_TOKENS", 16)


@pytest.mark.parametrize("has_drafter", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_each_job_equals_itself_alone(model, either_runner, short_chunks, seed, has_drafter):
    rng, drafter = random.Random(seed), tiny.imitator(model) if has_drafter else None
    generator = HybridCandidateGenerator(drafter, cost=tiny.FLAT)
    waiting = [replace(job) for job in [random_job(rng) for _ in range(7)] * 2]
    jobs, tokens, ended = [], defaultdict(list), []
    with opened(model, generator, rows=4) as batcher:
        while waiting or not batcher.is_idle:
            while waiting and rng.random() < 0.4:
                jobs.append(waiting.pop())
                batcher.submit(jobs[-1])
            if jobs and rng.random() < 0.08:
                rng.choice(jobs).is_cancelled = True
            for update in batcher.step():
                assert update.error is None
                tokens[update.job] += update.tokens
                if update.is_last:
                    ended.append(update.job)
    assert sorted(ended, key=jobs.index) == jobs
    assert generator.last_stats.accepted.total() > 0
    for job in jobs:
        expected = alone(model, job)
        assert tokens[job] == (expected[: len(tokens[job])] if job.is_cancelled else expected)


def test_a_greedy_job_beside_a_sampled_one_gets_plain_decodings_tokens(model, inputs):
    greedy = Job(inputs["input_ids"][0].tolist(), 20)
    sampled = replace(greedy, sampling=SamplingConfig(sample=True), seed=1)
    with opened(model) as batcher:
        batcher.submit(greedy)
        batcher.submit(sampled)
        tokens, _ = drain(batcher)
    plain = model.generate(**inputs, max_new_tokens=20)[0, -20:].tolist()
    assert tokens[greedy] == plain != tokens[sampled]


def test_jobs_come_from_any_thread(model):
    jobs, tokens = [Job(prompt(6, seed), 12) for seed in range(8)], defaultdict(list)
    with opened(model, rows=3) as batcher:
        threads = [threading.Thread(target=batcher.submit, args=[job]) for job in jobs]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads) or not batcher.is_idle:
            for update in batcher.step():
                tokens[update.job] += update.tokens
    assert tokens == {job: alone(model, job) for job in jobs}


def test_a_running_job_goes_on_while_a_long_prompt_is_fed(model, either_runner, short_chunks):
    running, late = Job(prompt(4), 50), Job(prompt(100), 5)
    with opened(model, HybridCandidateGenerator(max_draft_tokens=0)) as batcher:
        batcher.submit(running)
        batcher.step()
        batcher.submit(late)
        updates = []
        while not batcher.is_idle:
            updates += batcher.step()
    assert [update.job for update in updates[:5]] == [running] * 5
    tokens = [token for update in updates if update.job is late for token in update.tokens]
    assert tokens == alone(model, late)


def test_a_short_job_overtakes_a_long_prompt(model, either_runner, short_chunks):
    long, medium, short = Job(prompt(100), 1), Job(prompt(30, 1), 1), Job(prompt(4), 12)
    with opened(model, HybridCandidateGenerator(max_draft_tokens=0)) as batcher:
        batcher.submit(long)
        assert batcher.step() == []
        batcher.submit(medium)
        batcher.submit(short)
        tokens, last = drain(batcher)
    assert list(last)[-1] is long
    assert tokens == {job: alone(model, job) for job in (long, medium, short)}


@pytest.mark.parametrize("budget", [1, 6])
def test_a_stream_of_short_jobs_does_not_starve_a_long_prompt(model, short_chunks, budget):
    long = Job(prompt(100), 1)
    with opened(model, HybridCandidateGenerator(max_draft_tokens=0)) as batcher:
        batcher.submit(long)
        ended = []
        for step in range(200):
            if step % 2:
                batcher.submit(Job(prompt(4, step), budget))
            ended += [update.job for update in batcher.step() if update.is_last]
    assert long in ended


def run_out_of_memory_once(monkeypatch, prompt_length):
    prefill, failures = FusedRunner.prefill, [torch.OutOfMemoryError()]

    def tight(self, prompts, past=None):
        if failures and prompt_length in map(len, prompts.values()):
            raise failures.pop()
        return prefill(self, prompts, past)

    monkeypatch.setattr(FusedRunner, "prefill", tight)
    return failures


def test_a_lack_of_memory_does_not_lose_a_prompt_that_is_half_read(
    model, short_chunks, monkeypatch
):
    long, short = Job(prompt(100, 1), 5), Job(prompt(7), 1)
    expected = {job: alone(model, job) for job in (long, short)}
    failures = run_out_of_memory_once(monkeypatch, 7)
    with opened(model) as batcher:
        batcher.submit(Job(prompt(40, 2), 1))
        drain(batcher)
        batcher.submit(long)
        batcher.step()
        batcher.submit(short)
        tokens, _ = drain(batcher)
    assert not failures and tokens == expected


def test_prefixes_are_reused_again_after_a_lack_of_memory(model, monkeypatch):
    failures = run_out_of_memory_once(monkeypatch, 7)
    with opened(model) as batcher:
        for length in 40, 7, 50, 50:
            batcher.submit(job := Job(prompt(length, length), 2))
            _, last = drain(batcher)
    assert not failures and last[job].reused == 49


def test_a_long_prompt_can_be_cancelled_half_way(model, either_runner, short_chunks):
    long, other = Job(prompt(100), 5), Job(prompt(100), 8)
    with opened(model) as batcher:
        batcher.submit(long)
        assert batcher.step() == []
        long.is_cancelled = True
        batcher.submit(other)
        tokens, last = drain(batcher)
    assert tokens[long] == [] and last[long].error is None
    assert tokens[other] == alone(model, other)


@pytest.mark.parametrize("fails", [False, True])
def test_a_half_read_prompt_is_kept_by_a_clean_end_and_never_later(
    model, either_runner, short_chunks, fails
):
    generator = HybridCandidateGenerator(cost=tiny.FLAT)
    with suppress(KeyError), opened(model, generator) as batcher:
        batcher.submit(Job(prompt(100), 5))
        for _ in range(4):
            batcher.step()
        if fails:
            raise KeyError
    kept = setup_of(generator).prefixes.nbytes
    assert bool(kept) != fails
    del batcher
    gc.collect()
    assert setup_of(generator).prefixes.nbytes == kept


def test_a_failing_processor_ends_only_its_own_job(model):
    def failing(ids, scores):
        if ids.shape[1] > 8:
            raise KeyError("no such state")
        return scores

    sound = Job(prompt(6), 20)
    faulty = replace(sound, sampling=SamplingConfig(processors=[failing]))
    with opened(model) as batcher:
        batcher.submit(sound)
        batcher.submit(faulty)
        tokens, last = drain(batcher)
    assert isinstance(last[faulty].error, KeyError)
    assert last[sound].error is None
    assert tokens[sound] == alone(model, sound)
    assert tokens[faulty] == tokens[sound][:3]


def test_after_a_failed_pass_the_other_jobs_resume(model, monkeypatch):
    jobs, forward = [Job(prompt(6, seed), 20) for seed in range(3)], FusedRunner.forward
    expected = [alone(model, job) for job in jobs]

    def failing(self, feeds, *args, **kwargs):
        if 1 in feeds and self._positions[1] > 10:
            raise RuntimeError("this row cannot run")
        return forward(self, feeds, *args, **kwargs)

    monkeypatch.setattr(FusedRunner, "forward", failing)
    with opened(model) as batcher:
        for job in jobs:
            batcher.submit(job)
        tokens, last = drain(batcher)
    assert [last[job].error is None for job in jobs] == [True, False, True]
    assert [tokens[jobs[0]], tokens[jobs[2]]] == [expected[0], expected[2]]


@pytest.mark.parametrize("job", [Job([], 5), Job([2], 0)])
def test_an_empty_job_is_refused(model, job):
    with opened(model) as batcher, pytest.raises(ValueError, match="needs a prompt"):
        batcher.submit(job)
