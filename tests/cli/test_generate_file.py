import json
import tracemalloc
from pathlib import Path

import pytest
import torch

from hf_hybrid_spec import History
from hf_hybrid_spec.bulk.answering import Answer, Answerer
from hf_hybrid_spec.bulk.output import OutputFile
from hf_hybrid_spec.cli import generate_file
from hf_hybrid_spec.engine.engine import Engine
from hf_hybrid_spec.runners.model_runner import ModelRunner
from hf_hybrid_spec.storage.lock import locked
from tests import tiny

OUT = Path("out.jsonl")
TEXTS = [f"prompt {'x' * (number % 5)}{number % 7}" for number in range(20)]


@pytest.fixture
def generate(run, model_folder):
    common = "generate", "--model", model_folder, "--output", OUT, "--max-new-tokens", 20
    return lambda *arguments, **options: run(*common, "--prompts", *arguments, **options)


def rows():
    found = [json.loads(line) for line in OUT.read_text().splitlines()]
    assert len({row["id"] for row in found}) == len(found)
    return {row["id"]: row for row in found}


def write(name, *items):
    Path(name).write_text("".join(json.dumps(item) + "\n" for item in items))
    return name


def test_rows_equal_plain_decoding_prompt_by_prompt(run):
    model, tokenizer = tiny.build(max_position_embeddings=40), tiny.tokenizer()
    ids = [tokenizer(text, return_tensors="pt") for text in (*TEXTS, "long " * 7)]
    model.generation_config.eos_token_id = int(model.generate(**ids[0], max_new_tokens=5)[0, -1])
    for part in model, tokenizer:
        part.save_pretrained("model")
    budgets = [20 - number % 3 for number in range(20)] + [5]
    items = [{"prompt": t, "max_new_tokens": n} for t, n in zip(TEXTS, budgets, strict=False)]
    source = write("in.jsonl", *items, {"prompt": "long " * 7})
    result = run("generate", "--model", "model", "--prompts", source, "--output", OUT)
    for row, inputs, budget in zip(rows().values(), ids, budgets, strict=True):
        start = inputs["input_ids"].shape[1]
        plain = model.generate(**inputs, max_new_tokens=budget)[0, start:].tolist()
        stopped = plain[-1] == model.generation_config.eos_token_id
        assert row["text"] == tokenizer.decode(plain[: len(plain) - stopped], True)
        assert (row["prompt_tokens"], row["new_tokens"]) == (start, len(plain))
        assert row["finish_reason"] == ("stop" if stopped else "length")
    assert {row["finish_reason"] for row in rows().values()} == {"stop", "length"}
    assert sum(row["drafted_tokens"] for row in rows().values()) > 20
    assert "Wrote 21 rows" in result.out


def test_a_row_drafts_from_its_prediction(generate):
    generate(write("in.jsonl", {"prompt": "hello"}))
    before = rows()["1"]
    OUT.unlink()
    generate(write("in.jsonl", {"prompt": "hello", "prediction": before["text"]}))
    assert rows()["1"]["text"] == before["text"]
    assert rows()["1"]["drafted_tokens"] > max(before["drafted_tokens"], 10)


@pytest.mark.parametrize("cut", [1, 2, 40])
def test_it_resumes_after_a_torn_line_with_another_batch_size(generate, prompt_file, cut):
    path = prompt_file("in", *TEXTS)
    generate(path)
    whole = {name: row["text"] for name, row in rows().items()}
    OUT.write_bytes(b"".join(OUT.read_bytes().splitlines(True)[:9])[:-cut])
    assert f"Wrote {11 + (cut > 1)} rows" in generate(path, "--batch-size", 3).out
    assert {name: row["text"] for name, row in rows().items()} == whole
    assert "Wrote 0 rows" in generate(path).out


def test_each_batch_is_on_disk_before_the_next_begins(generate, prompt_file, monkeypatch):
    seen, step = [], Engine.step
    monkeypatch.setattr(
        Engine, "step", lambda *a: seen.append(OUT.exists() and len(rows())) or step(*a)
    )
    generate(prompt_file("in", *TEXTS), "--batch-size", 1)
    assert sorted(set(seen)) == list(range(len(TEXTS)))


def test_a_failing_prompt_gets_an_error_row_and_another_try(generate, prompt_file, monkeypatch):
    path, real = prompt_file("in", "one", "x" * 3000, "cursed", "four"), ModelRunner.prefill

    def cursed(self, prompts):
        if any(len(ids) == 6 for ids in prompts.values()):
            raise torch.OutOfMemoryError("no room")
        return real(self, prompts)

    with monkeypatch.context() as patch:
        patch.setattr(ModelRunner, "prefill", cursed)
        assert "2 prompts failed" in generate(path, status=1).err
    assert [row["finish_reason"] for row in rows().values()] == [
        *("length", "error", "error", "length")
    ]
    assert "line 2 has 3000 tokens" in rows()["2"]["error"]
    assert "no room" in rows()["3"]["error"]
    assert "1 prompts failed" in generate(path, status=1).err
    generate(prompt_file("in", "one", "mended", "cursed", "four"))
    assert [row["new_tokens"] for row in rows().values()] == [20] * 4


