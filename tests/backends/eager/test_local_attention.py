"""Trees over shared keys and values, chunked attention and flash attention."""

import pytest
import torch
import transformers
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_hybrid_spec.target import provenance
from tests import tiny

SIZES = {"vocab_size": tiny.VOCAB, "hidden_size": 32, "intermediate_size": 48, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
SIZES |= {"eos_token_id": None, "pad_token_id": 0, "tie_word_embeddings": False}
KINDS = {
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 6,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 4,
        "vocab_size_per_layer_input": tiny.VOCAB,
    },
    "llama4_text": {
        "num_hidden_layers": 2,
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 7,
        "intermediate_size_mlp": 48,
        "num_local_experts": 2,
    },
}


def build(name, attention="sdpa", **changes):
    config = transformers.AutoConfig.for_model(name, **SIZES | KINDS[name] | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.eval()


def runner_of(model, inputs, **settings):
    """After checking the tokens, and the logits, which show more."""
    plain, generator = tiny.assert_same(model, inputs)
    options = {"max_new_tokens": 30, "return_dict_in_generate": True, "output_logits": True}
    ours = model.generate(**inputs, **options, candidate_generator=tiny.primed(plain, **settings))
    expected = model.generate(**inputs, **options)
    torch.testing.assert_close(ours.logits, expected.logits, atol=5e-4, rtol=0)
    more = {"max_new_tokens": 4, "input_ids": plain}
    more["attention_mask"] = torch.nn.functional.pad(inputs["attention_mask"], (0, 30), value=1)
    texts = [
        model.generate(**more, **{tiny.CACHE: output[tiny.CACHE]}) for output in (ours, expected)
    ]
    assert texts[0].equal(texts[1]), "the cache that comes back can be used"
    return generator.last_stats.runner


@pytest.mark.parametrize(("attention", "lengths"), [("eager", (5,)), ("sdpa", (9, 4, 13))])
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.usefixtures("own_forward")
def test_they_verify_trees(name, attention, lengths):
    assert runner_of(build(name, attention), tiny.prompts(*lengths)) == "trees"


def test_plain_steps_keep_each_rows_own_chunks():
    assert runner_of(build("llama4_text"), tiny.prompts(9, 13), max_draft_tokens=0) == "trees"


@pytest.mark.parametrize(("lengths", "runner"), [((9,), "trees"), ((9, 4), "chains")])
def test_llama_4_scales_each_node_by_its_own_column(lengths, runner):
    model = build("llama4_text", floor_scale=4, attn_scale=1.0)
    assert runner_of(model, tiny.prompts(*lengths)) == runner


@pytest.mark.parametrize(("softcap", "runner"), [(None, "trees"), (2.0, "chains")])
def test_flash_attention_leaves_trees_to_sdpa_where_that_computes_the_same(
    softcap, runner, monkeypatch, inputs, own_forward
):
    def flash(module, query, keys, values, mask, scaling, softcap=None, **_):
        assert mask is None or mask.ndim == 2
        keys, values = (heads.repeat_interleave(2, 1) for heads in (keys, values))
        scores = query @ keys.mT * scaling
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        later = torch.ones_like(scores, dtype=torch.bool).triu(keys.shape[2] - query.shape[2] + 1)
        return (scores.masked_fill(later, -torch.inf).softmax(3) @ values).transpose(1, 2), None

    monkeypatch.setattr(provenance, "TRUSTED", {*provenance.TRUSTED, "tests"})  # it is a stand-in
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "flash_attention_2", flash)
    model = tiny.build()
    if softcap:  # early releases let Gemma 2 run on sdpa, which ignores the cap
        config = transformers.Gemma2Config(**SIZES, num_hidden_layers=2, attn_logit_softcapping=2.0)
        model = transformers.Gemma2ForCausalLM(config).eval()
        model._supports_sdpa = True
    model.config._attn_implementation = "flash_attention_2"
    assert runner_of(model, inputs) == runner
    assert ALL_ATTENTION_FUNCTIONS["flash_attention_2"] is flash


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.usefixtures("own_forward")
def test_a_next_turn_goes_on_from_the_prefix_cache(name):
    model = build(name)
    first, generator = tiny.assert_same(model, tiny.prompts(40))
    turn = torch.cat([first, first[:, :5]], 1)
    inputs = {"input_ids": turn, "attention_mask": torch.ones_like(turn)}
    generator.history.warm(model.generate(**inputs, max_new_tokens=30).tolist())
    tiny.assert_same(model, inputs, generator)
    assert (generator.last_stats.reused_tokens, generator.last_stats.runner) == (69, "trees")
