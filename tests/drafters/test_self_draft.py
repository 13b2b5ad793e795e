import gc
import inspect
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.backends.cpu import copy_keeper, quantized, small_copy
from hf_hybrid_spec.backends.cpu.copy_keeper import CopyKeeper
from hf_hybrid_spec.drafters import self_draft
from hf_hybrid_spec.drafters.self_draft import SelfDrafter
from hf_hybrid_spec.machine import memory
from hf_hybrid_spec.policy.cost import MeasuredCost
from hf_hybrid_spec.target.knowledge import knowledge_of
from tests import tiny

ALL = ["suffix", "recycled", "self"]
COST = {1: 1.0, 8: 1.1, 64: 5.0}
real_observe = MeasuredCost.observe  # which the suite replaces by a steady clock


def new(*arguments, **options):
    return HybridCandidateGenerator(*arguments, **{"cost": COST, "history": False} | options)


def copy_of(model):
    return knowledge_of(model).once(CopyKeeper, CopyKeeper).copy


def stats_of(model, generator, tokens, seed=0):
    """Of a call that gave plain decoding's tokens."""
    options = {**tiny.prompts(9, seed=seed), "max_new_tokens": tokens}
    ours = model.generate(**options, candidate_generator=generator)
    assert ours.equal(model.generate(**options))
    return generator.last_stats


@pytest.fixture
def large(monkeypatch):
    """A model that counts as large enough to draft for itself by default."""
    monkeypatch.setattr(copy_keeper, "MIN_BYTES", 0)
    return tiny.build()


@pytest.mark.parametrize("lengths", [(9,), (1,), (9, 4, 13)])
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "mistral", "gemma3_text"])
def test_new_text_takes_far_fewer_passes(architecture, lengths):
    model, inputs = tiny.shared(architecture), tiny.prompts(*lengths)
    stats = tiny.assert_same(model, inputs, new(sources=["self"]))[1].last_stats
    assert stats.runner == "fused" and stats.target_passes <= 18
    assert set(stats.accepted) == {"self"} and stats.drafter_passes


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6, "top_p": 0.9},
        {"temperature": 1.5, "top_k": 20, "repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
    ],
)
def test_a_sampled_row_gets_plain_samplings_tokens_and_the_copy_foresees_them(
    model, inputs, settings
):
    options = {"do_sample": True, "max_new_tokens": 80, **settings}
    stats = tiny.assert_same(model, inputs, new(sources=ALL), **options)[1].last_stats
    after = torch.get_rng_state()
    assert stats.target_passes < 30  # a copy that saw other noise would seldom be right
    torch.manual_seed(0)
    model.generate(**inputs, **options)
    assert torch.get_rng_state().equal(after)


def test_greedy_decoding_with_processors(model, inputs):
    options = {"repetition_penalty": 2.0, "suppress_tokens": list(range(2, 60))}
    assert (
        tiny.assert_same(model, inputs, new(sources=ALL), **options)[1].last_stats.target_passes
        < 15
    )


def test_sampled_rows_get_the_same_tokens_with_and_without_it(model, batch):
    generators, outputs = (new(sources=["suffix"]), new(sources=ALL)), []
    for generator in generators:
        torch.manual_seed(0)
        options = {"do_sample": True, "max_new_tokens": 60, "candidate_generator": generator}
        outputs.append(model.generate(**batch, **options))
    assert outputs[0].equal(outputs[1])
    assert generators[1].last_stats.target_passes < 30 < generators[0].last_stats.target_passes


def test_rows_that_come_and_go(model):
    prompts = [tiny.prompts(5 + n, seed=n)["input_ids"][0].tolist() for n in range(11)]
    config, generator = transformers.GenerationConfig(max_new_tokens=20), new(sources=ALL)
    results = model.generate_batch(prompts, config, candidate_generator=generator)
    for prompt, result in zip(prompts, results.values(), strict=True):
        plain = model.generate(torch.tensor([prompt]), max_new_tokens=20)
        assert result.generated_tokens == plain[0, len(prompt) :].tolist()
    assert generator.last_stats.accepted["self"] > 40


