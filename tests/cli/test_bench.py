import json
from pathlib import Path

import pytest

from hf_hybrid_spec import History
from hf_hybrid_spec.bench import runs
from hf_hybrid_spec.bench.methods import TIMED, Method, make_method
from hf_hybrid_spec.bench.recommendation import recommend
from hf_hybrid_spec.bench.results import Measurement
from hf_hybrid_spec.bench.summary import summarize
from tests import tiny


@pytest.fixture
def bench(run, model_folder):
    return lambda *arguments, **options: run(
        "bench", "--model", model_folder, *arguments, **options
    )


def summary(path="bench.json"):
    rows = json.loads(Path(path).read_text())["summary"]
    return {(row["workload"], row["method"]): row for row in rows}


def widths(method, path="bench.json"):
    measurements = json.loads(Path(path).read_text())["measurements"]
    (measurement,) = [row for row in measurements if row["method"] == method]
    assert max(measurement["widths"]) > 1
    return measurement["widths"]


def test_every_method_is_timed_and_checked(bench, model_folder, prompt_file):
    files = prompt_file("first", "abcabcabc"), prompt_file("second", "hello")
    result = bench("--prompts", *files, "--assistant", model_folder, "--cost", "1:1")
    rows = summary()
    assert set(rows) == {(w, method) for w in ("first", "second", "all") for method in TIMED}
    assert all(row["equal"] == row["compared"] > 0 for row in rows.values())
    assert rows["all", "plain"]["tokens_per_pass"] == rows["all", "plain"]["decode"] == 1
    assert rows["all", "default"]["tokens_per_pass"] > 2
    assert rows["all", "no-draft"]["tokens_per_pass"] == 1
    assert rows["all", "default"]["runners"] == ["fused"] and not rows["all", "plain"]["runners"]
    alone, whole = (rows["all", name]["whole"] for name in ("no-draft", "default"))
    *_, explanation, recommendation = lines = result.out.splitlines()
    assert f"{alone:.2f}x without" in explanation and f"by {whole / alone:.2f}." in explanation
    assert recommendation.startswith("Recommended:")
    headers = "method decode spread tok/s tok/pass drafted whole first s GB equal runner"
    assert headers in [" ".join(line.split()) for line in lines]
    assert Path("bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("flags", [("--batch-size", 2), ("--temperature", 0.7)])
def test_batches_and_sampling_are_checked_too(bench, flags):
    bench("--max-new-tokens", 12, "--methods", "lookup-10", "default", *flags)
    assert list(summary().values())[-1]["equal"] == 4


def test_an_interrupted_run_resumes(bench, prompt_file, monkeypatch):
    arguments = "--prompts", prompt_file("mine", "one", "two"), "--methods", "default"
    measure, timed, interruptions = runs.measure, [], [KeyboardInterrupt]

    def spy(model, method, case):
        if case.index == 1 and interruptions:
            raise interruptions.pop()
        timed.extend([(case.index, method.name)] * (case.workload == "mine"))
        return measure(model, method, case)

    monkeypatch.setattr(runs, "measure", spy)
    bench(*arguments, status=130)
    assert "Resuming bench.json" in bench(*arguments).out
    assert timed == [(0, "plain"), (0, "default"), (1, "default"), (1, "plain")]
    assert summary()["mine", "default"]["equal"] == 2
    assert (
        "other settings (max_new_tokens)" in bench(*arguments, "--max-new-tokens", 5, status=1).err
    )


def test_a_different_output_fails_the_run(bench, prompt_file, monkeypatch):
    measure = runs.measure

    def corrupt(model, method, case):
        measurement = measure(model, method, case)
        measurement.outputs[0][3] ^= method.name == "default"
        return measurement

    monkeypatch.setattr(runs, "measure", corrupt)
    result = bench("--prompts", prompt_file("mine", "one"), "--methods", "default", status=1)
    assert "default: 1 of 1 outputs differ" in result.out


def test_replay_counts_the_passes_of_a_live_run(run, bench, model_folder, prompt_file, monkeypatch):
    measure = runs.measure  # replay has no warm-up call, from which the calibration would learn
    monkeypatch.setattr(runs, "measure", lambda *a: a[2].workload == "mine" and measure(*a))
    prompts, earlier = prompt_file("mine", "abcabcabc"), prompt_file("earlier", "xyz", "hello")
    for path in prompts, earlier:
        run("record", "--model", model_folder, "--prompts", path, "--output", f"{path.stem}.gz")
    common = "--history", "earlier.gz", "--cost", "1:1,64:2", "--methods", "suffix", "score"
    bench("--prompts", prompts, *common)
    result = bench("--traces", "mine.gz", "--output", "replay.json", *common, "default", "ceiling")
    assert "simulated" in result.out
    live, replay = summary(), summary("replay.json")
    assert widths("suffix", "replay.json") == widths("suffix")
    assert widths("score", "replay.json") == widths("score")
    key = "mine", "score"  # the first method's passes include the probe's
    assert replay[key]["tokens_per_pass"] == live[key]["tokens_per_pass"] > 1
    assert replay["mine", "ceiling"]["decode"] == max(row["decode"] for row in replay.values())
    assert "already holds" in bench("--traces", "earlier.gz", *common, status=1).err


def test_a_saved_history_is_drafted_from_and_a_known_answer_is_noted(bench, prompt_file, model):
    tokenizer, history = tiny.tokenizer(), History()
    history.warm(
        model.generate(**tokenizer("one", return_tensors="pt"), max_new_tokens=20)[:, -20:]
    )
    history.save("named like traces.jsonl", tokenizer)
    flags = "--prompts", prompt_file("mine", "one"), "--max-new-tokens", 20, "--cost", "1:1"
    flags += "--methods", "suffix", "--history", "named like traces.jsonl"
    assert "already holds 1 of the outputs" in bench(*flags).out
    assert summary()["mine", "suffix"]["tokens_per_pass"] > 3
    assert "only one saved" in bench(*flags, flags[-1], status=1).err
    History().save(flags[-1])
    assert "other settings (history)" in bench(*flags, status=1).err


def measured(method, workload, case, seconds):
    return Measurement(method, workload, case, 11, 10, 11, seconds, 1.0, outputs=[[1]])


def test_workloads_weigh_the_same_and_decoding_leaves_out_the_first_pass():
    cases = [("a", 0, 1.0), ("a", 1, 4.0), ("b", 2, 8.0)]
    rows = summarize(
        [measured("plain", workload, case, 8.0) for workload, case, _ in cases]
        + [measured("default", *case) for case in cases],
        ["default"],
    )
    assert [row.decode for row in rows] == pytest.approx([4, 1, 2])
    assert rows[0].spread == pytest.approx((2, 8))
    assert rows[0].whole == pytest.approx((9 / 2 * 9 / 5) ** 0.5)


ATTACH, RECYCLED = "Recommended: hf_hybrid_spec.attach(model),", "sources=['recycled']"


@pytest.mark.parametrize(
    ("default", "recycled", "advice", "doubt"),
    [
        ([4.0, 4.2, 3.9], [5.0] * 3, ATTACH, None),
        ([9.0, 9.1, 8.9], [9.0] * 3, "Recommended: plain generate()", None),
        ([4.0, 4.2, 3.9], [2.0, 2.2, 2.1], RECYCLED, None),
        ([4.0], [2.0], ATTACH, "Fewer than 3 timings of each method cannot tell"),
        ([9.0], [9.0], ATTACH, "Fewer than 3 timings of each method cannot tell"),
        ([4.0, 4.2, 3.9], [1.5, 4.4, 4.0], ATTACH, "cannot tell whether 'recycled' is faster"),
        ([4.0, 9.0, 8.0], [9.0] * 3, ATTACH, "cannot tell whether that is faster than plain"),
    ],
)
def test_the_recommendation_follows_the_clock_only_as_far_as_that_can_tell(
    default, recycled, advice, doubt
):
    seconds = {"plain": [8.0] * len(default), "recycled": recycled, "default": default}
    timings = [
        measured(method, "a", case, taken)
        for method in seconds
        for case, taken in enumerate(seconds[method])
    ]
    methods = [Method("plain", ""), *(make_method(name, None, []) for name in [*seconds][1:])]
    text = recommend(summarize(timings, [*seconds]), timings, methods)
    assert advice in text and (RECYCLED in text) == (advice == RECYCLED)
    assert doubt in text if doubt else "cannot tell" not in text
