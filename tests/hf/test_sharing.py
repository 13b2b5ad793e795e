"""One generator over many calls, threads, models and failures."""

import gc
import math
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache

from hf_hybrid_spec import History, HybridCandidateGenerator
from tests import tiny

WIDE = {"hidden_size": 128, "intermediate_size": 256}  # wide enough for our CPU code


@pytest.mark.usefixtures("either_runner")
def test_eight_threads_with_plain_calls_between():
    model = tiny.build(**WIDE)
    generator = HybridCandidateGenerator(tiny.imitator(model, 0.005), cost=tiny.FLAT)
    jobs = [{**tiny.prompts(5 + job, seed=job), "max_new_tokens": 15 + job} for job in range(16)]

    def logits(job):
        output = model.generate(**job, return_dict_in_generate=True, output_logits=True)
        return torch.stack(output.logits)

    expected = [(model.generate(**job), logits(job)) for job in jobs]

    def work(job, expected):
        assert model.generate(**job, candidate_generator=generator).equal(expected[0])
        assert generator.last_stats.new_tokens == job["max_new_tokens"]
        tiny.assert_speculated(generator, job["max_new_tokens"])
        assert logits(job).equal(expected[1]), "a plain call keeps the stock product, bit for bit"

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, jobs, expected))
    assert generator.last_stats is None
    tiny.assert_unpatched(model)


@pytest.mark.parametrize("policy", ["goodput", "score"])
def test_two_models_in_turn(policy):
    generator = HybridCandidateGenerator(cost=tiny.FLAT, policy=policy)
    large, small = tiny.shared("gpt2", "sdpa"), tiny.build("mistral", vocab_size=40)
    inputs = tiny.prompts(9, vocab=40)
    for model in (large, small):
        model.generate(**inputs, max_new_tokens=30, candidate_generator=generator)
    for model in (large, small):
        tiny.assert_same(model, inputs, generator)


def test_a_generator_does_not_keep_a_model_alive(inputs):
    model = tiny.build(**WIDE)
    _, generator = tiny.assert_same(model, inputs)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None and generator.last_stats.new_tokens == 30


@pytest.mark.parametrize("name", ["llama", "lfm2"])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("victim", ["target", "drafter"])
def test_a_failure_in_the_middle_of_a_pass(inputs, name, error, victim):
    model = tiny.build(name, **WIDE)
    drafter = tiny.imitator(model, 0.01)
    generator = HybridCandidateGenerator(drafter, cost=tiny.FLAT, history=False)
    passes_left = [math.inf]

    def fail(*_):
        passes_left[0] -= 1
        if not passes_left[0]:
            raise error

    layer = (model if victim == "target" else drafter).model.layers[1]
    with tiny.vouching(), layer.register_forward_pre_hook(fail):
        tiny.assert_same(model, inputs, generator)  # the probes are then over
        passes_left[0] = 3
        with pytest.raises(error):
            model.generate(**inputs, max_new_tokens=60, candidate_generator=generator)
    tiny.assert_unpatched(torch.nn.ModuleList([model, drafter]))
    tiny.assert_same(model, inputs, generator)


@pytest.mark.usefixtures("either_runner")
def test_a_users_cache_survives_an_interruption(model, inputs):
    plain, generator = tiny.assert_same(model, inputs)

    def interrupt(ids, scores):
        if ids.shape[1] == 25:
            raise KeyboardInterrupt
        return scores

    given = {tiny.CACHE: DynamicCache(), "max_length": plain.shape[1]}
    with pytest.raises(KeyboardInterrupt):
        model.generate(**inputs, **given, logits_processor=[interrupt], assistant_model=generator)
    ids = plain[:, :25]
    assert model.generate(ids, attention_mask=torch.ones_like(ids), **given).equal(plain)


def test_without_history_no_call_learns_another_ones_text(model, inputs):
    def passes(generator):
        model.generate(**inputs, max_new_tokens=30, candidate_generator=generator)
        return generator.last_stats.target_passes

    forgetful = HybridCandidateGenerator(history=False, cost=tiny.FLAT)
    mindful = HybridCandidateGenerator(cost=tiny.FLAT)
    cold = passes(mindful)
    assert passes(mindful) <= 5 < cold
    assert passes(HybridCandidateGenerator(history=mindful.history, cost=tiny.FLAT)) <= 5
    mindful.history.clear()
    assert passes(forgetful) == cold
    # The calibration is kept, and may move a pass or two.
    assert min(passes(mindful), passes(forgetful)) >= cold - 2


def test_memory_is_flat_over_500_calls_once_the_history_is_full():
    model = tiny.build(num_hidden_layers=1)
    generator = HybridCandidateGenerator(history=History(max_tokens=300), max_draft_tokens=4)

    def objects_and_bytes_after(seeds):
        for seed in seeds:
            inputs = tiny.prompts(6, seed=seed)
            model.generate(**inputs, max_new_tokens=3, candidate_generator=generator)
        sys._clear_type_cache()  # it keeps thousands of names alive, more or fewer by chance
        gc.collect()
        return len(gc.get_objects()), tracemalloc.get_traced_memory()[0]

    objects_and_bytes_after(range(100))
    assert len(generator.history) > 290
    tracemalloc.start()
    try:
        before = objects_and_bytes_after(range(100, 200))
        after = objects_and_bytes_after(range(200, 700))
    finally:
        tracemalloc.stop()
    assert after[0] - before[0] < 125, "one object left by each call would be 500"
    assert after[1] - before[1] < 25_000