def test_what_would_mix_two_jobs_is_refused_and_changes_nothing(generate, prompt_file):
    path = prompt_file("in", "one", "two")
    generate(path, "--limit", 1)
    before = OUT.read_bytes()
    changes = ("model", "other/model"), ("temperature", 0.5), ("max-new-tokens", 9)
    for flag, value in *changes, ("dtype", "bfloat16"):
        assert flag.replace("-", "_") in generate(path, f"--{flag}", value, status=1).err
    assert "another prompt under the id '1'" in generate(prompt_file("new", "two"), status=1).err
    with locked(OUT):
        assert "Another job" in generate(path, status=1).err
    assert "no job to resume" in generate(path, "--output", path, status=1).err
    assert OUT.read_bytes() == before
    OUT.write_bytes(b"{oops\n" + before)
    assert "out.jsonl, line 1" in generate(path, status=1).err
    OUT.unlink()
    generate(path, "--max-new-tokens", 9)


def test_bad_prompts_are_named_before_a_model_loads(generate, run, monkeypatch):
    monkeypatch.setattr(generate_file, "load_model", lambda *_: pytest.fail("a model was loaded"))
    twice = write("in.jsonl", {"id": 7, "prompt": "a"}, {"id": 7, "prompt": "b"})
    assert "line 2: the id '7' is used twice" in generate(twice, status=1).err
    assert "line 2: no prompt" in generate(write("in.jsonl", "a", {}), status=1).err
    assert "needs --workers" in generate("in.jsonl", "--ray-address", "auto", status=1).err
    assert "--output" in run("generate", "--model", "m", "--prompts", "in.jsonl", status=1).err
    assert "single prompt" in run("generate", "--model", "m", "hi", "--workers", 2, status=1).err
    assert not OUT.exists()


def test_prompts_without_ids_get_distinct_ones(generate):
    Path("a.json").write_text(json.dumps(["one", "two"]))
    Path("b.txt").write_text("three\n")
    generate("a.json", "b.txt")
    assert list(rows()) == ["a.json:1", "a.json:1.2", "b.txt:1"]


def test_a_saved_history_is_drafted_from(generate, prompt_file, model):
    tokenizer, history = tiny.tokenizer(), History()
    history.warm(model.generate(**tokenizer("one", return_tensors="pt"), max_new_tokens=20))
    history.save("ours.safetensors", tokenizer)
    history.save("theirs.safetensors", tiny.tokenizer(list("abc")))
    path = prompt_file("in", "one")
    assert "another tokenizer" in generate(path, "--history", "theirs.safetensors", status=1).err
    generate(path, "--history", "ours.safetensors")
    assert rows()["1"]["drafted_tokens"] >= 12


def test_traces_are_a_history_too(run, generate, prompt_file, model_folder):
    path = prompt_file("in", "one")
    run("record", "--model", model_folder, "--prompts", path, "--output", "traces.jsonl.gz")
    generate(path, "--history", "traces.jsonl.gz")
    assert rows()["1"]["drafted_tokens"] >= 12


@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "in.csv"])
def test_memory_does_not_grow_with_the_file(generate, monkeypatch, name):
    monkeypatch.setattr(
        Answerer, "__call__", lambda _, prompts, rows: ([(p, Answer("a", "stop"))] for p in prompts)
    )
    monkeypatch.setattr(OutputFile, "append", lambda *_: None)
    texts = ["word " * 10_000] * 600
    content = {"in.jsonl": "\n".join(map(json.dumps, texts)), "in.json": json.dumps(texts)}
    Path(name).write_text(content.get(name, "\n".join(["prompt", *texts])))
    generate(name, "--limit", 1)
    tracemalloc.start()
    try:
        assert "Wrote 600 rows" in generate(name).out
        assert tracemalloc.get_traced_memory()[1] < Path(name).stat().st_size / 3
    finally:
        tracemalloc.stop()


def test_a_resumed_job_writes_through_a_link(generate, prompt_file):
    path, target = prompt_file("in", "one", "two"), Path("disk/kept.jsonl")
    generate(path, "--limit", 1, "--output", target)
    target.write_bytes(target.read_bytes() + b'{"id": "2", "te')
    OUT.symlink_to(target)
    with locked(target):
        assert "Another job" in generate(path, status=1).err
    generate(path)
    assert OUT.is_symlink()
    assert list(rows()) == ["1", "2"]


