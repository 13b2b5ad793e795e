"""Runs the GPU tests, and times decoding on a random 8B-shaped model with recorded outputs.

Two processes, the peers' and ours, compile and rehearse side by side. Then each is timed alone.
"""

import argparse
import importlib.util
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import transformers

from benchmarks.gpu_check import worker
from benchmarks.gpu_check.scripted import ROWS
from benchmarks.gpu_check.worker import COMPILED, EAGER, LOOKUP, OURS, OURS_EAGER, Result
from tools import toolchain

HERE = Path(__file__).parent
SECONDS = 460  # after which it stops, so that it ends within 8 minutes
TESTS = (
    "tests/device/test_gpu.py",
    "tests/backends/test_architectures.py::test_on_a_gpu_with_the_drafter_on_the_cpu",
    "tests/drafters/eagle3/test_drafting.py::test_a_head_follows_the_target_to_a_gpu",
    "tests/drafters/companion/test_companion.py::test_on_another_device_than_the_target",
)


def build_drafting_code() -> None:
    """A GPU machine may lack `ziglang`, but it has the C compiler that Triton needs."""
    if importlib.util.find_spec("ziglang") is None:
        toolchain.built("drafting", compiler=["cc"])


def table(heads: list[str], rows: dict[str, list[str]]) -> None:
    print(f"\n| {' | '.join(heads)} |\n|---|" + "---:|" * (len(heads) - 1))
    for name, cells in rows.items():
        print(f"| {' | '.join([name, *cells])} |", flush=True)


def phase_cells(rows: int, result: Result) -> list[str]:
    seconds = result.phases
    return [
        *(f"{1e3 * seconds[phase] / result.passes:.2f}" for phase in ("draft", "verify", "emit")),
        *(f"{1e3 * seconds[phase] / result.calls:.1f}" for phase in ("setup", "prefill")),
        f"{(result.tokens / rows - result.calls) / result.passes:.2f}",
    ]


def report(rows: int, results: dict[str, Result]) -> None:
    seconds = {name: result.seconds.total() for name, result in results.items()}
    ours = {name: result for name, result in results.items() if result.passes}
    table(
        [f"batch {rows}, whole calls", "tokens a second", f"over {EAGER}", f"over {COMPILED}"],
        {
            name: [f"{result.tokens / seconds[name]:.0f}"]
            + [f"{seconds[peer] / seconds[name]:.2f}" for peer in (EAGER, COMPILED)]
            for name, result in results.items()
        },
    )
    if rows == 1:
        plain = results[COMPILED].seconds
        table(
            [f"over {COMPILED}", *plain],
            {
                name: [f"{plain[load] / results[name].seconds[load]:.2f}" for load in plain]
                for name in (LOOKUP, *ours)
            },
        )
    heads = ["ms", "drafting a pass", "verifying", "emitting", "setup a call", "prefill"]
    table(
        [*heads, "tokens a pass and row"],
        {name: phase_cells(rows, result) for name, result in ours.items()},
    )
    table(
        ["ms a pass, by width", *map(str, ours[OURS].curve)],
        {name: [f"{1e3 * t:.2f}" for t in result.curve.values()] for name, result in ours.items()},
    )


def run(settings: worker.Settings, deadline: float) -> int:
    """Returns the exit status of the tests."""

    def left() -> float:
        return max(deadline - time.monotonic(), 0)

    command = [sys.executable, "-m", "pytest", "-q", "--disable-plugin-autoload", *TESTS]
    device = {"GPU_CHECK_DEVICE": "cpu" if settings.tiny else "cuda"}
    tests = subprocess.Popen(command, cwd=HERE.parents[1], env=os.environ | device)
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(2)]
    for rows in worker.PROMPTS:
        peers = [EAGER, COMPILED, LOOKUP][: 3 if rows == 1 else 2]  # lookup takes no batch
        sides = list(zip(pools, (peers, [OURS_EAGER, OURS]), strict=True))
        rehearsals = [
            pool.submit(worker.measure, settings, methods, rows, True) for pool, methods in sides
        ]
        for rehearsal in rehearsals:
            rehearsal.result(left())
        tests.wait(left())
        results: dict[str, Result] = {}
        for pool, methods in sides:
            results |= pool.submit(worker.measure, settings, methods, rows).result(left())
        report(rows, results)
    for pool in pools:
        pool.shutdown()
    return tests.returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a tiny model on the CPU, as a test")
    parser.add_argument("--traces", type=Path, nargs="+", default=[HERE / "traces.jsonl.gz"])
    parser.add_argument("--seconds", type=float, default=SECONDS, help="when to stop")
    args = parser.parse_args()
    start, settings = time.monotonic(), worker.Settings(args.tiny, tuple(args.traces))
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("PyTorch sees no CUDA device. `--tiny` runs without one.")
    try:
        count = len(settings.traces)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if count < ROWS:
        parser.error(f"--traces must hold at least {ROWS} traces, not {count}.")
    limit = (worker.TINY if args.tiny else worker.EIGHT_B)["vocab_size"] - 16
    if any(
        max(ids) >= limit
        for t in settings.traces
        for ids in (t.prompt_ids, t.output_ids, *t.top_ids)
    ):
        parser.error(f"--traces must hold only token ids below {limit}.")
    device = "the CPU, whose times say nothing" if args.tiny else torch.cuda.get_device_name()
    print(f"PyTorch {torch.__version__}, Transformers {transformers.__version__}, on {device}")
    build_drafting_code()
    try:
        status = run(settings, start + args.seconds)
    except (TimeoutError, subprocess.TimeoutExpired):
        sys.exit(f"Stopped after {args.seconds:.0f} s, before the end. `--seconds` gives more.")
    finally:
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.terminate()
    print(
        f"\nThe tests {'FAILED' if status else 'passed'}. {time.monotonic() - start:.0f} s in all."
    )
    sys.exit(status)


if __name__ == "__main__":
    main()
