"""Unmerged LoRA in the fused decoder. The oracle is PEFT's own forward in float32."""

import copy

import peft
import peft.helpers
import pytest
import torch

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.backends.cpu import quantized
from hf_hybrid_spec.backends.cpu.decoder import FusedDecoder
from tests import tiny
from tests.backends.cpu import families
from tests.backends.cpu.schemes import quantize, repacked_forward  # noqa: F401
from tests.backends.cpu.test_formats import WIDE
from tests.backends.cpu.test_fused_decoder import chain, fuse, plain, text

INPUTS = {**tiny.prompts(40), "max_new_tokens": 24}


def config(**changes):
    options = {"target_modules": "all-linear", "init_lora_weights": False, "lora_alpha": 4}
    return peft.LoraConfig(task_type="CAUSAL_LM", **options | changes)


def adapted(model, name="one", **changes):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(**changes), name).eval()


def assert_follows(model, oracle, generator=None):
    """Returns the tokens. One `generator` for several calls would show any stale keys."""
    expected = oracle.generate(**INPUTS)
    generator = generator or HybridCandidateGenerator(cost=tiny.FLAT)
    generator.history.warm(expected.tolist() * 8)
    assert model.generate(**INPUTS, candidate_generator=generator).equal(expected)
    tiny.assert_speculated(generator, 24)
    assert generator.last_stats.runner == "fused", generator.last_stats.advice
    return tuple(expected[0].tolist())


@pytest.mark.parametrize("is_widened", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_adapters_in_float32_or_in_the_models_dtype(dtype, is_widened):
    lora = config(use_rslora=True, rank_pattern={"q_proj": 3}, lora_dropout=0.1)
    model = peft.get_peft_model(tiny.build().to(dtype), lora, autocast_adapter_dtype=is_widened)
    assert_follows(model.eval(), copy.deepcopy(model).float())


@pytest.mark.usefixtures("repacked_forward")
@pytest.mark.parametrize("scheme", ["nf4 nested", "nf4 repacked", "bnb 8-bit", "quanto int4"])
def test_on_a_quantized_base(scheme):
    base = tiny.build(**WIDE).bfloat16()
    oracle = adapted(quantize(base, scheme))
    base.is_loaded_in_4bit, base.is_loaded_in_8bit = "nf4" in scheme, "8-bit" in scheme
    model = adapted(base)
    weights = {name: weight for name, weight in model.named_parameters() if "lora_" in name}
    assert not oracle.load_state_dict(weights, strict=False).unexpected_keys
    assert_follows(model, oracle)


@pytest.mark.parametrize("family", ["phi3", "lfm2", "qwen3_next", "gemma4_text"])
def test_on_joined_and_unusual_projections(family):
    base = families.build(family)
    names = [name for name, module in base.named_modules() if type(module) is torch.nn.Linear]
    model = adapted(base, target_modules=names)
    decoder = fuse(base)
    assert decoder.matches(base)
    got, expected = decoder.forward([chain(decoder.new_cache(), text(9))])[0], plain(model, text(9))
    torch.testing.assert_close(got, expected.logits[0], rtol=0, atol=2e-3)


def test_nothing_is_stale_after_any_change():
    model, generator, seen = adapted(tiny.build()), HybridCandidateGenerator(cost=tiny.FLAT), []

    def check():
        seen.append(assert_follows(model, model, generator))

    check()
    model.add_adapter("two", config(r=3, target_modules=["v_proj", "lm_head"]))
    model.set_adapter("two")
    check()
    model.base_model.set_adapter(["one", "two"])
    check()
    model.set_adapter("one")
    with peft.helpers.rescale_adapter_scale(model, 3.0):
        check()
    with model.disable_adapter():
        check()
    optimizer = torch.optim.SGD(
        [weight for weight in model.parameters() if weight.requires_grad], lr=1.0
    )
    model.train()(INPUTS["input_ids"], labels=INPUTS["input_ids"]).loss.backward()
    optimizer.step()
    model.eval()
    check()
    assert len(set(seen)) == 6
    model.merge_adapter()
    check()
    assert seen[-1] == seen[-2]
    with model.disable_adapter():  # we run first here, so it is we who must unmerge
        output = model.generate(**INPUTS, candidate_generator=generator)
    assert (tuple(output[0].tolist()), generator.last_stats.runner) == (seen[4], "fused")
    check()
    assert seen[-1] == seen[5]


def test_an_adapter_that_transformers_itself_holds():
    model = tiny.build()
    before = assert_follows(model, model)
    model.add_adapter(config())
    assert assert_follows(model, model) != before
    model.disable_adapters()
    assert assert_follows(model, model) == before


def test_modules_that_an_adapter_saves_whole():
    model = adapted(tiny.build(), modules_to_save=["lm_head", "embed_tokens", "model.norm"])
    for name, weight in model.named_parameters():
        weight.data += 0.1 * torch.randn_like(weight) * ("modules_to_save" in name)
    tuned = assert_follows(model, model)
    with model.disable_adapter():
        assert assert_follows(model, model) == assert_follows(tiny.shared(), tiny.shared()) != tuned


def test_the_4_bit_copy_drafts_with_the_adapters():
    model = adapted(families.build(initializer_range=0.06), target_modules=["up_proj", "lm_head"])
    decoder = fuse(model.get_base_model())
    copied, feeds = (
        quantized.QuantizedCopy(decoder, text(40)),
        [chain(decoder.new_cache(), text(9))],
    )
    exact, got = decoder.forward(feeds)[0], decoder.run(copied.program(decoder), feeds)[0]
    with model.disable_adapter():
        without = plain(model, text(9)).logits[0]
    assert 0 < (got - exact).norm() < 0.5 * (without - exact).norm()


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (config(use_dora=True), "DoRA"),
        (config(lora_bias=True, init_lora_weights=True), "variant of LoRA"),
        (config(target_modules=["embed_tokens"]), "lora.layer.Embedding"),
        (peft.IA3Config(task_type="CAUSAL_LM", init_ia3_weights=False), "peft.tuners.ia3"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_other_adapters_run_their_own_forward(other, reason, inputs):
    model = peft.get_peft_model(tiny.build(), other).eval()
    stats = tiny.assert_same(model, inputs)[1].last_stats
    assert stats.runner == "trees" and reason in stats.advice[0]


def test_an_active_dropout_or_a_hook_in_an_adapter_is_respected():
    base = adapted(tiny.build(), lora_dropout=0.5).get_base_model()
    layer = base.model.layers[0].mlp.up_proj
    with layer.lora_B["one"].register_forward_hook(print):
        assert "hook" in FusedDecoder.of(base)
    layer.lora_dropout.train()
    assert "training" in FusedDecoder.of(base)
