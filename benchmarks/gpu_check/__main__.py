"""Runs the GPU tests, and times decoding on a random 8B-shaped model with recorded outputs.

The most useful figures come first, so a run that is stopped early still tells the most. Nothing
else runs while a method is timed.
"""

import argparse
import importlib.util
import multiprocessing
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from benchmarks.gpu_check import kinds, worker
from benchmarks.gpu_check.scripted import ROWS
from benchmarks.gpu_check.worker import COMPILED, EAGER, LOOKUP, OURS, Result
from hf_hybrid_spec.machine.interpreting import SWITCH
from tools import toolchain

HERE = Path(__file__).parent
SECONDS = 460  # after which it stops, so that it ends within 8 minutes
TESTS = (
    "tests/backends/cuda/test_attention.py",
    "tests/backends/cuda/test_kernels.py",
    "tests/backends/cuda/test_recurrent.py",
    "tests/backends/cuda/test_graphs.py",
    "tests/backends/cuda/test_pool.py",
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


def report(rows: int, results: dict[str, Result]) -> None:
    """Each method's speed, and ours over each other's."""
    ours = results[OURS].seconds
    workloads = list(ours) if rows == 1 else []
    table(
        [f"batch {rows}, whole calls", "tokens a second", "ours over it", *workloads],
        {
            name: [
                f"{result.tokens / result.seconds.total():.0f}",
                f"{result.seconds.total() / ours.total():.2f}",
                *(f"{result.seconds[load] / ours[load]:.2f}" for load in workloads),
            ]
            for name, result in results.items()
        },
    )


def report_ours(rows: int, result: Result) -> None:
    phases = result.phases
    cells = {
        **{name: 1e3 * phases[name] / result.passes for name in ("draft", "verify", "emit")},
        "prefill, a call": 1e3 * phases["prefill"] / result.calls,
        "first set-up": 1e3 * result.first_setup,
        **{f"a replay of {width}": 1e3 * seconds for width, seconds in result.curve.items()},
        "tokens a pass and row": (result.tokens / rows - result.calls) / result.passes,
    }
    table(["ms, a pass", *cells], {OURS: [f"{value:.2f}" for value in cells.values()]})
    print(*result.advice, sep="\n", flush=True)


def report_kinds(findings: dict[str, kinds.Finding]) -> None:
    ways = next(iter(findings.values())).equal
    table(
        ["equal answers", *ways],
        {
            name: [f"{count} of {finding.answers}" for count in finding.equal.values()]
            for name, finding in findings.items()
        },
    )
    table(
        ["ms", *next(iter(findings.values())).seconds],
        {
            name: [f"{1e3 * seconds:.2f}" for seconds in finding.seconds.values()]
            for name, finding in findings.items()
        },
    )
    for name, finding in findings.items():
        for sentence in finding.advice:
            print(f"{name}: {sentence}", flush=True)


def report_rollouts(rates: dict[str, float]) -> None:
    table(
        ["rollouts, whole calls", "tokens a second", "ours over it"],
        {name: [f"{rate:.0f}", f"{rates[OURS] / rate:.2f}"] for name, rate in rates.items()},
    )


def start_tests(tiny: bool) -> subprocess.Popen[bytes]:
    """Without a GPU, those of the graph runner are part of `make test` already."""
    tests = [test for test in TESTS if not (tiny and "/cuda/" in test)]
    command = [sys.executable, "-m", "pytest", "-q", "--disable-plugin-autoload", *tests]
    command += "-m", "not slow"
    environment = {name: value for name, value in os.environ.items() if name != SWITCH}
    environment["GPU_CHECK_DEVICE"] = "cpu" if tiny else "cuda"
    return subprocess.Popen(command, cwd=HERE.parents[1], env=environment)


def run(settings: worker.Settings, deadline: float) -> int:
    """Returns the exit status of the tests."""

    def left() -> float:
        return max(deadline - time.monotonic(), 0)

    def new_process() -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def ask(function: Callable[..., Any], *args: Any) -> Any:
        return process.submit(function, settings, *args).result(left())

    def compare(rows: int, *methods: str) -> None:
        for method in methods:
            results[rows][method] = ask(worker.measure, method, rows)
        report(rows, results[rows])
        if OURS in methods:
            report_ours(rows, results[rows][OURS])

    def compile_plain(rows: int) -> None:
        seconds = ask(worker.warm_up, COMPILED, rows)
        print(
            f"\nAt batch {rows}, {COMPILED} took {seconds:.0f} s to compile, which is not counted."
        )

    results: dict[int, dict[str, Result]] = defaultdict(dict)
    most_rows, process = len(settings.traces), new_process()
    seconds = ask(worker.compile_kernels)
    print(
        f"Our set-up took {seconds:.1f} s with any compiling and timing, which Triton then keeps."
    )
    process.shutdown()
    process = new_process()
    ask(worker.warm_up, EAGER, 1)
    compare(1, OURS, EAGER)
    compare(most_rows, OURS, EAGER)
    findings = {}
    try:
        for name in kinds.available():
            findings[name] = ask(worker.examine, name)
    finally:
        if findings:
            report_kinds(findings)
    tests = start_tests(settings.tiny)
    compile_plain(1)
    tests.wait(left())
    compare(1, COMPILED)
    compile_plain(most_rows)
    compare(most_rows, COMPILED)
    compare(1, LOOKUP)
    report_rollouts(ask(worker.measure_rollouts))
    if kinds.NF4 in findings:
        print("\nThe same model in NF4:")
        settings, results = replace(settings, is_nf4=True), defaultdict(dict)
        ask(worker.warm_up, EAGER, 1)
        ask(worker.warm_up, OURS, 1)
        compare(1, OURS, EAGER)
    process.shutdown()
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
        count = len(worker.Settings(False, settings.files).traces)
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
    if args.tiny:
        os.environ[SWITCH] = "1"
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