def test_the_caches_draft_for_the_copy(model):
    alone, cascade = (stats_of(model, new(sources=sources), 300) for sources in (["self"], ALL))
    assert cascade.drafter_passes < 0.9 * alone.drafter_passes
    assert cascade.accepted["self"] and cascade.accepted["suffix"]


def test_it_is_skipped_where_the_cache_is_sure(model, inputs):
    plain = model.generate(**inputs, max_new_tokens=150)
    generator = new(sources=ALL, history=None)
    generator.history.warm(plain.tolist())
    stats = tiny.assert_same(model, inputs, generator, max_new_tokens=150)[1].last_stats
    assert stats.accepted["suffix"] > 120 and stats.drafter_passes < 8  # while the match is short


def test_it_is_mostly_skipped_where_its_pass_costs_too_much(model, monkeypatch):
    cheap = stats_of(model, new(sources=ALL), 100)
    monkeypatch.setattr(SelfDrafter, "times", lambda _, target, tokens: 2 * target.of(tokens))
    assert stats_of(model, new(sources=ALL), 100).drafter_passes < 0.1 * cheap.drafter_passes


def test_one_stalled_pass_does_not_rule_it_out_for_good(large, monkeypatch):
    observe, stalls = MeasuredCost.observe, [5.0]

    def timed(curve, tokens, seconds):
        if inspect.stack(0)[2].filename != self_draft.__file__:
            return observe(curve, tokens, seconds)
        return real_observe(curve, tokens, stalls.pop() if stalls else 0.2)

    monkeypatch.setattr(MeasuredCost, "observe", timed)
    monkeypatch.setattr(small_copy, "MAX_IDLE", 16)
    sources = stats_of(large, new(sources=["self"], cost=None), 300).token_sources[0]
    assert sources[4:15].count("self") == 0 and sources[-50:].count("self") > 25


def test_it_judges_a_draft_models_tokens(model, inputs):
    drafter = tiny.imitator(model, 0.05)
    alone, both = (
        stats_of(model, new(drafter, sources=sources), 100)
        for sources in (["model"], ["model", "self"])
    )
    assert both.accepted["model"] and both.accepted["self"]
    assert both.target_passes < 0.8 * alone.target_passes


@pytest.mark.parametrize("policy", ["threshold", "score"])
def test_it_is_the_published_rules_drafter_if_it_is_named(large, policy):
    assert stats_of(large, new(policy=policy), 150).drafter_passes == 0
    assert stats_of(large, new(policy=policy, sources=["suffix", "self"]), 30).accepted["self"] > 5


def test_by_default_it_is_made_once_new_text_would_repay_it(large):
    stats = stats_of(large, new(), 200)
    assert stats.token_sources[0].index("self") >= copy_keeper.MIN_STEPS
    made = copy_of(large)
    assert "self" in stats_of(large, new(), 20).accepted and copy_of(large) is made


def test_it_is_made_a_part_at_each_step_and_equals_one_made_at_once(large, monkeypatch):
    parts, round_part = [], quantized.QuantizedCopy.round

    def watched(copy, decoder, share):
        assert copy_of(large) is None
        parts.append(share)
        round_part(copy, decoder, share)

    stretches = quantized._stretches
    monkeypatch.setattr(quantized, "_stretches", lambda decoder, _: stretches(decoder, range(9)))
    monkeypatch.setattr(quantized.QuantizedCopy, "round", watched)
    assert stats_of(large, new(), 200).accepted["self"]
    assert len(parts) > 3 and max(parts) < 1
    gradual = copy_of(large)
    assert memory.give_back()
    stats_of(large, new(sources=ALL), 5)
    assert parts[-1] > 1 and copy_of(large).blocks.equal(gradual.blocks)


def test_a_copy_that_is_half_made_gives_way_and_follows_the_weights(large):
    keeper = knowledge_of(large).once(CopyKeeper, CopyKeeper)

    def begin():
        keeper.steps = copy_keeper.ENOUGH_STEPS
        stats_of(large, new(), 4)
        assert keeper.nbytes and copy_of(large) is None

    begin()
    assert memory.give_back() and not keeper.nbytes
    begin()
    large.lm_head.weight.data.neg_()
    stats_of(large, new(), 4)
    assert not keeper.nbytes


