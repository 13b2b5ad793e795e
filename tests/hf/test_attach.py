"""Generators that the call does not bring, and the statistics of calls that others make."""

import copy
import gc
import json
import pickle
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Thread

import peft
import pytest
import torch
import transformers
from transformers import GenerationConfig, TextIteratorStreamer

import hf_hybrid_spec
from hf_hybrid_spec import FallbackWarning, HybridCandidateGenerator, attach, detach
from tests import tiny


@pytest.fixture
def model():
    return tiny.build()


@pytest.fixture
def call(inputs):
    return {**inputs, "max_new_tokens": 30}


@pytest.fixture
def plain(model, call):
    return model.generate(**call)


@pytest.fixture
def generator(model, plain):
    return attach(model, tiny.primed(plain))


def test_calls_speculate_from_attach_to_detach(model, call, plain, generator):
    assert attach(model) is generator
    assert model.generate(**call).equal(plain)
    tiny.assert_speculated(generator, 30)
    assert hf_hybrid_spec.generate(model, **call).equal(plain)
    assert generator.total_stats.calls == 2
    detach(model), detach(model)
    with tiny.counting(model) as passes:
        model.generate(**call)
    assert len(passes) == 30 and generator.total_stats.calls == 2
    assert attach(model) is not generator


@pytest.mark.parametrize("way", ["candidate_generator", "assistant_model", "generation_config"])
def test_a_calls_own_generator_wins(model, inputs, plain, generator, way):
    passed = tiny.primed(plain)
    options = {way: passed, "max_new_tokens": 30}
    if way == "generation_config":
        options = {way: GenerationConfig(max_new_tokens=30, candidate_generator=passed)}
    assert model.generate(**inputs, **options).equal(plain)
    tiny.assert_speculated(passed, 30)
    assert model.generate(**inputs, max_new_tokens=30, candidate_generator=None).equal(plain)
    assert generator.total_stats.calls == 0


def test_the_model_saves_copies_and_is_freed_as_before(call, tmp_path):
    model = tiny.build()
    plain, names = model.generate(**call), set(vars(model))
    generator = attach(model, tiny.primed(plain))
    model.generate(**call)
    tiny.assert_speculated(generator, 30)
    assert set(vars(model)) == names
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for twin in loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert twin.generate(**call).equal(plain)
    assert generator.total_stats.calls == 1
    references = weakref.ref(model), weakref.ref(generator)
    del model, generator
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_generator_on_the_models_generation_config(model, call, plain, tmp_path):
    model.generation_config.candidate_generator = generator = tiny.primed(plain)
    assert model.generate(**call).equal(plain)
    tiny.assert_speculated(generator, 30)
    assert "candidate_generator" not in repr(model.generation_config)
    model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "generation_config.json").read_text())
    assert "candidate_generator" not in saved and saved["bos_token_id"] == 1


@pytest.mark.parametrize("attached_first", [False, True])
def test_through_peft(model, call, attached_first):
    generator = HybridCandidateGenerator(cost=tiny.FLAT)
    if attached_first:
        attach(model, generator)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    adapted = peft.get_peft_model(model, lora).eval()
    if not attached_first:
        attach(adapted, generator)
    generator.history.warm(plain := adapted.generate(**call, candidate_generator=None))
    assert adapted.generate(**call).equal(plain)
    tiny.assert_speculated(generator, 30)
    detach(adapted)
    adapted.generate(**call)
    assert generator.total_stats.calls == 1


def test_through_a_pipeline_that_was_made_before(model):
    pipe = transformers.pipeline("text-generation", model, tokenizer=tiny.tokenizer(), device="cpu")
    expected = pipe("a prompt", max_new_tokens=25, do_sample=False)
    generator = attach(pipe.model, HybridCandidateGenerator(tiny.imitator(model), cost=tiny.FLAT))
    assert pipe("a prompt", max_new_tokens=25, do_sample=False) == expected
    tiny.assert_speculated(generator, 25)
    with pytest.raises(TypeError, match=r"not a TextGenerationPipeline. Pass its `.model`"):
        attach(pipe)
    with pytest.raises(TypeError, match="`generator` must be an instance of CandidateGenerator"):
        attach(model, model)


