"""SmolLM2-135M-Instruct, which the first run downloads."""

import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.backends import probe
from hf_hybrid_spec.cli.loading import BUILTIN_PROMPTS
from hf_hybrid_spec.data.prompts import read_prompts
from hf_hybrid_spec.target.model import left_padded
from tests import recipes, schemas, tiny

pytestmark = pytest.mark.real
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[1]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")


def prompts(*workloads):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    chosen = [p for p in read_prompts([BUILTIN_PROMPTS]) if p.workload in workloads]
    return left_padded([prompt.encode(tokenizer) for prompt in chosen], "cpu")


def test_an_edit_with_all_defaults_takes_under_half_the_passes(model):
    _, generator = tiny.assert_same(
        model, prompts("edit"), HybridCandidateGenerator(), max_new_tokens=64
    )
    assert generator.last_stats.target_passes < 32


def test_a_batch_with_a_bfloat16_drafter_loaded_by_name(model):
    generator = HybridCandidateGenerator(NAME, cost={1: 1.0, 16: 1.2, 64: 5.0})
    tiny.assert_same(model, prompts("extract", "chat"), generator, max_new_tokens=24)
    assert generator.last_stats.accepted["model"] > 10


def test_sampling_draws_plain_samplings_tokens(model):
    options = {"do_sample": True, "temperature": 0.5, "max_new_tokens": 40}
    tiny.assert_same(model, prompts("edit"), HybridCandidateGenerator(), **options)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs_and_speculates(path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(path), NAME])
    runpy.run_path(str(path), run_name="__main__")
    table = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert any(row[:1] in (["suffix"], ["model"]) and int(row[2]) > 0 for row in table)


def test_the_readmes_code_runs_and_speculates():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(code.replace("360M", "135M"), names)
    tiny.assert_speculated(names["generator"], names["generator"].last_stats.new_tokens)


@pytest.mark.parametrize("title", recipes.LIGHT)
def test_a_recipe(title):
    recipes.assert_same(title)


def test_every_recipe_has_a_test():
    assert list(recipes.CODE) == ["Recipes", *recipes.LIGHT, *recipes.HEAVY, recipes.SERVED]


def test_predictions_from_a_cold_generator(model):
    tokenizer, options = AutoTokenizer.from_pretrained(NAME), {"max_new_tokens": 100}
    inputs = prompts("chat")  # so there is nothing to copy from the prompt
    plain = model.generate(**inputs, **options)
    answer = plain[0, inputs["input_ids"].shape[1] :]
    words = (text := tokenizer.decode(answer, skip_special_tokens=True)).split(" ")
    edits = (1, ["purple"]), (0, ["very", "odd"]), (2, []), (1, ["a", "mere", "cup"]), (1, ["Bob"])
    for place, (dropped, written) in zip(range(5, 0, -1), edits, strict=True):
        at = place * len(words) // 6
        words[at : at + dropped] = written
    for prediction, share in (text, 6), (" ".join(words), 4):
        generator = HybridCandidateGenerator(cost=schemas.CPU_COST)
        call = {"prediction": prediction, "candidate_generator": generator}
        assert model.generate(**inputs, **options, **call).equal(plain)
        print(generator.last_stats)
        assert generator.last_stats.target_passes <= len(answer) / share


def test_a_json_schema_from_a_cold_generator(model):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    schemas.assert_halved(
        model, tokenizer, "person", lambda schema: schemas.Guided(tokenizer, schema)
    )


@pytest.mark.parametrize("bits", [16, 8])
def test_real_weights_in_reduced_precision_pass_the_probe_at_once(bits):
    quantization = BitsAndBytesConfig(load_in_8bit=True) if bits == 8 else None
    model = AutoModelForCausalLM.from_pretrained(
        NAME, dtype="bfloat16", device_map="cpu", quantization_config=quantization
    )
    generator = HybridCandidateGenerator(fast_linear=False, prefix_cache=False)
    inputs = left_padded([[100, 101, 102], [103, 104]], "cpu")
    with mock.patch.object(probe, "_plain_steps", wraps=probe._plain_steps) as passes:
        model.generate(**inputs, max_new_tokens=1, candidate_generator=generator)
    assert (generator.last_stats.runner, passes.call_count) == ("trees", 1)


def test_a_prediction_with_windows_line_ends_saves_as_many_passes(model):
    tokenizer, inputs, passes = AutoTokenizer.from_pretrained(NAME), prompts("edit"), []
    plain = model.generate(**inputs, max_new_tokens=48)
    answer = tokenizer.decode(plain[0, -48:])
    for text in answer, "\ufeff" + answer.replace("\n", "\r\n"):
        generator = HybridCandidateGenerator(cost={1: 1.0, 8: 1.7, 64: 9.0}, sources=["recycled"])
        options = {"max_new_tokens": 48, "prediction": text, "candidate_generator": generator}
        assert model.generate(**inputs, **options).equal(plain)
        passes.append(generator.last_stats.target_passes)
    assert answer.count("\n") > 3 and passes[1] <= passes[0] + 1 < 10
