"""`generate --schema`, and a row's `response_format`."""

import json
from pathlib import Path

import jsonschema
import pytest
import transformers

from hf_hybrid_spec import GenerateActor
from tests import tiny
from tests.data.test_schemas import linked
from tests.serving import models
from tests.serving.test_tools import SCHEMA

ENUM = {"enum": ["yes", "no"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": ENUM}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return models.saved(tmp_path_factory.mktemp("model"))


def job(run, folder, rows, *flags, status=0):
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = "--prompts", "in.jsonl", "--output", "out.jsonl"
    result = run("generate", "--model", folder, *files, *flags, status=status)
    return result.err if status else [*map(json.loads, Path("out.jsonl").read_text().splitlines())]


def test_a_schema_brings_no_warning_about_lengths(run, folder, monkeypatch):
    warned = []
    monkeypatch.setattr(transformers.generation.utils.logger, "warning", warned.append)
    (answer,) = job(run, folder, [{"prompt": "one", "response_format": FORMAT}])
    assert json.loads(answer["text"]) in ENUM["enum"] and not warned


@pytest.mark.parametrize("setting", ["min_length", "min_new_tokens"])
def test_a_schema_wins_over_the_checkpoints_least_length(run, tmp_path, setting):
    folder = models.saved(tmp_path / "model")
    transformers.GenerationConfig.from_pretrained(folder, **{setting: 90}).save_pretrained(folder)
    (answer,) = job(run, folder, [{"prompt": "one", "response_format": FORMAT}])
    assert json.loads(answer["text"]) in ENUM["enum"] and answer["finish_reason"] == "stop"


def test_rows_keep_to_the_jobs_schema_or_their_own(run, folder):
    Path("a.json").write_text(json.dumps(SCHEMA))
    rows = [
        {"prompt": "one"},
        {"body": {"messages": [{"role": "user", "content": "two"}], "response_format": FORMAT}},
        {"body": {"input": "three", "text": {"format": {"type": "json_schema", "schema": ENUM}}}},
        {"prompt": "four", "response_format": json.dumps(FORMAT)},
        {"prompt": "five", "response_format": {"type": "text"}, "max_new_tokens": 40},
    ]
    *answers, free = job(run, folder, rows, "--schema", "a.json")
    for answer, schema in zip(answers, [SCHEMA, ENUM, ENUM, ENUM], strict=True):
        jsonschema.validate(json.loads(answer["text"]), schema)
    assert answers[0]["drafted_tokens"] > 10 and free["text"] == models.plain("five")
    assert job(run, folder, rows, "--schema", "a.json") == [*answers, free]
    assert "began with schema" in job(run, folder, rows, status=1)
    rows[3]["response_format"] = {"type": "json_object"}
    assert "another prompt" in job(run, folder, rows, "--schema", "a.json", status=1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("content", [ENUM, FORMAT, FORMAT["json_schema"]])
def test_one_prompt_and_a_schema_as_users_save_it(run, folder, content, encoding):
    Path("a.json").write_text(json.dumps(content, indent=2), encoding, newline="\r\n")
    assert json.loads(run("generate", "--model", folder, "--schema", "a.json", "hi").out) in "yesno"


@pytest.mark.parametrize("content", ["", "{", "[]", '{"type": "text"}', '{"not": {}}'])
def test_a_bad_schema_is_refused_before_a_model_is_loaded(run, content):
    Path("a.json").write_text(content)
    assert "a.json" in run("generate", "--model", "./no", "--schema", "a.json", "hi", status=1).err


def test_a_bad_row_is_refused_by_its_line(run):
    rows = [{"prompt": "a"}, {"prompt": "b", "response_format": {"type": "xml"}}]
    assert "line 2: `response_format`" in job(run, "./no", rows, status=1)


def test_the_actor_with_a_tokenizer_that_llguidance_cannot_read(tmp_path):
    tiny.build(eos_token_id=1).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    (text,) = GenerateActor(tmp_path, schema=SCHEMA)({"prompt": ["hi"]})["generated_text"]
    jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"city": "string"}, "constrains nothing"),
        ({"$ref": "#"}, "leads only back to itself"),
        (linked(1500), "levels deep"),
    ],
)
def test_an_unusable_schema_is_refused_wherever_it_is_given(run, folder, schema, message):
    row = {"prompt": "one", "response_format": {"type": "json_schema", "schema": schema}}
    assert message in job(run, folder, [row], status=1)
    Path("schema.json").write_text(json.dumps(schema))
    assert message in job(run, folder, ["one"], "--schema", "schema.json", status=1)
    single = "generate", "--model", folder, "--schema", "schema.json", "one"
    assert message in run(*single, status=1).err
    with pytest.raises(ValueError, match=message):
        GenerateActor(folder, schema=schema)
    assert message in GenerateActor(folder)({name: [row[name]] for name in row})["error"][0]
