"""`hf-hybrid-spec train`."""

import importlib.util
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from hf_hybrid_spec.data.traces import Trace, read_traces
from hf_hybrid_spec.policy.cost import FixedCost
from hf_hybrid_spec.policy.estimation.card import FIGURES, figure_cells
from hf_hybrid_spec.policy.estimation.predictor import PayoffPredictor, parts_of
from hf_hybrid_spec.policy.estimation.shapes import shapes_of
from hf_hybrid_spec.storage import hub
from hf_hybrid_spec.target.loading import load_tokenizer
from hf_hybrid_spec.training.fit import Corpus, fit_predictor

ENOUGH_TOKENS, ENOUGH_PROMPTS = 20_000, 50
PLOT = "evaluation.png"


def run(arguments: Namespace) -> int:
    if not all(map(importlib.util.find_spec, ("sklearn", "matplotlib"))):
        raise ValueError("Training needs scikit-learn and matplotlib: install the `train` extra.")
    from hf_hybrid_spec.training import evaluate, plot

    hub.check_destination(arguments.output)
    cost = FixedCost(arguments.cost)
    errors = Console(stderr=True, markup=False, soft_wrap=True)
    corpora = by_model(read_traces(arguments.traces), arguments.model)
    _warn_if_small(corpora, errors)
    corpora, apart = evaluate.split(corpora, arguments.held_out)
    start = None if arguments.from_scratch else PayoffPredictor.default()
    with errors.status("replaying and fitting", refresh_per_second=1) as status:
        predictor = fit_predictor(corpora, start)
        parts = parts_of(predictor)
        parts.about.update(_about(corpora, arguments.model, tuned=start is not None))
        pictures = {}
        if any(apart):
            status.update("evaluating")
            evaluation = evaluate.compare(predictor, corpora, apart, cost)
            parts.about["evaluation"] = evaluation.summary()
            pictures[PLOT] = plot.png(evaluation)
    hub.save(arguments.output, parts.files(arguments.output.resolve().name) | pictures)
    if not pictures:
        (arguments.output / PLOT).unlink(missing_ok=True)  # it would describe earlier weights
    _report(parts.about, arguments.output)
    return 0


def by_model(traces: Iterable[Trace], unnamed: str | None) -> list[Corpus]:
    groups = defaultdict(list)
    for trace in traces:
        if not (trace.model or unnamed):
            raise ValueError(f"Trace {trace.id} does not name its model; give it with --model.")
        groups[trace.model or str(unnamed)].append(trace)
    return [(groups[name], shapes_of(_tokenizer(name, unnamed))) for name in sorted(groups)]


def _tokenizer(name: str, otherwise: str | None) -> Any:
    try:
        return load_tokenizer(name)
    except ValueError as error:
        if otherwise in (None, name):
            raise ValueError(f"{error}\nIf the traces' model has moved, give --model.") from error
        return load_tokenizer(str(otherwise))


def _warn_if_small(corpora: list[Corpus], console: Console) -> None:
    tokens = sum(len(trace.output_ids) for traces, _ in corpora for trace in traces)
    prompts = len({hash(tuple(trace.prompt_ids)) for traces, _ in corpora for trace in traces})
    if tokens < ENOUGH_TOKENS or prompts < ENOUGH_PROMPTS:
        console.print(
            f"Warning: too little data ({tokens:,} output tokens, {prompts} prompts), so the "
            f"result may be chance. Record at least {ENOUGH_TOKENS:,} and {ENOUGH_PROMPTS}."
        )


def _about(corpora: list[Corpus], unnamed: str | None, tuned: bool) -> dict[str, Any]:
    traces = [trace for corpus_traces, _ in corpora for trace in corpus_traces]
    names = {trace.model or str(unnamed) for trace in traces}
    return {
        # The card may be published, so it gives a local folder's name without its path.
        "targets": sorted(Path(n).name if Path(n).is_absolute() else n for n in names),
        "tuned": tuned,
        "tokens": sum(len(trace.output_ids) for trace in traces),
        "workloads": dict(sorted(Counter(trace.workload for trace in traces).items())),
    }


def _report(about: dict[str, Any], folder: Path) -> None:
    console = Console(highlight=False, markup=False, soft_wrap=True)
    console.print(f"Trained on {about['tokens']:,} tokens, and saved to {folder}.")
    if "evaluation" not in about:
        console.print("No prompts were held apart, so there are no figures.")
        return
    table = Table("", *(heading for heading, _ in FIGURES.values()), box=box.SIMPLE_HEAD)
    for name, row in about["evaluation"]["figures"].items():
        table.add_row(name, *figure_cells(row))
    console.print(about["evaluation"]["method"])
    console.print(table)
    console.print(f"{about['evaluation']['verdict']} The plot is {folder / PLOT}.")
