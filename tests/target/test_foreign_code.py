"""Code that we did not read gets the model's own path, or a fallback that names it."""

import functools
import sys
from unittest import mock

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma3 import modeling_gemma3
from transformers.models.llama import modeling_llama

from hf_hybrid_spec import FallbackWarning, HybridCandidateGenerator
from tests import tiny

LONG = tiny.prompts(40)


def without_rope():
    return mock.patch.object(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))


def with_a_late_window():
    """It hides nothing before the 16th token, so a short probe cannot see it."""
    window = functools.partial(
        modeling_llama.create_causal_mask,
        and_mask_function=lambda row, head, query, key: (key < 4) | (key > query - 16),
    )
    return mock.patch.object(modeling_llama, "create_causal_mask", window)


def with_a_head_ablated():
    stock = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def ablated(*args, **kwargs):
        output, weights = stock(*args, **kwargs)
        return output.index_fill(2, torch.tensor([0]), 0), weights

    return mock.patch.dict(ALL_ATTENTION_FUNCTIONS._global_mapping, sdpa=ablated)


def with_another_norm():
    return mock.patch.object(modeling_gemma3.Gemma3RMSNorm, "_norm", lambda _, x: x.tanh())


def with_pytorchs_attention_scaled():
    stock = torch.nn.functional.scaled_dot_product_attention

    @functools.wraps(stock)
    def sharper(query, *args, **kwargs):
        return stock(3 * query, *args, **kwargs)

    return mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", sharper)


def with_a_stock_function_in_the_wrong_place():
    return mock.patch.object(modeling_llama, "rotate_half", torch.neg)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("first_call", ["before", "after"])
@pytest.mark.parametrize(
    ("name", "patch"),
    [
        ("llama", without_rope),
        ("llama", with_a_late_window),
        ("llama", with_a_head_ablated),
        ("llama", with_pytorchs_attention_scaled),
        ("llama", with_a_stock_function_in_the_wrong_place),
        ("gemma3_text", with_another_norm),
    ],
)
def test_a_replaced_function_runs(name, patch, first_call, fast):
    model = tiny.build(name)
    generator = HybridCandidateGenerator(cost=tiny.FLAT, fast_linear=fast, trust_custom_code=True)
    stock = model.generate(**LONG, max_new_tokens=30)
    generator.history.warm(stock.tolist())
    if first_call == "before":
        tiny.assert_same(model, LONG, generator)
    with patch():
        with pytest.warns(FallbackWarning, match="is custom code"):
            patched = model.generate(**LONG, max_new_tokens=30, assistant_model=tiny.primed(stock))
        assert patched.equal(model.generate(**LONG, max_new_tokens=30))
        generator.history.warm(patched.tolist())
        assert not tiny.assert_same(model, LONG, generator)[0].equal(stock)
        assert (generator.last_stats.runner, generator.last_stats.reused_tokens) == ("chains", 0)
    tiny.assert_same(model, LONG, generator)
    assert generator.last_stats.runner == ("fused" if fast else "trees")


def halve_positions(inputs):
    inputs["position_ids"] = inputs["position_ids"] // 2


def keep_a_window(inputs):
    length = int(inputs["position_ids"][0, -1]) + 1
    inputs["attention_mask"] = torch.ones(1, length).long()
    inputs["attention_mask"][:, 4:-16] = 0


@pytest.mark.parametrize("edit", [halve_positions, keep_a_window])
def test_step_inputs_of_the_users_own_fall_back(edit):
    class Edited(transformers.LlamaForCausalLM):
        @functools.wraps(transformers.LlamaForCausalLM.prepare_inputs_for_generation)
        def prepare_inputs_for_generation(self, *args, **kwargs):
            inputs = super().prepare_inputs_for_generation(*args, **kwargs)
            edit(inputs)
            return inputs

    model = tiny.build()
    stock, model.__class__ = model.generate(**LONG, max_new_tokens=20), Edited
    plain = model.generate(**LONG, max_new_tokens=20)
    with pytest.warns(FallbackWarning, match="`prepare_inputs_for_generation`"):
        ours = model.generate(**LONG, max_new_tokens=20, candidate_generator=tiny.primed(plain))
    assert ours.equal(plain) and not ours.equal(stock)
    with pytest.warns(FallbackWarning, match="`prepare_inputs_for_generation`"):
        (answer,) = model.generate_batch(
            LONG["input_ids"].tolist(),
            GenerationConfig(max_new_tokens=20),
            candidate_generator=tiny.primed(plain),
        ).values()
    assert answer.generated_tokens == plain[0, 40:].tolist()


