"""Padding, wrong guesses and global state must not reach a real row."""

import warnings

import pytest
import torch
import transformers

from hf_hybrid_spec import FallbackWarning, HybridCandidateGenerator
from hf_hybrid_spec.backends import probe
from hf_hybrid_spec.target.model import CausalLM
from tests import tiny

WIDE = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.1}


@pytest.mark.parametrize("name", ["llama", "mixtral", "lfm2"])
@pytest.mark.parametrize("guessed", [False, True])
@pytest.mark.usefixtures("either_runner")
def test_a_token_that_embeds_as_nan(name, guessed):
    model, inputs = tiny.build(name, **WIDE), tiny.prompts(9, 9, 9)
    model.get_input_embeddings().weight.data[0] = torch.nan
    options = {"suppress_tokens": [0]}
    plain = model.generate(**inputs, **options, max_new_tokens=30)
    generator = tiny.primed(plain[: 3 if name == "lfm2" else 1], max_draft_tokens=8)
    if guessed:
        generator.history.warm([[*plain[0, :20].tolist(), 0, 0]] * 3)
    tiny.assert_same(model, inputs, generator, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_default_dtype_does_not_change_what_a_seed_gives(model, batch, dtype, request):
    def sample():
        generator = HybridCandidateGenerator(tiny.shared(), cost=tiny.FLAT)
        torch.manual_seed(0)
        options = {"do_sample": True, "top_k": 5, "max_new_tokens": 30}
        tokens = model.generate(**batch, **options, candidate_generator=generator)
        tiny.assert_speculated(generator, 30)
        return tokens

    expected = sample()
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(dtype)
    assert sample().equal(expected)


def test_the_probe_leaves_the_random_stream_alone(inputs):
    model, outputs = tiny.build("gpt2").train(), []
    for options in {}, {"candidate_generator": HybridCandidateGenerator()}:
        torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FallbackWarning)
            outputs.append(model.generate(**inputs, **options, max_new_tokens=20, do_sample=True))
    assert outputs[0].equal(outputs[1])


def test_a_model_that_numbers_positions_by_column(batch):
    class ByColumn(transformers.GPT2LMHeadModel):
        def prepare_inputs_for_generation(self, input_ids, **kwargs):
            inputs = super().prepare_inputs_for_generation(input_ids, **kwargs)
            return inputs | {"position_ids": None}

    torch.manual_seed(0)
    tiny.assert_same(ByColumn(tiny.build("gpt2").config).eval(), batch)


@pytest.mark.parametrize("seed", range(12))
def test_a_mixture_of_experts_in_bfloat16_is_not_refused(seed, batch):
    sizes = {"num_local_experts": 32, "num_hidden_layers": 4, "intermediate_size": 16}
    model = tiny.build("mixtral", seed=seed, **sizes).bfloat16()
    generator = HybridCandidateGenerator()
    model.generate(**batch, max_new_tokens=2, candidate_generator=generator)
    assert generator.last_stats.fallback_reason is None


def test_top_k_attention_speculates_only_while_it_keeps_everything(inputs):
    model = tiny.build("doge", keep_window_size=40)
    _, generator = tiny.assert_same(model, inputs)
    tiny.assert_same(model, inputs, generator, max_new_tokens=60)
    assert set(generator.last_stats.pass_widths[-28:]) == {1}
    options = {**tiny.prompts(45), "max_new_tokens": 10}
    with pytest.warns(FallbackWarning, match="past 40 tokens its top-k attention"):
        ours = model.generate(**options, candidate_generator=generator)
    assert ours.equal(model.generate(**options))


@pytest.mark.parametrize(("noise", "passes"), [(0.2, True), (0.02, False)])
def test_the_probe_allows_as_much_as_the_models_own_rounding(noise, passes, monkeypatch):
    monkeypatch.setattr(probe, "_ROUNDING", noise)

    def a_little_off(model, prompts, start, tokens):
        logits = probe._plain_steps(model, prompts, start.cache, tokens)
        return logits + 0.2 * logits.std(2, keepdim=True) * torch.randn_like(logits).sign()

    with torch.no_grad():
        assert probe.probe(CausalLM(tiny.build().bfloat16()), a_little_off, False) is passes
