import random
import threading
import traceback
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.backends.cpu.runner import FusedRunner
from hf_hybrid_spec.engine.sampler import SamplingConfig
from hf_hybrid_spec.engine.sequence import Stopping
from hf_hybrid_spec.generator.generator import begin_call, setup_of
from hf_hybrid_spec.session import session as module
from hf_hybrid_spec.session.job import Job
from hf_hybrid_spec.session.session import Session
from tests import tiny


def opened(model, generator=None, **options):
    generator = generator or HybridCandidateGenerator(cost=tiny.FLAT)
    return Session(model, setup_of(generator), begin_call(generator), **options)


def drain(session):
    """Each job's tokens, and its last update."""
    tokens, last = defaultdict(list), {}
    while session.sequences:
        for update in session.step():
            assert update.id not in last
            tokens[update.id] += update.tokens
            if update.is_last:
                last[update.id] = update
    return tokens, last


def alone(model, job):
    """Without drafts, neighbours or history."""
    generator = HybridCandidateGenerator(max_draft_tokens=0, history=False)
    with opened(model, generator) as session:
        id = session.submit(job)
        return drain(session)[0][id]


def prompt(length, seed=0):
    return tiny.prompts(length, seed=seed)["input_ids"][0].tolist()


def random_job(rng):
    processors = [RepetitionPenaltyLogitsProcessor(1.3), TopKLogitsWarper(3)]
    processors = [each for each in processors if rng.random() < 0.5]
    return Job(
        prompt(rng.choice([1, 5, 12, 45]), rng.randrange(3)),
        rng.randint(1, 25),
        SamplingConfig(rng.random() < 0.5, processors, processors),
        Stopping(frozenset(rng.sample(range(tiny.VOCAB), rng.choice([0, 3])))),
        seed=rng.randrange(4),
    )


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(module, "_CHUNK_TOKENS", (16, 16))


@pytest.mark.parametrize("has_drafter", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_each_job_equals_itself_alone(model, either_runner, short_chunks, seed, has_drafter):
    rng, drafter = random.Random(seed), tiny.imitator(model) if has_drafter else None
    generator = HybridCandidateGenerator(drafter, cost=tiny.FLAT)
    waiting = [random_job(rng) for _ in range(7)] * 2
    jobs, tokens, cancelled, ended = {}, defaultdict(list), set(), []
    with opened(model, generator, rows=4) as session:
        while waiting or session.sequences:
            while waiting and rng.random() < 0.4:
                job = waiting.pop()
                jobs[session.submit(job)] = job
            if jobs and rng.random() < 0.08:
                cancelled.add(id := rng.choice(list(jobs)))
                session.cancel(id)
            for update in session.step():
                assert update.error is None
                tokens[update.id] += update.tokens
                ended += [update.id] * update.is_last
    assert sorted(ended) == list(jobs)
    assert generator.last_stats.accepted.total() > 0
    for id, job in jobs.items():
        expected = alone(model, job)
        assert tokens[id] == (expected[: len(tokens[id])] if id in cancelled else expected)


def test_a_greedy_job_beside_a_sampled_one_gets_plain_decodings_tokens(model, inputs):
    greedy = Job(inputs["input_ids"][0].tolist(), 20)
    with opened(model) as session:
        session.submit(greedy)
        session.submit(replace(greedy, sampling=SamplingConfig(sample=True), seed=1))
        tokens, _ = drain(session)
    assert tokens[0] == model.generate(**inputs, max_new_tokens=20)[0, -20:].tolist() != tokens[1]


def test_jobs_come_from_any_thread(model):
    jobs, ids, tokens = [Job(prompt(6, seed), 12) for seed in range(8)], {}, defaultdict(list)
    with opened(model, rows=3) as session:
        threads = [
            threading.Thread(target=lambda job=job: ids.update({session.submit(job): job}))
            for job in jobs
        ]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads) or session.sequences:
            for update in session.step():
                tokens[update.id] += update.tokens
    assert len(ids) == len(jobs)
    assert tokens == {id: alone(model, job) for id, job in ids.items()}


def test_a_running_job_goes_on_while_a_long_prompt_is_fed(model, either_runner, short_chunks):
    long, generator = Job(prompt(100), 5), HybridCandidateGenerator(max_draft_tokens=0)
    with opened(model, generator) as session:
        running = session.submit(Job(prompt(4), 50))
        session.step()
        late, order, tokens = session.submit(long), [], []
        while late in session.sequences:
            for update in session.step():
                order.append(update.id)
                tokens += update.tokens * (update.id == late)
    assert order[:5] == [running] * 5
    assert tokens == alone(model, long)


def test_a_short_job_overtakes_a_long_prompt(model, either_runner, short_chunks):
    jobs, ended = [Job(prompt(100), 1), Job(prompt(30, 1), 1), Job(prompt(4), 12)], []
    with opened(model, HybridCandidateGenerator(max_draft_tokens=0)) as session:
        session.submit(jobs[0])
        assert session.step() == []
        session.submit(jobs[1])
        session.submit(jobs[2])
        tokens = defaultdict(list)
        while session.sequences:
            for update in session.step():
                tokens[update.id] += update.tokens
                ended += [update.id] * update.is_last
    assert ended.index(2) < ended.index(0) > ended.index(1)
    assert tokens == dict(enumerate(alone(model, job) for job in jobs))


def test_a_failing_processor_ends_only_its_own_job(model):
    def failing(ids, scores):
        if ids.shape[1] > 8:
            raise KeyError("no such state")
        return scores

    sound = Job(prompt(6), 20)
    with opened(model) as session:
        session.submit(sound)
        session.submit(replace(sound, sampling=SamplingConfig(processors=[failing])))
        tokens, last = drain(session)
    assert isinstance(last[1].error, KeyError)
    assert last[0].error is None
    assert tokens[0] == alone(model, sound)
    assert tokens[1] == tokens[0][:3]


def test_after_a_failed_pass_the_other_jobs_resume(model, monkeypatch):
    jobs, forward = [Job(prompt(6, seed), 20) for seed in range(3)], FusedRunner.forward
    expected = [alone(model, job) for job in jobs]

    def failing(self, feeds, *args, **kwargs):
        if 1 in feeds and self._positions[1] > 10:
            raise RuntimeError("this row cannot run")
        return forward(self, feeds, *args, **kwargs)

    monkeypatch.setattr(FusedRunner, "forward", failing)
    with opened(model) as session:
        for job in jobs:
            session.submit(job)
        tokens, last = drain(session)
    assert [last[id].error is None for id in range(3)] == [True, False, True]
    assert [tokens[0], tokens[2]] == [expected[0], expected[2]]


@pytest.mark.parametrize("job", [Job([], 5), Job([2], 0)])
def test_an_empty_job_is_refused(model, job):
    with opened(model) as session, pytest.raises(ValueError, match="needs a prompt"):
        session.submit(job)


def test_few_of_our_frames_lie_between_generate_and_the_pass(model, inputs, monkeypatch):
    stacks, forward = [], FusedRunner.forward

    def noting(*args, **kwargs):
        stacks.append([f for f in traceback.extract_stack() if "/hf_hybrid_spec/" in f.filename])
        return forward(*args, **kwargs)

    monkeypatch.setattr(FusedRunner, "forward", noting)
    with torch.no_grad():
        tiny.assert_same(model, inputs)
    assert 0 < len([f for f in stacks[-1] if "/tests/" not in f.filename]) <= 8