def test_a_call_that_just_had_room_to_begin_it_also_finishes_and_uses_it(large):
    knowledge_of(large).once(CopyKeeper, CopyKeeper).steps = copy_keeper.MIN_STEPS
    assert stats_of(large, new(), copy_keeper.MIN_TOKENS_AHEAD + 2).accepted["self"]


def test_short_calls_make_it_only_once_there_have_been_many(large):
    counts = [stats_of(large, new(), 40, seed).accepted["self"] for seed in range(5)]
    assert counts[:2] == [0, 0] and counts[-1]


@pytest.mark.parametrize("sources", [None, ["suffix"]])
def test_advice_says_whether_the_copy_is_still_to_come(large, sources):
    options = {"max_new_tokens": 40, "no_repeat_ngram_size": 1}  # so no cache can guess the text
    generator = new(sources=sources)
    large.generate(**tiny.prompts(9), **options, candidate_generator=generator)
    (advice,) = generator.last_stats.advice
    assert ("only after more passes" in advice) == (sources is None)
    assert ("`assistant_model`" in advice) == (sources is not None)


def test_it_is_not_made_for_a_small_model_or_if_left_out(large, monkeypatch):
    assert stats_of(large, new(sources=["suffix", "recycled"]), 150).accepted.total()
    monkeypatch.setattr(copy_keeper, "MIN_BYTES", 10**6)
    assert stats_of(large, new(), 150).accepted.total()
    assert copy_of(large) is None


def test_without_the_fused_decoder_it_is_left_out_with_a_word(inputs):
    stats = tiny.assert_same(tiny.shared("gpt2"), inputs, new(sources=ALL), max_new_tokens=100)[
        1
    ].last_stats
    assert not stats.drafter_passes and any('"self"' in advice for advice in stats.advice)


@pytest.mark.parametrize("cause", ["free", "allocation"])
def test_it_is_not_made_without_room(large, monkeypatch, cause):
    def fail(*_, **__):
        raise MemoryError

    if cause == "free":
        monkeypatch.setattr(memory, "free_bytes", lambda _: memory.mapped_bytes() // 2)
    else:
        monkeypatch.setattr(quantized, "QuantizedCopy", fail)
    stats = stats_of(large, new(sources=ALL), 30)
    assert copy_of(large) is None and copy_keeper.NO_MEMORY in stats.advice


def test_it_gives_way_even_between_two_of_its_passes(large, monkeypatch):
    stats_of(large, new(sources=ALL), 5)
    prepare, calls = SelfDrafter.prepare, []

    def squeezed(self):
        is_ready = prepare(self)
        calls.append(is_ready)
        if len(calls) == 6:
            assert memory.give_back()
        return is_ready

    monkeypatch.setattr(SelfDrafter, "prepare", squeezed)
    assert stats_of(large, new(), 40).drafter_passes == 5
    assert copy_of(large) is None


def test_it_follows_the_weights(large):
    generator = new(sources=["self"])
    stats_of(large, generator, 10)
    for weight, other in zip(large.parameters(), tiny.build(seed=1).parameters(), strict=True):
        weight.data.copy_(other)
    assert stats_of(large, generator, 40).target_passes < 22


def test_it_goes_with_the_model():
    model, generator = tiny.build(), new(sources=ALL)
    stats_of(model, generator, 10)
    copy = weakref.ref(copy_of(model))
    del model
    gc.collect()
    assert copy() is None


def test_threads_share_one_copy(large):
    generator = new(sources=ALL)

    def run(seed):
        return stats_of(large, generator, 30, seed).accepted["self"], copy_of(large)

    with ThreadPoolExecutor(4) as pool:
        counts, copies = zip(*pool.map(run, range(12)), strict=True)
    assert all(counts) and len(set(copies)) == 1


def test_a_saved_generator_remembers_whether_it_was_named(tmp_path, model):
    for sources, drafts in (None, False), (ALL, True):
        new(sources=sources).save_pretrained(tmp_path)
        loaded = HybridCandidateGenerator.from_pretrained(tmp_path)
        assert ("self" in stats_of(model, loaded, 20).accepted) == drafts
