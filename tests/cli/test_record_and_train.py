import json
from pathlib import Path

import pytest
import torch

from hf_hybrid_spec.cli import record
from hf_hybrid_spec.data.trace_file import TraceFile
from hf_hybrid_spec.data.traces import read_traces
from hf_hybrid_spec.storage.lock import locked
from tests import tiny

TEXTS = ["one", "a longer one", "two", "three", "one"]


@pytest.fixture
def recording(run, model_folder):
    common = "record", "--model", model_folder, "--output", "traces.jsonl"
    return lambda *arguments, **options: run(*common, *arguments, **options)


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(record, "load_model", lambda *_: pytest.fail("a model was loaded"))


def traces():
    return list(read_traces([Path("traces.jsonl")]))


def test_record_then_train(run, recording, model, model_folder, prompt_file, inputs):
    recording("--prompts", prompt_file("mine", *TEXTS))
    for trace in traces():
        plain = model.generate(torch.tensor([trace.prompt_ids]), max_new_tokens=60)
        assert plain[0].tolist() == trace.prompt_ids + trace.output_ids
        assert [top[0] for top in trace.top_ids] == trace.output_ids

    result = run("train", "--traces", "traces.jsonl", "--output", "mine")
    assert "too little data (300 output tokens, 4 prompts)" in result.err
    card = Path("mine/README.md").read_text()
    for text in "this predictor", "default predictor", "suffix score", "no better than the default":
        assert text in result.out
        assert text in card
    assert Path(model_folder).name in card
    assert model_folder not in card
    assert Path("mine/evaluation.png").read_bytes().startswith(b"\x89PNG")
    plain = model.generate(**inputs, max_new_tokens=30)
    tiny.assert_same(model, inputs, tiny.primed(plain, predictor="mine"))

    run("train", "--traces", "traces.jsonl", "--output", "mine", "--held-out", 0, "--from-scratch")
    assert "from scratch on 300 output tokens" in Path("mine/README.md").read_text()


def test_an_interrupted_recording_resumes(recording, prompt_file, monkeypatch):
    arguments = "--prompts", prompt_file("mine", *TEXTS), "--batch-size", 1
    append = TraceFile.append

    def killed(file, batch):
        append(file, batch)
        with open(file.path, "a") as torn:
            torn.write(batch[0].to_line()[:90])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(TraceFile, "append", killed)
        recording(*arguments, status=130)
    assert "Wrote 4 traces" in recording(*arguments).out
    assert "Wrote 0 traces" in recording(*arguments).out
    assert sorted(trace.id for trace in traces()) == list("12345")
    assert "--max-new-tokens" in recording(*arguments, "--max-new-tokens", 5, status=1).err
    assert "another model" in recording(*arguments, "--model", "./other", status=1).err


def test_a_batch_stays_within_the_context(run, prompt_file):
    tiny.build("gpt2", n_positions=70).save_pretrained("short")
    tiny.tokenizer().save_pretrained("short")
    prompts = prompt_file("mine", "a", "b" * 65)
    run("record", "--model", "short", "--prompts", prompts, "--output", "traces.jsonl")
    assert [len(trace.output_ids) for trace in traces()] == [60, 5]


def test_logs_are_imported_with_only_a_tokenizer(run):
    tokenizer = tiny.tokenizer()
    tokenizer.save_pretrained("tokenizer")
    rows = [{"ask": f"say {n}", "said": f"{n} and {n} and {n} and {n}"} for n in range(10)]
    Path("logs.json").write_text(json.dumps(rows))
    flags = "--logs", "logs.json", "--field", "ask", "--response-field", "said"
    run("record", "--model", "tokenizer", *flags, "--output", "traces.jsonl")
    texts = [tokenizer.batch_decode([trace.prompt_ids, trace.output_ids]) for trace in traces()]
    assert texts == [list(row.values()) for row in rows]
    assert "On 2 traces" in run("train", "--traces", "traces.jsonl", "--output", "mine").out


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(("text", "message"), [("", "no prompt"), ("x" * 3000, "3000 tokens")])
def test_a_bad_row_is_named_before_the_model_loads(recording, prompt_file, text, message):
    error = recording("--prompts", prompt_file("mine", "fine", text), status=1).err
    assert "mine.jsonl, line 2" in error
    assert message in error


def test_record_overwrites_nothing(recording, prompt_file):
    path = prompt_file("mine", "one")
    before = path.read_text()
    assert "--output exists" in recording("--prompts", path, "--output", path, status=1).err
    assert path.read_text() == before


def test_training_on_prompts_says_what_it_needs(run, prompt_file):
    error = run("train", "--traces", prompt_file("mine", "one"), "--output", "x", status=1).err
    assert "as `record` writes it" in error


def test_a_second_recording_on_one_output_is_refused(recording, prompt_file):
    with locked(Path("traces.jsonl")):
        assert "Another job" in recording("--prompts", prompt_file("mine", "a"), status=1).err
    assert not Path("traces.jsonl").exists()


@pytest.mark.parametrize(("column", "second"), [("task_id", ("4", 9)), ("max_tokens", ("3", 4))])
def test_traces_that_took_no_notice_of_a_column_resume(recording, column, second):
    Path("in.csv").write_text("prompt\none\n")
    recording("--prompts", "in.csv", "--max-new-tokens", 9)
    Path("in.csv").write_text(f"prompt,{column}\none,3\ntwo,4\n")
    for count in 1, 0:
        assert (
            f"Wrote {count} traces" in recording("--prompts", "in.csv", "--max-new-tokens", 9).out
        )
    assert [(trace.id, trace.max_new_tokens) for trace in traces()] == [("2", 9), second]
