"""What each release wrote, by its own commands, opens and resumes. Never remake these files.

Each folder of `released` is named for the commit that wrote it, from the prompts and the model
that lie beside it. Those prompts hold what today's reader would refuse, or read otherwise.
"""

import json
import platform
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.cli.main import main
from hf_hybrid_spec.data.traces import read_traces

RELEASED = Path(__file__).with_name("released")
each_release = pytest.mark.parametrize("release", ["d988f6d", "97d10eb", "2e9f768"])


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))


def run(command, *arguments):
    assert main([command, "--model", "model", "--max-new-tokens", "8", *map(str, arguments)]) == 0


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@each_release
@pytest.mark.parametrize(
    ("name", "source", "rows"),
    [("answers", ["prompts.jsonl"], 3), ("tickets", ["tickets.csv", "--field", "description"], 2)],
)
def test_a_bulk_job_goes_on(release, name, source, rows):
    output, folder = Path(release, f"{name}.jsonl"), str(Path("model").resolve())
    edit(Path(f"{output}.settings.json"), lambda settings: settings.update(model=folder))
    before = output.read_text()
    for _ in range(2):
        run("generate", "--output", output, "--prompts", *source)
    lines = output.read_text().splitlines(keepends=True)
    assert "".join(lines[:-1]) == before and len(lines) == rows
    assert json.loads(lines[-1])["new_tokens"] == 8


@each_release
def test_a_benchmark_goes_on(release):
    """It resumes only on the machine and the libraries that it began with."""
    path = Path(release, "bench.json")
    here = {
        "machine": f"{platform.machine()}, {torch.get_num_threads()} threads",
        "versions": f"torch {torch.__version__}, transformers {transformers.__version__}",
    }
    edit(path, lambda results: results["settings"].update(here))
    before = json.loads(path.read_text())["measurements"]
    run("bench", "--prompts", "prompts.jsonl", "--output", path, "--methods", "suffix", "default")
    after = json.loads(path.read_text())["measurements"]
    assert len(before) == 6 and len(after) == 9
    assert all(old.items() <= new.items() for old, new in zip(before, after, strict=False))
    plain = [measurement["outputs"] for measurement in before if measurement["method"] == "plain"]
    assert [measurement["outputs"] for measurement in after[6:]] == plain


@each_release
def test_traces_open(release):
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    traces = list(read_traces([Path(release, "traces.jsonl")]))
    assert len(traces) == 2
    for trace in traces:
        plain = model.generate(torch.tensor([trace.prompt_ids]), max_new_tokens=8)
        assert trace.output_ids == plain[0, -8:].tolist() and len(trace.top_ids) == 8


def test_a_state_folders_history_is_drafted_from():
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    inputs = transformers.AutoTokenizer.from_pretrained("model")(
        "Remember this.", return_tensors="pt"
    )
    generator = HybridCandidateGenerator(state_dir="2e9f768/state", cost={1: 1.0})
    output = model.generate(**inputs, max_new_tokens=30, candidate_generator=generator)
    assert output.equal(model.generate(**inputs, max_new_tokens=30))
    assert generator.last_stats.accepted.total() > 20
