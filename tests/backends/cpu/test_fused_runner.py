"""generate() on the fused CPU runner."""

import copy
import logging

import pytest
import torch
from transformers import DynamicCache

from hf_hybrid_spec import ModelCandidateGenerator
from hf_hybrid_spec.target import notices
from tests import tiny
from tests.drafters.eagle3 import heads
from tests.drafters.eagle3.test_drafting import assert_recomputed, said  # noqa: F401
from tests.hf.test_caches import states

FAMILIES = ["llama", "qwen3", "mistral", "gemma3_text"]


@pytest.mark.parametrize("lengths", [(9,), (9, 4, 13)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_of_any_dtype_gives_the_tokens_of_its_float32_copy(name, dtype, lengths):
    model, inputs = tiny.build(name).to(dtype), tiny.prompts(*lengths)
    options = {"max_new_tokens": 60, "return_dict_in_generate": True, "prefill_chunk_size": 5}
    plain = copy.deepcopy(model).float().generate(**inputs, **options)
    generator = tiny.primed(plain.sequences)
    ours = model.generate(**inputs, **options, candidate_generator=generator)
    assert ours.sequences.equal(plain.sequences)
    tiny.assert_speculated(generator, 60)
    assert generator.last_stats.runner == "fused"
    got, expected = states(ours[tiny.CACHE]), states(plain[tiny.CACHE])
    assert [(t.dtype, t.shape) for t in got] == [(dtype, t.shape) for t in expected]
    if len(lengths) == 1:
        torch.testing.assert_close(got, [t.to(dtype) for t in expected], atol=2e-2, rtol=1e-2)


@pytest.mark.parametrize("name", FAMILIES)
def test_it_goes_on_from_a_users_cache(name):
    model, inputs = tiny.shared(name), tiny.prompts(20, 14)
    plain, cache = model.generate(**inputs, max_new_tokens=30), DynamicCache(config=model.config)
    first = {name: value[:, :15] for name, value in inputs.items()}
    model.generate(**first, max_new_tokens=1, **{tiny.CACHE: cache})
    given = {tiny.CACHE: cache, "candidate_generator": (generator := tiny.primed(plain))}
    assert model.generate(**inputs, max_new_tokens=30, **given).equal(plain)
    tiny.assert_speculated(generator, 30)
    assert (generator.last_stats.runner, cache.get_seq_length()) == ("fused", 49)


def test_as_a_drafter_it_predicts_itself(batch):
    model = tiny.shared()
    generator = ModelCandidateGenerator(model, policy="score", cost=tiny.FLAT)
    tiny.assert_same(model, batch, generator, max_new_tokens=31)
    assert generator.last_stats.accepted == generator.last_stats.drafted


def test_a_head_reads_its_hidden_states(said):  # noqa: F811
    model, head = heads.target(), heads.head(layer_ids=[0, 3, 7])
    generator = ModelCandidateGenerator(head, cost=tiny.FLAT)
    tiny.assert_same(model, tiny.prompts(9, 1, 13, vocab=heads.VOCAB), generator)
    assert generator.last_stats.runner == "fused"
    assert_recomputed(model, head, said)


def test_the_models_own_forward_runs_where_it_steps_aside(inputs):
    model = tiny.build()
    plain = model.generate(**inputs, max_new_tokens=30)

    def runner(model, **options):
        return tiny.assert_same(model, inputs, tiny.primed(plain, **options))[1].last_stats.runner

    assert (runner(model), runner(model, fast_linear=False)) == ("fused", "trees")
    with model.model.layers[1].mlp.register_forward_hook(lambda *_: None):
        assert runner(model, trust_custom_code=True) == "chains"
    assert runner(model) == "fused"


def test_one_notice_says_where_reduced_precision_can_flip_a_tie(inputs, caplog, monkeypatch):
    monkeypatch.setattr(notices, "_logged", set())
    model, counts = tiny.build().bfloat16(), []
    for fast in True, False, False:
        with caplog.at_level(logging.WARNING, "hf_hybrid_spec"):
            generator = tiny.primed(inputs["input_ids"], fast_linear=fast)
            model.generate(**inputs, max_new_tokens=3, candidate_generator=generator)
        counts.append(caplog.text.count("almost equally likely"))
    assert counts == [0, 1, 1]


def test_one_notice_says_that_a_16_bit_model_gives_float32s_tokens(inputs, caplog, monkeypatch):
    monkeypatch.setattr(notices, "_logged", set())
    counts = []
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        with caplog.at_level(logging.WARNING, "hf_hybrid_spec"):
            generator = tiny.primed(inputs["input_ids"])
            tiny.build().to(dtype).generate(**inputs, max_new_tokens=3, assistant_model=generator)
        counts.append(caplog.text.count("model.float()"))
    assert counts == [0, 1, 1]
