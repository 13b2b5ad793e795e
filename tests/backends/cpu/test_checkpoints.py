"""Quantized checkpoints as they are published, and as their libraries change them in use."""

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from hf_hybrid_spec import FallbackWarning, HybridCandidateGenerator
from hf_hybrid_spec.backends import use
from tests import tiny
from tests.backends.cpu.test_formats import WIDE


def in_4_bits(model, folder):
    model.bfloat16().save_pretrained(folder)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )


def test_biases_that_a_plain_pass_has_widened_give_the_same_tokens(inputs, tmp_path):
    model = tiny.build(**WIDE, attention_bias=True)
    attention = model.model.layers[0].self_attn
    torch.nn.init.normal_(attention.v_proj.bias)
    model, generator = in_4_bits(model, tmp_path), HybridCandidateGenerator(cost=tiny.FLAT)
    options = {**inputs, "max_new_tokens": 30, "candidate_generator": generator}
    first = model.generate(**options)
    for module in model.modules():  # as bitsandbytes' first pass does, where it does no more
        if getattr(module, "bias", None) is not None:
            module.bias.data = module.bias.data.float()
    assert model.generate(**options).equal(first)
    tiny.assert_speculated(generator, 30)
    model.generate(**inputs, max_new_tokens=1)
    model.generate(**options)
    assert generator.last_stats.runner == "fused"


def test_a_vision_tower_of_a_width_that_the_kernels_cannot_read(inputs, tmp_path):
    text = tiny.build("gemma3_text", **WIDE | {"head_dim": 32}).config
    vision = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    model = in_4_bits(transformers.Gemma3ForConditionalGeneration(config), tmp_path)
    generator = HybridCandidateGenerator()
    model.generate(**inputs, max_new_tokens=4, candidate_generator=generator)
    assert generator.last_stats.runner == "fused"


def packed(model):
    """As compressed-tensors loads one: each `nn.Linear` gets its `weight` in the first pass."""

    def unpack(*_):
        for layer in layers:
            layer.weight = layer._parameters.pop("weight_packed")
        hook.remove()

    layers = [layer for layer in model.modules() if type(layer) is torch.nn.Linear]
    for layer in layers:
        layer.weight_packed = layer._parameters.pop("weight")
    hook = model.register_forward_pre_hook(unpack)
    return model


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_linear_layers_without_a_weight(inputs, name):
    plain = tiny.build(name).generate(**inputs, max_new_tokens=30)
    generator = tiny.primed(plain, trust_custom_code=True, cost=None)
    ours = packed(tiny.build(name)).generate(**inputs, max_new_tokens=30, assistant_model=generator)
    assert ours.equal(plain)
    tiny.assert_speculated(generator, 30)


def test_whatever_else_we_cannot_read_of_a_model_costs_only_speed(model, inputs, monkeypatch):
    monkeypatch.setattr(use, "structure_of", lambda module: module.no_such_thing)
    plain = model.generate(**inputs, max_new_tokens=9)
    with pytest.warns(FallbackWarning, match="could not be probed.*no_such_thing"):
        ours = model.generate(**inputs, max_new_tokens=9, assistant_model=tiny.primed(plain))
    assert ours.equal(plain)
