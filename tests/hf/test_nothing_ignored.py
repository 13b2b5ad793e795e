import pickle

import pytest
import torch
import transformers

from hf_hybrid_spec import FallbackWarning, History, HybridCandidateGenerator, capture_traces
from hf_hybrid_spec.drafters.kind import placed
from hf_hybrid_spec.drafters.loading import resolve_drafter
from hf_hybrid_spec.target.model import CausalLM
from tests import tiny


@pytest.mark.parametrize("on_config", [False, True])
def test_num_assistant_tokens_caps_one_call(model, inputs, on_config):
    plain, generator = tiny.assert_same(model, inputs)
    options = {"max_new_tokens": 30, "num_assistant_tokens": 2}
    if on_config:
        options = {"generation_config": transformers.GenerationConfig(**options)}
    assert model.generate(**inputs, **options, candidate_generator=generator).equal(plain)
    assert max(generator.last_stats.pass_widths) == 3
    filled, _ = model._prepare_generation_config(None, max_new_tokens=30)  # as a pipeline does
    model.generate(**inputs, generation_config=filled, candidate_generator=generator)
    assert max(generator.last_stats.pass_widths) > 21


def test_transformers_own_tuning_is_said_to_have_no_effect(model, inputs):
    _, generator = tiny.assert_same(model, inputs)
    options = {"max_new_tokens": 3, "assistant_confidence_threshold": 0.9}
    with pytest.warns(UserWarning, match="`assistant_confidence_threshold` has no effect"):
        model.generate(**inputs, **options, candidate_generator=generator)


def test_a_generator_on_the_generation_config(model, inputs):
    plain = model.generate(**inputs, max_new_tokens=30)
    generator = tiny.primed(plain)
    config = transformers.GenerationConfig(max_new_tokens=30, candidate_generator=generator)
    assert model.generate(**inputs, generation_config=config).equal(plain)
    tiny.assert_speculated(generator, 30)


@pytest.mark.parametrize("keyword", ["candidate_generator", "assistant_model"])
def test_a_model_with_a_generate_of_its_own(inputs, keyword):
    class Own(transformers.LlamaForCausalLM):
        def generate(self, input_ids, attention_mask, loops=False, **kwargs):
            if loops:
                return input_ids.flip(1)
            return super().generate(
                input_ids, attention_mask=attention_mask, max_new_tokens=30, **kwargs
            )

    model = Own(tiny.shared().config).eval()
    plain = model.generate(**inputs)
    given = {keyword: (generator := tiny.primed(plain))}
    assert model.generate(**inputs, **given).equal(plain)
    tiny.assert_speculated(generator, 30)
    config = transformers.GenerationConfig(candidate_generator=generator)
    assert model.generate(**inputs, generation_config=config).equal(plain)
    with pytest.warns(FallbackWarning, match="Own has a decoding loop of its own"):
        assert model.generate(**inputs, loops=True, **given).equal(inputs["input_ids"].flip(1))


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"use_cache": False}])
def test_a_fallback_counts_its_tokens_and_points_at_the_caller(model, batch, options):
    generator = HybridCandidateGenerator()
    with pytest.warns(FallbackWarning) as caught:
        model.generate(**batch, **options, max_new_tokens=8, candidate_generator=generator)
    assert [w.filename for w in caught if w.category is FallbackWarning] == [__file__]
    assert generator.last_stats.new_tokens == 3 * 8


def test_a_drafter_given_by_name_follows_the_target_and_any_other_stays(model_folder):
    target = CausalLM(tiny.shared())
    target.device = torch.device("meta")  # it stands in for a GPU
    drafters = [
        resolve_drafter(source, "assistant_model") for source in (model_folder, tiny.shared())
    ]
    assert [placed(drafter, target).device.type for drafter in drafters] == ["meta", "cpu"]


def test_generators_and_histories_pickle(model, inputs, tmp_path):
    plain = model.generate(**inputs, max_new_tokens=30)
    generator = tiny.primed(plain, assistant_model=tiny.imitator(model), max_draft_tokens=9)
    with capture_traces(generator, tmp_path / "traces.jsonl"):
        tiny.assert_same(model, inputs, generator)
        twin = pickle.loads(pickle.dumps(generator))
    assert twin.last_stats is None and len(twin.history) == len(generator.history)
    tiny.assert_same(model, inputs, twin)
    assert twin.last_stats.accepted["suffix"] and twin.num_drafting_tokens == 9
    history = pickle.loads(pickle.dumps(History(50)))
    history.warm([[1, 2, 3]])
    assert (len(history), history.max_tokens) == (4, 50)
