"""A real local Ray. Only processes that a test started are looked at or killed."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch

from hf_hybrid_spec import GenerateActor
from hf_hybrid_spec.bulk.cluster import connected
from hf_hybrid_spec.bulk.workers import Workers
from hf_hybrid_spec.cli.main import main
from hf_hybrid_spec.data.traces import read_traces
from hf_hybrid_spec.policy.scheduling import throttle
from tests.bulk.test_actor import plain

pytestmark = pytest.mark.ray
COUNT = 100


@pytest.fixture(autouse=True)
def unthrottled_workers(tmp_path, monkeypatch):
    """As `unthrottled`, in every process that a test starts."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        "import wrapt\n"
        "unthrottle = lambda module: setattr(module, 'MAX_DEBT', 0.0)\n"
        f"wrapt.register_post_import_hook(unthrottle, {throttle.__name__!r})\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)


def command(*arguments):
    return [sys.executable, "-m", "hf_hybrid_spec", *map(str, arguments)]


def lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def wait_for(condition, job):
    deadline = time.monotonic() + 300
    while not condition():
        assert job.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.01)


def titles(job):
    found = {}
    for child in job.children(recursive=True):
        with suppress(psutil.Error):
            found[child] = " ".join(child.cmdline())
    return found


def test_a_killed_worker_and_a_killed_job_lose_and_double_nothing(model_folder, tmp_path):
    source, alone, shared = (tmp_path / name for name in ("in.txt", "alone.jsonl", "shared.jsonl"))
    source.write_text("".join(f"prompt {number % 10}\n" for number in range(COUNT)))
    flags = "generate", "--model", model_folder, "--prompts", source, "--max-new-tokens", 24
    flags += "--batch-size", 2, "--output"
    assert main([*map(str, flags), str(alone)]) == 0

    with psutil.Popen(command(*flags, shared)) as job:
        wait_for(lambda: lines(shared) >= 4, job)
        job.kill()
    before = lines(shared)
    with psutil.Popen(command(*flags, shared, "--workers", 2)) as job:
        try:
            wait_for(lambda: lines(shared) >= before + 10, job)
            running = titles(job)
            actors = [child for child, title in running.items() if "(_Actor)" in title]
            assert len(actors) == 2
            actors[0].kill()
            assert lines(shared) < COUNT - 10
            assert not any("dashboard.py" in title for title in running.values())
            assert actors[1].environ()["RAY_USAGE_STATS_ENABLED"] == "0"
            assert job.wait(300) == 0
        finally:
            if job.poll() is None:
                job.kill()

    expected, got = ([json.loads(x) for x in p.read_text().splitlines()] for p in (alone, shared))
    assert sorted((r["id"], r["text"]) for r in got) == sorted(
        (r["id"], r["text"]) for r in expected
    )
    assert len(got) == COUNT
    assert any(row["drafted_tokens"] for row in got[before:])  # how many depends on the load


def test_a_running_cluster_serves_record_and_a_users_own_dataset(model, model_folder, tmp_path):
    texts, output = ["one", "two", "three"], tmp_path / "traces.jsonl"
    (tmp_path / "in.txt").write_text("\n".join(texts))
    with connected(None) as ray:
        flags = "--model", model_folder, "--prompts", "in.txt", "--output", output, "--workers", 1
        flags += "--max-new-tokens", 9, "--batch-size", 2
        address = ray.get_runtime_context().gcs_address
        assert address.startswith("127.0.0.1:")
        subprocess.run(
            command("record", *flags, "--ray-address", address), cwd=tmp_path, check=True
        )
        items = [{"messages": [{"role": "user", "content": text}]} for text in texts]
        options = {"fn_constructor_kwargs": {"model": model_folder, "max_new_tokens": 9}}
        options["compute"] = ray.data.ActorPoolStrategy(size=1)
        rows = ray.data.from_items(items).map_batches(GenerateActor, batch_size=2, **options)
        answers = {row["messages"][0]["content"]: row["generated_text"] for row in rows.take_all()}
    assert answers == {text: plain(model, text, 9) for text in texts}
    traces = list(read_traces([output]))
    assert sorted(trace.id for trace in traces) == ["1", "2", "3"]
    for trace in traces:
        ids = model.generate(torch.tensor([trace.prompt_ids]), max_new_tokens=9)
        assert ids[0].tolist() == trace.prompt_ids + trace.output_ids


def test_a_batch_that_kills_every_worker_ends_the_job():
    results = Workers(1, None, "cpu").map(lambda: lambda _: os._exit(1), lambda: ["batch"], 1, 1)
    with pytest.raises(ValueError, match="4 workers died on one batch"):
        list(results)
