"""What `--model` may name, and the dtype that it is loaded in."""

import json
import sys
from pathlib import Path

import peft
import pytest
import torch
from optimum import quanto
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    BitsAndBytesConfig,
)

from hf_hybrid_spec.backends.cpu.loading import load_for_decoding
from hf_hybrid_spec.serving.served import Served
from tests import tiny
from tests.backends.cpu.schemes import dequantized
from tests.backends.cpu.test_formats import WIDE
from tests.backends.cpu.test_fused_decoder import fuse
from tests.backends.cpu.test_lora import adapted


def save(model, name):
    model.save_pretrained(name)
    tiny.tokenizer().save_pretrained(name)
    return name


def answer_of(model):
    tokenizer = tiny.tokenizer()
    output = model.generate(**tokenizer("hello", return_tensors="pt"), max_new_tokens=30)
    return tokenizer.decode(output[0, 5:], skip_special_tokens=True) + "\n"


def assert_answers_as(run, name, oracle):
    result = run("generate", "--model", name, "--max-new-tokens", 30, "hello")
    assert result.out == answer_of(oracle)
    assert "did not run" not in result.err


@pytest.mark.parametrize(("name", "dtype"), [("llama", torch.bfloat16), ("gpt2", torch.float32)])
def test_a_checkpoint_keeps_its_dtype_if_the_fused_decoder_runs_it(run, name, dtype):
    model = tiny.build(name).bfloat16()
    save(model, "model")
    assert load_for_decoding("model", "--model", None, "cpu").dtype is dtype
    assert load_for_decoding("model", "--model", "float16", "cpu").dtype is torch.float16
    result = run("generate", "--model", "model", "--max-new-tokens", 30, "hello")
    assert result.out == answer_of(AutoModelForCausalLM.from_pretrained("model", dtype="float32"))


def test_a_job_that_was_begun_in_float32_resumes(run, prompt_file):
    save(tiny.build().bfloat16(), "model")
    job = "generate", "--model", "model", "--prompts", prompt_file("p", "one", "two", "three")
    run(*job, "--output", "whole.jsonl", "--dtype", "float32")
    run(*job, "--output", "out.jsonl", "--dtype", "float32", "--limit", 1)
    assert "Wrote 2 rows" in run(*job, "--output", "out.jsonl").out

    def texts(name):
        return sorted(json.loads(line)["text"] for line in Path(name).read_text().splitlines())

    assert texts("out.jsonl") == texts("whole.jsonl")


def test_an_adapters_folder_without_a_tokenizer(run):
    base = AutoModelForCausalLM.from_pretrained(save(tiny.build(), "base"))
    before, model = answer_of(base), adapted(base)
    model.save_pretrained("tuned")
    assert answer_of(model) != before
    assert_answers_as(run, "tuned/one", model)


def test_an_adapter_that_was_trained_with_added_tokens(run):
    base = AutoModelForCausalLM.from_pretrained(save(tiny.build(vocab_size=90), "base"))
    base.resize_token_embeddings(tiny.VOCAB, mean_resizing=False)
    model = adapted(base, "default", modules_to_save=["embed_tokens", "lm_head"])
    assert_answers_as(run, save(model, "tuned"), model)


@pytest.mark.parametrize("scheme", ["4bit", "8bit", "quanto"])
def test_a_checkpoint_that_was_saved_quantized(run, scheme):
    oracle = tiny.build(**WIDE)
    if scheme == "quanto":
        saved = quanto.QuantizedModelForCausalLM.quantize(tiny.build(**WIDE), weights="qint8")
        model = saved._wrapped
    else:
        options = {"quantization_config": BitsAndBytesConfig(**{f"load_in_{scheme}": True})}
        saved = model = AutoModelForCausalLM.from_pretrained(save(oracle, "plain"), **options)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and type(layer) is not torch.nn.Linear:
            oracle.get_submodule(name).weight.data = dequantized(layer)
    loaded = load_for_decoding(save(saved, "quantized"), "--model", None, "cpu")
    assert fuse(loaded).weights.is_quantized
    assert_answers_as(run, "quantized", oracle)


def test_an_adapter_that_cannot_be_loaded_says_why(run, monkeypatch):
    def error(name):
        return " ".join(run("generate", "--model", name, "hello", status=1).err.split())

    base = AutoModelForCausalLM.from_pretrained(save(tiny.build(), "base"))
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    assert "rewrites the inputs" in error(save(peft.get_peft_model(base, tuning), "prompt"))
    save(adapted(base, "default"), "tuned")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "peft", None)
        assert "hf-hybrid-spec[peft]" in error("tuned")
    Path("base").rename("moved")
    assert "it adapts 'base', which cannot be found" in error("tuned")


TEXT_SIZES = {
    **{"vocab_size": tiny.VOCAB, "hidden_size": 32, "intermediate_size": 64, "head_dim": 32},
    **{"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1},
    **{"initializer_range": 0.2, "pad_token_id": 0, "eos_token_id": None},
}
VISION_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}


def with_vision(name):
    """A checkpoint whose class has a vision tower."""
    if name == "qwen3_5":
        text = TEXT_SIZES | {"layer_types": ["full_attention"] * 2}
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        vision["out_hidden_size"] = 32
    else:
        text, vision = TEXT_SIZES | {"model_type": "mistral"}, VISION_SIZES | {"head_dim": 8}
        vision["num_attention_heads"] = 2
    config = AutoConfig.for_model(name, text_config=text, vision_config=vision)
    config.tie_word_embeddings = False
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config).eval()


@pytest.mark.parametrize("trained_as", [AutoModelForCausalLM, AutoModelForImageTextToText])
@pytest.mark.parametrize("targets", [["up_proj", "lm_head"], r"model\..*layers\.1\.mlp\.up_proj"])
@pytest.mark.filterwarnings("ignore:Only text can be served")
def test_an_adapter_works_in_every_command_whichever_class_it_was_trained_on(
    run, trained_as, targets
):
    base = trained_as.from_pretrained(save(with_vision("qwen3_5"), "base"))
    before = answer_of(base)
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, lora_alpha=64)
    model = peft.get_peft_model(base, config).eval()
    save(model, "tuned")
    assert answer_of(model) != before
    assert_answers_as(run, "tuned", model)
    assert answer_of(Served("tuned", tiny.tokenizer(), None, "cpu").model) == answer_of(model)


def test_a_checkpoint_that_has_no_causal_class(run):
    model = with_vision("mistral3")
    assert_answers_as(run, save(model, "model"), model)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda key: key.replace(".layers.", ".blocks."), "have no place in the model"),
        (lambda key: None if ".layers.1." in key else key, "has no weights for"),
    ],
)
def test_an_adapter_whose_keys_do_not_match_is_refused(run, edit, message):
    base = AutoModelForCausalLM.from_pretrained(save(tiny.build(), "base"))
    save(adapted(base, "default"), "tuned")
    weights = load_file(path := "tuned/adapter_model.safetensors")
    save_file({edit(key): weights[key].clone() for key in weights if edit(key)}, path)
    assert message in run("generate", "--model", "tuned", "hello", status=1).err


def test_an_encoder_decoder_is_not_taken_for_its_decoder_alone(run):
    config = AutoConfig.for_model("bart", vocab_size=tiny.VOCAB, d_model=16, encoder_layers=1)
    config.decoder_layers = 1
    save(AutoModelForSeq2SeqLM.from_config(config), "model")
    assert "an encoder and a decoder" in run("generate", "--model", "model", "hi", status=1).err
