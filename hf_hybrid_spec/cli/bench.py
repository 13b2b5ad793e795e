"""`hf-hybrid-spec bench`."""

import hashlib
import importlib.util
import platform
from argparse import Namespace
from dataclasses import asdict
from functools import partial
from itertools import chain, groupby, islice, zip_longest
from pathlib import Path
from typing import Any

import torch
import transformers
from rich.console import Console
from rich.progress import Progress

from hf_hybrid_spec.bench import methods, report, runs
from hf_hybrid_spec.bench.methods import CEILING, PLAIN, Method, make_method
from hf_hybrid_spec.bench.recommendation import recommend
from hf_hybrid_spec.bench.results import Results, prompts_of_run
from hf_hybrid_spec.bench.summary import Row, explain, summarize
from hf_hybrid_spec.bench.timing import Case
from hf_hybrid_spec.cli.history import HistoryFiles
from hf_hybrid_spec.cli.loading import (
    BUILTIN_PROMPTS,
    encode,
    for_own_forward,
    load_companion,
    load_model,
)
from hf_hybrid_spec.data.batches import EncodedPrompt
from hf_hybrid_spec.data.prompts import Prompt, read_prompts
from hf_hybrid_spec.data.traces import Trace, read_traces
from hf_hybrid_spec.generator.arguments import resolve_predictor
from hf_hybrid_spec.policy.cost import FixedCost
from hf_hybrid_spec.policy.estimation.shapes import shapes_of
from hf_hybrid_spec.policy.sources.history import History
from hf_hybrid_spec.target.loading import load_tokenizer, weights_digest

WARM_UP = "List the twelve months, each as a line of the form: Month number 1 is called January."
WARM_UP_TOKENS = 48
# The flags that a replay refuses, with the values that they have when they are not given.
_NOT_IN_REPLAY = dict.fromkeys(["prompts", "field", "assistant", "companion"]) | {
    "temperature": 0,
    "batch_size": 1,
}


def run(arguments: Namespace) -> int:
    if arguments.output is not None and arguments.output.suffix != ".json":
        raise ValueError("--output must end in .json; the plot is written beside it.")
    # Wider than any table, which would otherwise be cut to fit a terminal, or 80 columns in a file.
    console = Console(highlight=False, markup=False, soft_wrap=True, width=1000)
    warm = HistoryFiles.read(arguments.history or [])
    if warm.saved and any(name.startswith("arctic") for name in arguments.methods or ()):
        raise ValueError("The arctic methods cannot read a saved History; give --history traces.")
    if arguments.traces:
        return _replay(arguments, warm, console)
    return _time(arguments, warm, console)


def _time(arguments: Namespace, warm: HistoryFiles, console: Console) -> int:
    output = arguments.output or Path("bench.json")
    paths = arguments.prompts or [BUILTIN_PROMPTS]
    read = partial(
        read_prompts, paths, arguments.limit, arguments.field, encoding=arguments.encoding
    )
    prompts, digest = prompts_of_run(output, read)
    results = Results(output, _settings(arguments, digest, warm))
    options = {"predictor": resolve_predictor(arguments.predictor), "cost": arguments.cost}
    tokenizer = load_tokenizer(arguments.model)
    results.admit_weights(weights_digest(arguments.model))
    *jobs, first = encode(arguments, [*prompts, Prompt.from_text(WARM_UP)], tokenizer)
    _refuse_seen([job.ids for job in jobs], warm.traces)
    history = warm.history(tokenizer)
    loaded = for_own_forward(arguments)
    assistant = load_model(loaded, "assistant")
    companion = load_companion(loaded, assistant)
    names = arguments.methods or methods.timed(assistant is not None, companion is not None)
    if assistant and not (arguments.methods or methods.stock_arguments(assistant, tokenizer)):
        names.remove("assistant")
    chosen = [
        make_method(name, assistant, warm.traces, companion, tokenizer=tokenizer, **options)
        for name in dict.fromkeys([PLAIN, *names])
    ]
    single = [method.name for method in chosen if method.arguments]
    if arguments.batch_size > 1 and single:
        console.print(f"Leaving out {', '.join(single)}: Transformers runs those on one row only.")
        chosen = [method for method in chosen if not method.arguments]
    model = load_model(loaded)
    cases = _cases(arguments, jobs)
    if results.measurements:
        console.print(
            f"Resuming {results.path}. To measure everything again, delete it or change --output."
        )
    budget = min(first.budget, WARM_UP_TOKENS)
    warm_up = Case(0, "warm-up", [first.ids], budget, arguments.temperature)
    # Redrawing from a thread would take a core from the method that is being timed.
    with Progress(console=Console(stderr=True), auto_refresh=False) as progress:
        task = progress.add_task("timing", total=len(cases) * len(chosen))
        for _ in runs.timed(model, chosen, cases, warm_up, history, results):
            progress.update(task, advance=1, refresh=True)
    title = f"{arguments.model}, {str(model.dtype).removeprefix('torch.')}, {model.device}"
    rows = _report(results, chosen, title, console, history, timed=True)
    for line in explain(rows):
        console.print(line)
    console.print(recommend(rows, results.measurements, chosen))
    return int(model.dtype is torch.float32 and any(row.equal < row.compared for row in rows))


