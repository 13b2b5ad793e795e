"""`hf-hybrid-spec calibrate`."""

import importlib.util
import io
from argparse import Namespace
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import track

from hf_hybrid_spec.bulk.record import TraceRecorder
from hf_hybrid_spec.cli.loading import encode, for_own_forward, load_generator, load_model
from hf_hybrid_spec.data.prompts import read_prompts
from hf_hybrid_spec.data.traces import Trace, read_traces
from hf_hybrid_spec.drafters.auto import is_auto
from hf_hybrid_spec.drafters.companion.profiling import ACCEPTED, information, profile
from hf_hybrid_spec.drafters.companion.table import AgreementTable
from hf_hybrid_spec.drafters.loading import kind_of
from hf_hybrid_spec.generator import saving
from hf_hybrid_spec.generator.generator import setup_of
from hf_hybrid_spec.storage import hub
from hf_hybrid_spec.target.loading import load_tokenizer
from hf_hybrid_spec.target.vocabulary import check_same_tokens

PLOT = "calibration.png"
ENOUGH_POSITIONS = 2000


def run(arguments: Namespace) -> int:
    if bool(arguments.prompts) == bool(arguments.traces):
        raise ValueError(
            "Give either --prompts for the target to answer, or --traces of its answers."
        )
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("The heat map needs matplotlib: install the `bench` extra.")
    hub.check_destination(arguments.output)
    arguments = for_own_forward(arguments)
    tokenizer = load_tokenizer(arguments.model)
    train, test = _read(arguments, tokenizer)
    saved = arguments.output if hub.is_ours(arguments.output / hub.CONFIG) else None
    setup = setup_of(load_generator(arguments, tokenizer, saved))  # all but the table is kept
    if is_auto(setup.assistant):
        raise ValueError('--assistant cannot be "auto" here; the table then learns online.')
    kind = kind_of(setup.assistant)
    if kind.needs_target:
        raise ValueError(f"--assistant cannot be {kind.name} here; the table then learns online.")
    check_same_tokens(tokenizer, setup.assistant, "assistant_model")
    check_same_tokens(tokenizer, setup.companion, "companion_model")
    target: Any = load_model(arguments) if arguments.prompts or arguments.temperature else None

    def profiled(examples: list[Any], name: str) -> np.ndarray:
        traces: Iterable[Trace] = examples
        if arguments.prompts:
            batches = TraceRecorder(target, arguments.model, arguments.batch_size)(examples)
            traces = (trace for batch in batches for trace in batch)
        models = setup.assistant, setup.companion, target if arguments.temperature else None
        shown = track(traces, name, len(examples), console=Console(stderr=True))
        rows = np.concatenate([profile(t, *models, arguments.temperature) for t in shown])
        if not len(rows):
            raise ValueError("No prompt fits the context of the draft model and the companion.")
        return rows

    torch.manual_seed(0)
    known = profiled(train, "profiling")
    unseen = profiled(test, "testing")
    known = np.random.default_rng(0).permutation(known)  # the table keeps only so many
    table = setup.companion_tables.fit(arguments.temperature > 0, known[:, :3])
    had_history = len(setup.speculator.history or ()) > 0
    files = saving.files(setup, arguments.output.resolve().name, had_history)
    hub.save(arguments.output, files | {PLOT: _heat_map(table)})
    _report(known, unseen)
    print(f"Saved a generator with this table, and {PLOT}, to {arguments.output}.")
    return 0


def _read(arguments: Namespace, tokenizer: Any) -> tuple[list[Any], list[Any]]:
    """Jobs or traces to profile on, and others to test on: by default, every fourth."""

    def read(paths: list[Any]) -> list[Any]:
        if arguments.prompts:
            given = paths, arguments.limit, arguments.field
            return encode(arguments, read_prompts(*given, encoding=arguments.encoding), tokenizer)
        traces: list[Trace] = [t for p in paths for t in islice(read_traces([p]), arguments.limit)]
        return [trace.shortened(arguments.max_new_tokens) for trace in traces]

    examples = read(arguments.prompts or arguments.traces)
    if arguments.test:
        return examples, read(arguments.test)
    if len(examples) < 2:
        raise ValueError("Give at least two prompts, so that one can be held apart.")
    return [example for index, example in enumerate(examples) if index % 4 != 1], examples[1::4]


def _report(known: np.ndarray, unseen: np.ndarray) -> None:
    whole, gains = information(known, unseen)
    print(
        f"Profiled {len(known):,} positions. At {len(unseen):,} others, the target accepts "
        f"{unseen[:, ACCEPTED].mean():.1%} of the drafter's tokens: {whole:.3f} bits of doubt."
    )
    for name, bits in gains.items():
        print(f"  {name}: {bits:.3f} bits gained" + (f", {bits / whole:.1%}" if whole else ""))
    if len(known) < ENOUGH_POSITIONS:
        print(f"Warning: with under {ENOUGH_POSITIONS:,} positions, these figures are rough.")


def _heat_map(table: AgreementTable) -> bytes:
    from matplotlib.figure import Figure

    axis = np.linspace(0, 1, 200)
    chances = table.chances(np.stack(np.meshgrid(axis, axis), 2).reshape(-1, 2)).reshape(200, 200)
    figure = Figure(figsize=(6, 5), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(chances, origin="lower", extent=(0, 1, 0, 1), vmin=0, vmax=1)
    shown = table.samples[:1500]
    axes.scatter(shown[:, 0], shown[:, 1], s=2, color="white", alpha=0.5, linewidths=0)
    axes.set(xlabel="S: overlap of the two distributions", ylabel="A: the drafted token's ratio")
    figure.colorbar(image, label="chance that the target accepts")
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()
