import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from hf_hybrid_spec import HybridCandidateGenerator, capture_traces
from hf_hybrid_spec.data.trace_file import TraceFile
from hf_hybrid_spec.data.traces import Trace, read_traces
from tests import tiny

ROW = {"prompt_ids": [1], "output_ids": [2], "top_ids": [[2, 3]], "top_probs": [[0.6, 0.2]]}
TRACES = [Trace(str(number), "mine", "m", 9, **ROW) for number in range(3)]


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
        {"top_probs": [[float("nan"), 0.5]]},
        {"max_new_tokens": "many"},
    ],
)
def test_a_bad_trace_is_named_by_file_and_line(tmp_path, change):
    (path := tmp_path / "mine.jsonl").write_text("\n" + json.dumps(ROW | change))
    with pytest.raises(ValueError, match=r"mine\.jsonl, line 2"):
        list(read_traces([path]))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("empty.jsonl", b"\n", "no traces"),
        ("blank.gz", gzip.compress(b"\n" * 2**21), "blank characters"),
        ("cut.jsonl", json.dumps(ROW).encode()[:-3], "not valid JSON"),
        ("cut.jsonl.gz", gzip.compress(json.dumps(ROW).encode())[:-12], "gzip"),
        ("damaged.jsonl.gz", gzip.compress(b"")[:10] + b"\xff" * 40, "gzip"),
    ],
    ids=["empty", "blank", "cut", "cut gzip", "damaged gzip"],
)
def test_an_unreadable_file_is_named(tmp_path, name, data, message):
    (path := tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        list(read_traces([path]))


@pytest.mark.parametrize("name", ["mine.jsonl", "mine.jsonl.gz"])
def test_a_kill_at_any_byte_loses_only_the_batch_in_flight(tmp_path, name):
    file = TraceFile(path := tmp_path / name)
    file.append(TRACES[:1])
    safe = path.stat().st_size
    file.append(TRACES[1:])
    data = path.read_bytes()
    for size in range(len(data) + 1):
        path.write_bytes(data[:size])
        file = TraceFile(path)
        assert len(file.existing) >= (size >= safe)
        file.append(TRACES[len(file.existing) :])
        assert list(read_traces([path])) == TRACES


@pytest.mark.parametrize("name", ["mine.jsonl", "mine.gz"])
@pytest.mark.parametrize("text", ['{"prompt": "hi"}', "notes\n", "x"])
def test_another_kind_of_file_is_left_alone(tmp_path, name, text):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match="mine"):
        TraceFile(path)
    assert path.read_text() == text


def test_captured_traces_hold_what_live_calls_wrote(model, batch, tmp_path):
    plain = model.generate(**batch, max_new_tokens=30)
    generator, path = tiny.primed(plain), tmp_path / "live.jsonl"
    with capture_traces(generator, path):
        tiny.assert_same(model, batch, generator)
    tiny.assert_same(model, batch, generator)
    traces = list(read_traces([path]))
    assert [len(trace.prompt_ids) for trace in traces] == [9, 4, 13]
    assert [trace.output_ids for trace in traces] == plain[:, 13:].tolist()
    assert all([top[0] for top in trace.top_ids] == trace.output_ids for trace in traces)


def test_threads_capture_into_one_file(model, inputs, tmp_path):
    generator, path = HybridCandidateGenerator(), tmp_path / "live.jsonl.gz"
    options = {**inputs, "max_new_tokens": 9, "candidate_generator": generator}
    for _ in range(2):
        with capture_traces(generator, path), ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: model.generate(**options), range(4)))
    assert sorted(int(trace.id) for trace in read_traces([path])) == list(range(1, 9))


def test_a_capture_that_fails_does_not_cost_the_output(model, inputs, tmp_path):
    generator, path = tiny.primed(model.generate(**inputs, max_new_tokens=30)), tmp_path / "live"
    with capture_traces(generator, path), pytest.warns(UserWarning, match="not captured"):
        path.unlink()
        path.mkdir()
        tiny.assert_same(model, inputs, generator)
