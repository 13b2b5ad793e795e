"""A bulk job on a table as it was exported, with several samples of each row."""

import json
from pathlib import Path

import pytest
import torch

from hf_hybrid_spec.bulk.reading import Reading
from hf_hybrid_spec.engine import acceptance
from hf_hybrid_spec.engine.reports import logprobs_of
from tests import tiny
from tests.cli.test_generate_file import OUT, generate, write  # noqa: F401

TABLE = 'Ticket No;Subject;System;seed\r\n007;"Köln {system}";SAP;x\r\n8;;CRM;\r\n9;=1+1;;\r\n'


def answers():
    return [json.loads(line) for line in OUT.read_text().splitlines()]


def read(path, **flags):
    return {
        prompt.id: [message["content"] for message in prompt.messages]
        for prompt in Reading(**flags).prompts(Path(path))
    }


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8-sig", "utf-16"])
def test_columns_fill_the_template_and_stay_text(tmp_path, encoding):
    (path := tmp_path / "in.csv").write_bytes(TABLE.encode(encoding))
    flags = {"id_field": "ticket no", "encoding": encoding.removesuffix("-sig")}
    template = '{Subject} as {"a": {"b": 1}} {{subject}}'
    assert read(path, template=template, system="On {system}.", **flags) == {
        "007": ["On SAP.", 'Köln {system} as {"a": {"b": 1}} {subject}'],
        "8": [],
        "9": ["On .", '=1+1 as {"a": {"b": 1}} {subject}'],
    }


def test_json_and_lines_fill_it_too(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": "k", "n": 0, "tags": ["é"], "system": "no"}')
    assert read(tmp_path / "a.jsonl", template="{n} {tags}") == {"k": ['0 ["é"]']}
    (tmp_path / "a.txt").write_text("one\n")
    assert read(tmp_path / "a.txt", template="Say {text}", system="S") == {"1": ["S", "Say one"]}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--template", "{subject} {subjct}"], 'column "subjct"'),
        (["--template", "{{subject}}"], "single braces"),
        (["--template", "{subject}", "--field", "subject"], "leave out --field"),
        (["--field", "subject", "--id-field", "key"], 'column "key"'),
        (["--field", "subject", "--encoding", "ascii"], "line 2: this is not ascii text"),
    ],
)
def test_a_wrong_flag_stops_the_job_before_it_begins(generate, flags, message):  # noqa: F811
    Path("in.csv").write_text(TABLE, "utf-8")
    assert message in generate("in.csv", *flags, status=1).err and not OUT.exists()


def test_an_empty_row_gets_an_error_row_and_is_answered_once_it_is_filled(generate):  # noqa: F811
    Path("in.csv").write_bytes("id,prompt\n1,Köln\n2, \n3,b\n".encode("cp1252"))
    assert "--encoding" in generate("in.csv", status=1).err
    generate("in.csv", "--encoding", "cp1252", status=1)
    assert [row["error"] for row in answers()][::2] == ["", ""]
    assert "line 3: the prompt is empty" in answers()[1]["error"]
    Path("in.csv").write_text("id,prompt\n1,Köln\n2,a\n3,b\n", "utf-8")
    assert "Wrote 1 rows" in generate("in.csv").out
    assert [(row["id"], row["error"]) for row in answers()] == [("1", ""), ("3", ""), ("2", "")]


def test_a_seed_gives_the_same_samples_however_the_job_is_resumed(generate):  # noqa: F811
    source = write("in.jsonl", *[{"prompt": "the same"}] * 3, {"prompt": "own", "seed": 4})
    flags = "--samples", 4, "--seed", 1

    def texts():
        return {(row["id"], row["sample"]): row["text"] for row in answers()}

    generate(source, *flags)
    whole = texts()
    assert len(set(whole.values())) == len(answers()) == 16
    OUT.write_bytes(b"".join(OUT.read_bytes().splitlines(True)[1:6]))
    assert "Wrote 11 rows" in generate(source, *flags, "--batch-size", 3).out
    assert texts() == whole and len(answers()) == 16
    assert "began with seed = 1" in generate(source, "--samples", 4, status=1).err
    OUT.unlink()
    generate(source, "--samples", 4, "--seed", 2)
    assert {key[0] for key, text in texts().items() if whole[key] == text} == {"4"}


def test_log_probabilities_are_the_models_own(generate, model):  # noqa: F811
    source = write("in.jsonl", {"prompt": "abab"}, {"prompt": "abab", "temperature": 0.5})
    generate(source, "--logprobs", "--batch-size", 1)
    prompt = tiny.tokenizer().encode("abab")
    for row in answers():
        logits = model(torch.tensor([prompt + row["token_ids"]])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(1)[range(row["new_tokens"]), row["token_ids"]]
        assert row["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    assert sum(row["drafted_tokens"] for row in answers())


def test_a_report_that_fails_once_is_made_again(generate, monkeypatch):  # noqa: F811
    def failing(*given):
        calls.append(given)
        if len(calls) == 3:
            raise MemoryError
        return logprobs_of(*given)

    calls = []
    monkeypatch.setattr(acceptance, "logprobs_of", failing)
    generate(write("in.jsonl", {"prompt": "abab"}, {"prompt": "cd"}), "--logprobs")
    assert len(calls) > 3
    assert [(row["new_tokens"], len(row["logprobs"])) for row in answers()] == [(20, 20)] * 2
