"""Calls that reach a length at which the model changes what it computes."""

import copy

import pytest
import torch
import transformers

from hf_hybrid_spec import FallbackWarning
from tests import tiny

LIMIT = 24
LONG = {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 100.0}
LONG |= {"rope_type": "longrope", "original_max_position_embeddings": LIMIT}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}


def phi3():
    """It drops its cache at the switch, and runs the whole text again."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.Phi3Config(
        **sizes,
        **{"num_attention_heads": 4, "vocab_size": tiny.VOCAB, "initializer_range": 0.2},
        **{"original_max_position_embeddings": LIMIT, "max_position_embeddings": 200},
        **{"rope_parameters": dict(LONG), "pad_token_id": 0, "eos_token_id": None},
    )
    torch.manual_seed(0)
    return transformers.Phi3ForCausalLM(config).eval()


def long_llama():
    return tiny.build(max_position_embeddings=200, rope_parameters=dict(LONG))


@pytest.mark.parametrize("lengths", [(9,), (LIMIT - 1,), (LIMIT,), (30,), (9, 15), (30, 9)])
@pytest.mark.parametrize("build", [phi3, long_llama])
def test_longrope_speculates_on_both_sides_of_its_switch(build, lengths):
    model, inputs = build(), tiny.prompts(*lengths)
    ids, cache = torch.ones(1, LIMIT + 1).long(), transformers.DynamicCache(config=model.config)
    step = model.prepare_inputs_for_generation(ids, next_sequence_length=1, **{tiny.CACHE: cache})
    if max(lengths) <= LIMIT and tiny.CACHE not in step and step["input_ids"].shape[1] == 1:
        with pytest.warns(FallbackWarning, match="rescales"):  # this release loses the text there
            ours = model.generate(**inputs, max_new_tokens=30, candidate_generator=tiny.primed(ids))
        assert ours.equal(model.generate(**inputs, max_new_tokens=30))
        return
    _, generator = tiny.assert_same(model, inputs, max_new_tokens=50)
    assert generator.last_stats.target_passes < 25
    options = {"max_new_tokens": 50, "return_dict_in_generate": True, "output_logits": True}
    ours = model.generate(**inputs, **options, candidate_generator=generator)
    expected = model.generate(**inputs, **options)
    torch.testing.assert_close(ours.logits, expected.logits, atol=2e-4, rtol=0)
    for layer, wanted in zip(ours[tiny.CACHE].layers, expected[tiny.CACHE].layers, strict=True):
        real = torch.nn.functional.pad(inputs["attention_mask"], (0, 49), value=1) > 0
        keys = [cached.keys.transpose(1, 2)[real] for cached in (layer, wanted)]
        torch.testing.assert_close(*keys, atol=2e-4, rtol=0)


@pytest.mark.parametrize("build", [phi3, long_llama])
def test_keys_of_one_scaling_never_serve_the_other(build):
    model, ids = build(), tiny.prompts(45)["input_ids"]
    plain = model.generate(ids, max_new_tokens=20)
    generator = tiny.primed(plain)
    for _ in range(3):
        model.generate(ids[:, :20], max_new_tokens=3, candidate_generator=generator)
    assert generator.last_stats.reused_tokens == 19
    assert model.generate(ids, max_new_tokens=20, candidate_generator=generator).equal(plain)
    tiny.assert_speculated(generator, 20)
    assert not generator.last_stats.reused_tokens


@pytest.mark.parametrize("lengths", [(9,), (4, 9)])
def test_dynamic_rope_speculates_up_to_its_limit(lengths):
    model = tiny.build(max_position_embeddings=40, rope_parameters=DYNAMIC)
    _, generator = tiny.assert_same(model, tiny.prompts(*lengths), max_new_tokens=60)
    assert set(generator.last_stats.pass_widths[-25:]) == {1}


def test_past_the_limit_of_dynamic_rope_not_even_a_probe_runs():
    model = tiny.build(max_position_embeddings=40, rope_parameters=DYNAMIC)
    model.generate(**tiny.prompts(70), max_new_tokens=5)  # the model keeps this scaling
    options = {**tiny.prompts(45), "max_new_tokens": 20}
    plain = copy.deepcopy(model).generate(**options)
    with pytest.warns(FallbackWarning, match="rescales its positions past 40"):
        assert model.generate(**options, candidate_generator=tiny.primed(plain)).equal(plain)


def test_prompts_that_share_a_running_batch_stay_within_the_limit():
    model, prompt = long_llama(), tiny.prompts(9)
    plain = model.generate(**prompt, max_new_tokens=30)
    options = {"generation_config": transformers.GenerationConfig(max_new_tokens=30)}
    with pytest.warns(FallbackWarning, match="lower `max_new_tokens`"):
        results = model.generate_batch(
            prompt["input_ids"].tolist(), **options, candidate_generator=tiny.primed(plain)
        )
    assert [result.generated_tokens for result in results.values()] == plain[:, 9:].tolist()