def test_a_job_of_version_1_goes_on_with_its_ids_and_limits(generate):
    Path("in.csv").write_text("prompt\none\n")
    generate("in.csv")
    beside = Path("out.jsonl.settings.json")
    beside.write_text(json.dumps(json.loads(beside.read_text()) | {"format_version": 1}))
    Path("in.csv").write_text('prompt,task_id,max_tokens\n" one",a,3\ntwo,a,3\n')
    assert "Wrote 1 rows" in generate("in.csv").out
    assert {name: row["new_tokens"] for name, row in rows().items()} == {"2": 20, "3": 20}
    OUT.unlink()
    generate("in.csv")
    assert {name: row["new_tokens"] for name, row in rows().items()} == {"a": 3, "a:3": 3}


def test_a_folder_as_history_and_an_absurd_temperature(generate, prompt_file, capsys):
    path = prompt_file("in", "one")
    assert "is a folder" in generate(path, "--history", ".", status=1).err
    for value in "1e-300", "1e300", "nan", "0,7":
        with pytest.raises(SystemExit):
            generate(path, "--temperature", value)
        assert "such as 0.7" in capsys.readouterr().err
    for value in "1e-30", "1e30":
        assert "Wrote 1 rows" in generate(path, "--temperature", value, "--output", value).out


def test_a_job_that_dropped_a_rows_input_still_resumes(generate):
    generate(write("in.jsonl", {"prompt": "one"}))
    items = {"prompt": "one", "context": "more", "functions": [{"name": "f"}]}, {"prompt": "two"}
    assert "Wrote 1 rows" in generate(write("in.jsonl", *items)).out


def batch_row(**body):
    return {"body": {"messages": [{"role": "user", "content": "Go on."}], **body}}


def plain_text(model, **options):
    tokenizer = tiny.tokenizer()
    inputs = tokenizer("Go on.", return_tensors="pt")
    return tokenizer.decode(model.generate(**inputs, max_new_tokens=20, **options)[0, 6:], True)


def test_a_rows_own_sampling_settings_count(generate, model):
    greedy, (z,) = plain_text(model), tiny.tokenizer().encode("z")
    settings = [
        *({"temperature": 1.5, "seed": seed} for seed in (1, 2, 1)),
        *({"temperature": 0}, {"top_k": 1}, {"logit_bias": {str(z): 100}}),
        {"temperature": 0, "stop": [greedy[7:11]], "n": 1, "model": "any"},
        {"temperature": 0, "repetition_penalty": 3},
    ]
    generate(write("in.jsonl", *(batch_row(**fields) for fields in settings)), "--temperature", 0.9)
    first, second, again, *others = [row["text"] for row in rows().values()]
    assert first == again != second and greedy not in (first, second)
    penalized = plain_text(model, repetition_penalty=3.0)
    assert others == [greedy, greedy, "z" * 20, greedy[: greedy.index(greedy[7:11])], penalized]
    assert rows()["7"]["finish_reason"] == "stop" and rows()["7"]["new_tokens"] <= 11
    changed = write("in.jsonl", batch_row(temperature=1.5, seed=3))
    assert "another prompt" in generate(changed, "--temperature", 0.9, status=1).err


def test_a_table_may_hold_them_as_a_spreadsheet_writes_them(generate):
    generate(write("in.jsonl", batch_row(temperature=1.5, seed=7)))
    expected = rows()["1"]["text"]
    OUT.unlink()
    Path("in.csv").write_text("Prompt;Temperature;Seed\nGo on.;1,5;7.0\n")
    generate("in.csv")
    assert rows()["2"]["text"] == expected


@pytest.mark.parametrize(
    "body",
    [
        *({"n": 2}, {"logprobs": True}, {"tool_choice": "required"}, {"guided_choice": ["a"]}),
        *({"temperature": 21.5}, {"seed": "x"}, {"stop": [5]}, {"logit_bias": [1]}),
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(generate, body):
    error = generate(write("in.jsonl", "sound", batch_row(**body)), status=1).err
    assert "line 2" in error and f'"{min(body)}"' in error and not OUT.exists()


def test_a_job_does_not_resume_on_other_weights(run, prompt_file):
    def save(seed):
        tiny.build(seed=seed).save_pretrained("final")
        tiny.tokenizer().save_pretrained("final")

    job = "generate", "--model", "final", "--prompts", prompt_file("in", "a", "b"), "--output", OUT
    save(seed=0)
    run(*job, "--limit", 1)
    before = OUT.read_bytes()
    save(seed=1)
    assert "began with other weights" in run(*job, status=1).err
    assert OUT.read_bytes() == before
    save(seed=0)
    assert "Wrote 1 rows" in run(*job).out