def _replay(arguments: Namespace, warm: HistoryFiles, console: Console) -> int:
    for flag, unset in _NOT_IN_REPLAY.items():
        if getattr(arguments, flag) != unset:
            raise ValueError(f"--{flag.replace('_', '-')} does not apply to a replay of --traces.")
    if arguments.cost is None:
        raise ValueError("A replay needs --cost, such as 1:0.07,12:0.1,64:0.35, or 1:0.02 if flat.")
    cost = FixedCost(arguments.cost)
    predictor = resolve_predictor(arguments.predictor)
    traces = [
        trace.shortened(arguments.max_new_tokens)
        for path in arguments.traces
        for trace in islice(read_traces([path]), arguments.limit)
    ]
    _refuse_seen([trace.prompt_ids for trace in traces], warm.traces)
    chosen = []
    for name in dict.fromkeys([PLAIN, *(arguments.methods or methods.REPLAYED)]):
        method = make_method(
            "default" if name == CEILING else name, None, warm.traces, predictor=predictor
        )
        if method.generator is None and name != PLAIN:
            raise ValueError(f"{name!r} can only be timed. For prompt lookup, use lookup-10+fast.")
        chosen.append(Method(name, generator=method.generator))
    digest = hashlib.sha256(repr(traces).encode()).hexdigest()
    results = Results(arguments.output, _settings(arguments, digest, warm))
    tokenizer = load_tokenizer(arguments.model)
    history = warm.history(tokenizer)
    with Progress(console=Console(stderr=True)) as progress:
        replays = runs.replayed(chosen, traces, history, shapes_of(tokenizer), cost)
        total = len(chosen) * len(traces)
        results.measurements = list(progress.track(replays, total, description="replaying"))
    title = f"{arguments.model}, simulated by replay"
    _report(results, chosen, title, console, history, timed=False)
    return 0


def _cases(arguments: Namespace, jobs: list[EncodedPrompt]) -> list[Case]:
    """A case for each prompt or, with --batch-size, for each batch. Batches mix the workloads."""
    size = arguments.batch_size
    if size > 1:
        groups = [list(group) for _, group in groupby(jobs, key=lambda job: job.prompt.workload)]
        jobs = [job for job in chain(*zip_longest(*groups)) if job]
    cases: list[Case] = []
    for start in range(0, len(jobs), size):
        prompts, ids, budgets = zip(*jobs[start : start + size], strict=True)
        name = prompts[0].workload if size == 1 else f"batch of {len(ids)}"
        cases.append(Case(len(cases), name, list(ids), min(budgets), arguments.temperature))
    return cases


def _refuse_seen(prompts: list[list[int]], warm: list[Trace]) -> None:
    if seen := {tuple(ids) for ids in prompts} & {tuple(trace.prompt_ids) for trace in warm}:
        raise ValueError(
            f"--history already holds the answers to {len(seen)} of these prompts, which would "
            "flatter the cache. Warm it on other prompts."
        )


def _settings(arguments: Namespace, inputs_digest: str, warm: HistoryFiles) -> dict[str, Any]:
    """All that must be the same for two runs to share a file."""
    flags = ("model", "assistant", "predictor", "max_new_tokens", "batch_size", "temperature")
    history = repr(warm.traces).encode() + (warm.saved.read_bytes() if warm.saved else b"")
    return {flag: getattr(arguments, flag) for flag in (*flags, "companion", "dtype", "device")} | {
        "cost": str(arguments.cost),
        "prompts": inputs_digest,
        "history": hashlib.sha256(history).hexdigest(),
        "machine": f"{platform.machine()}, {torch.get_num_threads()} threads",
        "versions": f"torch {torch.__version__}, transformers {transformers.__version__}",
    }


def _report(
    results: Results,
    chosen: list[Method],
    title: str,
    console: Console,
    history: History,
    timed: bool,
) -> list[Row]:
    rows = summarize(results.measurements, [method.name for method in chosen])
    results.save([asdict(row) for row in rows])
    console.print(report.table(rows, title, timed))
    for note in report.notes(rows):
        console.print(note)
    if known := runs.count_known(results.measurements, history):
        console.print(f"--history already holds {known} of the outputs, so drafts look too good.")
    if results.path is not None:
        console.print(f"Wrote {results.path}.")
        if importlib.util.find_spec("matplotlib") is None:
            console.print("For a plot, install matplotlib (the `bench` extra) and run this again.")
        else:
            report.plot(rows, title, results.path.with_suffix(".png"))
            console.print(f"Wrote {results.path.with_suffix('.png')}.")
    return rows