@pytest.mark.parametrize("name", ["_sample", "_update_model_kwargs_for_generation"])
def test_a_loop_of_the_users_own_falls_back(name, inputs):
    model, stock = tiny.build(), getattr(transformers.LlamaForCausalLM, name)
    override = functools.wraps(stock)(lambda *args, **kwargs: stock(*args, **kwargs))
    model.__class__ = type("Own", (type(model),), {name: override})
    with pytest.warns(FallbackWarning, match=f"`{name}`"):
        model.generate(**inputs, max_new_tokens=3, candidate_generator=HybridCandidateGenerator())


def test_harmless_additions_stay_fast():
    class WithAMethod(transformers.LlamaForCausalLM):
        def describe(self):
            return "a model"

        def save_pretrained(self, folder):
            raise NotImplementedError

    model = tiny.build()
    model.__class__, model.tokenizer, model.notes = WithAMethod, tiny.tokenizer(), object()
    _, generator = tiny.assert_same(model, LONG)
    tiny.assert_same(model, LONG, generator)
    assert (generator.last_stats.runner, generator.last_stats.reused_tokens) == ("fused", 39)
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")).eval()
    for _ in range(2):
        tiny.assert_same(adapted, LONG, generator)
    assert (generator.last_stats.runner, generator.last_stats.reused_tokens) == ("fused", 39)


REMOTE = """
import torch
from transformers import LlamaForCausalLM

WINDOW, SCALE = {window}, 1.0


class Remote(LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, position_ids=None, **inputs):
        if WINDOW and (attention_mask is None or attention_mask.ndim == 2):
            keys = torch.arange(int(position_ids.max()) + 1)
            back = position_ids[:, None, :, None] - keys
            attention_mask = torch.where((back >= 0) & (back < WINDOW), 0.0, -1e30)
        inputs["inputs_embeds"] = SCALE * self.model.embed_tokens(input_ids)
        return super().forward(attention_mask=attention_mask, position_ids=position_ids, **inputs)
"""


@pytest.fixture
def remote(tmp_path, monkeypatch):
    def load(window):
        folder, model = tmp_path / f"remote_{tmp_path.name}", tiny.build()
        model.config.auto_map = {"AutoModelForCausalLM": "modeling_remote.Remote"}
        model.save_pretrained(folder)
        (folder / "modeling_remote.py").write_text(REMOTE.format(window=window))
        return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)

    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield load
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


@pytest.mark.parametrize(("window", "runner"), [(0, "trees"), (16, "chains"), (60, "chains")])
def test_remote_code_is_probed_at_the_calls_length(remote, window, runner):
    _, generator = tiny.assert_same(remote(window), LONG)
    assert generator.last_stats.runner == runner


@pytest.mark.parametrize("budget", [1, 30])
def test_a_change_that_no_key_holds_is_caught_by_running_reused_tokens_again(remote, budget):
    model, generator = remote(0), HybridCandidateGenerator(cost=tiny.FLAT)
    options = {**LONG, "max_new_tokens": budget, "output_logits": True}
    options["return_dict_in_generate"], reused = True, []
    for scale in 1.0, 1.0, 1.1, 1.1:
        sys.modules[type(model).__module__].SCALE = scale
        ours = model.generate(**options, candidate_generator=generator)
        torch.testing.assert_close(ours.logits, model.generate(**options).logits, atol=3e-4, rtol=0)
        reused.append(generator.last_stats.reused_tokens)
    assert reused == [0, 39, 0, 39]
