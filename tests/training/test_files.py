import gzip
import json

import pytest

from hf_hybrid_spec.training.prompts import read_prompts
from hf_hybrid_spec.training.traces import Trace, read_traces

ROWS = '{"prompt": "caf\u00e9"}\n{"id": 7, "messages": [{"role": "user", "content": "hi"}]}\n'
TRACE = {"prompt_ids": [1], "output_ids": [2], "top_ids": [[2, 3]], "top_probs": [[0.6, 0.2]]}


@pytest.mark.parametrize(
    "data",
    [
        ROWS.encode(),
        ROWS.encode("utf-8-sig"),
        ROWS.encode("utf-16"),
        ROWS.replace("\n", "\r\n").encode(),
        (ROWS + "\n \n").encode(),
        ROWS.strip().encode(),
    ],
)
def test_prompts_as_people_save_them(tmp_path, data):
    (path := tmp_path / "mine.jsonl").write_bytes(data)
    read = [(p.id, p.workload, p.messages[0]["content"]) for p in read_prompts([path])]
    assert read == [("1", "mine", "caf\u00e9"), ("7", "mine", "hi")]


@pytest.mark.parametrize(
    "line",
    [
        "{",
        "[1]",
        "{}",
        '{"prompt": 5}',
        '{"messages": ["hi"]}',
        '{"messages": [{"role": "user", "content": 5}]}',
        '{"prompt": "a", "max_new_tokens": 0}',
    ],
)
def test_a_bad_prompt_is_named_by_file_and_line(tmp_path, line):
    (path := tmp_path / "mine.jsonl").write_text(ROWS + line, encoding="utf-8")
    with pytest.raises(ValueError, match=r"mine\.jsonl, line 3"):
        read_prompts([path])


@pytest.mark.parametrize(
    "change",
    [
        {"format_version": 2},
        {"output_ids": []},
        {"prompt_ids": [-1]},
        {"prompt_ids": [2**31]},
        {"top_ids": [[2], [3]]},
        {"top_ids": [[2]]},
        {"top_ids": 5},
        {"top_probs": [[0, 0]]},
        {"max_new_tokens": "many"},
    ],
)
def test_a_bad_trace_is_named_by_file_and_line(tmp_path, change):
    (path := tmp_path / "mine.jsonl").write_text(json.dumps(TRACE | change))
    with pytest.raises(ValueError, match=r"mine\.jsonl, line 1"):
        list(read_traces([path]))


def test_a_trace_of_format_1_loads_and_is_written_back_the_same(tmp_path):
    line = (
        '{"format_version": 1, "id": "a", "workload": "edit", "model": "m", "max_new_tokens": 9, '
        '"prompt_ids": [1], "output_ids": [2], "top_ids": [[2, 3]], "top_probs": [[0.6, 0.2]]}\n'
    )
    (path := tmp_path / "mine.jsonl").write_text(line)
    (trace,) = read_traces([path])
    assert trace == Trace("a", "edit", "m", 9, **TRACE)
    assert trace.to_line() == line


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("empty.jsonl", b"\n", "no rows"),
        ("latin.jsonl", ROWS.encode("latin-1"), "UTF-8"),
        ("cut.jsonl.gz", gzip.compress(ROWS.encode())[:-12], "gzip"),
        ("damaged.jsonl.gz", gzip.compress(ROWS.encode())[:10] + b"\xff" * 40, "gzip"),
    ],
    ids=["empty", "latin", "cut", "damaged"],
)
def test_an_unreadable_file_is_named(tmp_path, name, data, message):
    (path := tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_prompts([path])
