"""Other people's libraries on SmolLM2-135M-Instruct. `make test-ecosystem` installs them."""

import json

import outlines
import pytest
import torch
import trl
import xgrammar
from datasets import Dataset
from outlines.backends import get_json_schema_logits_processor
from peft import LoraConfig
from transformers import AutoModelForCausalLM, WhisperForConditionalGeneration

from hf_hybrid_spec import attach
from tests import recipes, schemas, tiny


@pytest.fixture(scope="module")
def loaded():
    names = recipes.run(recipes.CODE["Recipes"].replace("attach(model)", "None"))
    return names["model"], names["tokenizer"]


@pytest.mark.parametrize("title", recipes.HEAVY[:-1])
def test_a_recipe(title):
    names = recipes.assert_same(title)
    if title.startswith("JSON"):
        assert names["generator"].total_stats.accepted["grammar"]
    if title == "smolagents":
        assert names["name"] in json.dumps(names["engine"].to_dict())


def test_two_steps_of_grpo(tmp_path, monkeypatch):
    """A batch's samples are other draws than plain ones, so each call is repeated at top_k=1."""

    def checked(**arguments):
        narrowed = arguments | {"top_k": 1}
        assert generate(**narrowed).equal(generate(**narrowed, candidate_generator=None))
        weights.append(model.model.norm.weight.clone())
        output = generate(**arguments)
        assert generator.last_stats.runner == "fused"
        assert generator.last_stats.accepted.total()
        return output

    monkeypatch.chdir(tmp_path)
    names, weights = recipes.run(recipes.CODE["Recipes"]), []
    model, generator = names["model"], names["generator"]
    generate, model.generate = model.generate, checked
    assert recipes.run(recipes.CODE["TRL's GRPO"], names=names)["result"].global_step == 2
    assert len(weights) == 2 and not weights[0].equal(weights[1])
    recipes.assert_speculated(generator)


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
def test_a_trainer_in_mixed_precision_gets_the_decoder(tmp_path, model_folder, method, has_lora):
    def checked(**arguments):
        output = generate(**arguments)
        seen.append(generator.last_stats)
        return output

    model, seen = AutoModelForCausalLM.from_pretrained(model_folder), []
    generator, tokenizer = attach(model), tiny.tokenizer()
    tokenizer.eos_token = tokenizer.bos_token
    sizes = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 12}
    settings = {"max_steps": 2, "bf16": True, "use_cpu": True, "save_strategy": "no"}
    trainer = getattr(trl, f"{method}Trainer")(
        model,
        lambda completions, **_: [float(text.count("a")) for text in completions],
        getattr(trl, f"{method}Config")(tmp_path, report_to="none", **settings, **sizes),
        Dataset.from_list([{"prompt": "A prompt that is long enough to be shared."}] * 2),
        processing_class=tokenizer,
        peft_config=LoraConfig(task_type="CAUSAL_LM") if has_lora else None,
    )
    generate, trainer.model.generate = trainer.model.generate, checked
    trainer.train()
    assert [(stats.runner, stats.reused_tokens > 100) for stats in seen] == [("fused", True)] * 2
    trainer.model.eval().generate(**tiny.prompts(9), max_new_tokens=4)
    assert seen[-1].runner == "fused"


def test_whispers_long_audio_is_one_call():
    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    audio = {"input_features": torch.zeros(1, 80, 7000), "attention_mask": torch.ones(1, 7000)}
    options = {**audio, "language": "en", "return_timestamps": True, "max_new_tokens": 12}
    plain, generator = model.generate(**options), attach(model)
    assert model.generate(**options).equal(plain)
    stats = generator.last_stats
    assert len(stats.token_sources) > 1 and stats.new_tokens >= plain.numel()
    assert generator.total_stats.calls == 1
    recipes.assert_speculated(generator)


@pytest.mark.parametrize("case", schemas.CASES)
@pytest.mark.parametrize("backend", ["xgrammar", "llguidance", "outlines_core"])
def test_a_schema_through_outlines(loaded, backend, case):
    wrapped = outlines.from_transformers(*loaded)
    schemas.assert_halved(
        *loaded,
        case,
        lambda schema: get_json_schema_logits_processor(backend, wrapped, json.dumps(schema)),
    )


@pytest.mark.parametrize("case", schemas.CASES)
def test_a_schema_with_xgrammars_own_processor(loaded, case, capfd):
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(loaded[1]))
    schemas.assert_halved(
        *loaded,
        case,
        lambda schema: xgrammar.contrib.hf.LogitsProcessor(compiler.compile_json_schema(schema)),
    )
    assert "grammar_matcher" not in capfd.readouterr().err, "xgrammar logged a warning"


def test_a_packed_checkpoint_of_compressed_tensors(tmp_path, inputs):
    """Its layers have no `weight` until its own hook unpacks them, in the first pass."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = tiny.build(hidden_size=64)
    scheme = {
        "targets": ["Linear"],
        "weights": {"num_bits": 4, "strategy": "group", "group_size": 32},
    }
    config = QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for name, scale in model.named_parameters():
        if name.endswith("weight_scale"):
            scale.data.fill_(0.06)
    compressor = ModelCompressor.from_pretrained_model(model, "pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(tmp_path), compressor.update_config(tmp_path)
    plain, ours = (AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu") for _ in "12")
    assert not hasattr(ours.model.layers[0].mlp.up_proj, "weight")
    expected = plain.generate(**inputs, max_new_tokens=30)
    generator = attach(ours, tiny.primed(expected))
    for _ in range(2):
        assert ours.generate(**inputs, max_new_tokens=30).equal(expected)
        tiny.assert_speculated(generator, 30)