def test_generate_batch_is_one_call(model, inputs, plain, generator):
    outputs = model.generate_batch(inputs["input_ids"].tolist() * 3, max_new_tokens=30)
    assert [output.generated_tokens for output in outputs.values()] == [plain[0, 9:].tolist()] * 3
    total = generator.total_stats
    assert (total.calls, total.new_tokens, total.fallbacks) == (1, 90, {})
    tiny.assert_speculated(generator, 30)


def test_an_attached_model_may_be_transformers_own_assistant(model, call, plain, generator):
    assert copy.deepcopy(model).generate(**call, assistant_model=model).equal(plain)
    assert generator.total_stats.calls == 0


def test_total_stats_sum_all_threads_and_each_reason_warns_once(model, call, generator):
    def run(options):
        model.generate(**call, **options)
        return generator.last_stats

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        each = [run({"num_beams": 2}), run({"use_cache": False})]
        with ThreadPoolExecutor(3) as pool:
            each += pool.map(run, [{}, {"num_beams": 2}, {}] * 2)
    assert sum(warning.category is FallbackWarning for warning in caught) == 2
    total = generator.total_stats
    assert (total.calls, total.new_tokens) == (8, 8 * 30)
    assert total.fallbacks == {each[0].fallback_reason: 3, each[1].fallback_reason: 1}
    assert each[1].target_passes == 30
    assert total.target_passes == sum(stats.target_passes for stats in each)
    assert total.accepted.total() == sum(stats.accepted.total() for stats in each) > 0
    assert each[0].fallback_reason in str(total)
    with pytest.warns(FallbackWarning):  # a call that asks for it is always told
        model.generate(**call, num_beams=2, candidate_generator=generator)


def test_last_stats_after_reading_a_stream_from_another_thread(model, call, generator):
    model.generate(**call)
    for length in 12, 7:
        streamer = TextIteratorStreamer(tiny.tokenizer())
        options = call | {"max_new_tokens": length, "streamer": streamer}
        (thread := Thread(target=model.generate, kwargs=options)).start()
        list(streamer)
        assert generator.last_stats.new_tokens == length
        thread.join()
    model.generate(**call)
    assert generator.last_stats.new_tokens == 30
    assert generator.total_stats.new_tokens == 30 + 12 + 7 + 30


def test_a_stream_that_overlaps_a_call_does_not_replace_its_stats(model, call, generator):
    def stream_meanwhile(ids, scores):
        if ids.shape[1] == 9:
            options = call | {
                "max_new_tokens": 5,
                "streamer": TextIteratorStreamer(tiny.tokenizer()),
            }
            (thread := Thread(target=other.generate, kwargs=options)).start()
            thread.join()
        return scores

    attach(other := tiny.build(), generator)
    model.generate(**call, logits_processor=[stream_meanwhile])
    assert (generator.last_stats.new_tokens, generator.total_stats.new_tokens) == (30, 35)


@pytest.mark.parametrize("way", ["attach", "candidate_generator", "assistant_model", "config"])
def test_a_models_own_generate_is_one_call_however_many_it_makes(inputs, way):
    class Segments(transformers.LlamaForCausalLM):
        def generate(self, input_ids, attention_mask, **kwargs):
            for _ in range(3):
                input_ids = super().generate(input_ids, max_new_tokens=10, **kwargs)
            return input_ids

    torch.manual_seed(0)
    model = Segments(tiny.shared().config).eval()
    generator = tiny.primed(plain := model.generate(**inputs))
    if way == "attach":
        attach(model, generator)
    elif way == "config":
        model.generation_config.candidate_generator = generator
    else:
        inputs[way] = generator
    assert model.generate(**inputs).equal(plain)
    tiny.assert_speculated(generator, 30)
    for stats in generator.last_stats, generator.total_stats:
        assert stats.new_tokens == 30 == stats.target_passes + stats.accepted.total()
        assert stats.calls == 1


@pytest.mark.parametrize("installed", [True, False])
def test_the_function_too_decodes_plainly_for_none(inputs, installed):
    generator = hf_hybrid_spec.attach(model := tiny.build())
    try:
        (hf_hybrid_spec.install if installed else hf_hybrid_spec.uninstall)()
        plain = hf_hybrid_spec.generate(model, **inputs, max_new_tokens=5, candidate_generator=None)
        assert generator.total_stats.calls == 0
        assert hf_hybrid_spec.generate(model, **inputs, max_new_tokens=5).equal(plain)
        assert generator.total_stats.calls == 1
    finally:
        hf_hybrid_spec.install()
