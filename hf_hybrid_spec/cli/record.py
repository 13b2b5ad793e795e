"""`hf-hybrid-spec record`."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from rich.console import Console
from rich.progress import Progress

from hf_hybrid_spec.bulk.record import TraceRecorder, from_log
from hf_hybrid_spec.bulk.workers import Workers
from hf_hybrid_spec.cli.loading import encode, load_model, portable, workers_of
from hf_hybrid_spec.data.fields import RESPONSE_FIELDS
from hf_hybrid_spec.data.prompts import Prompt, read_prompts
from hf_hybrid_spec.data.released import as_version_1
from hf_hybrid_spec.data.trace_file import TraceFile
from hf_hybrid_spec.data.traces import Trace
from hf_hybrid_spec.storage.lock import locked
from hf_hybrid_spec.target.loading import load_tokenizer

LOG_BATCH = 256


def run(arguments: Namespace) -> int:
    if bool(arguments.prompts) == bool(arguments.logs):
        raise ValueError("Give either --prompts to run the model on, or --logs of its responses.")
    if arguments.response_field and not arguments.logs:
        raise ValueError("--response-field applies to --logs only.")
    if arguments.logs and arguments.workers:
        raise ValueError("--logs run no model, so they need no --workers.")
    workers = workers_of(arguments)
    responses = (arguments.response_field,) if arguments.response_field else RESPONSE_FIELDS
    prompts = read_prompts(
        arguments.prompts or arguments.logs,
        arguments.limit,
        arguments.field,
        responses if arguments.logs else (),
        encoding=arguments.encoding,
    )
    with locked(arguments.output):
        _record(arguments, prompts, workers)
    return 0


def _record(arguments: Namespace, prompts: list[Prompt], workers: Workers) -> None:
    file = _open(arguments)
    tokenizer = load_tokenizer(arguments.model)
    prompts = _as_recorded(prompts, file, tokenizer, arguments.max_new_tokens)
    done = Counter(_key(t.workload, t.id, t.prompt_ids) for t in file.existing)

    def is_new(workload: str, name: str, ids: list[int]) -> bool:
        """Whether the prompt still needs a trace. Each trace in the file counts for one prompt."""
        key = _key(workload, name, ids)
        done[key] -= 1
        return done[key] < 0

    batches: Iterator[list[Trace]]
    if arguments.logs:
        traces = [
            from_log(p, arguments.model, tokenizer, arguments.max_new_tokens) for p in prompts
        ]
        traces = [t for t in traces if is_new(t.workload, t.id, t.prompt_ids)]
        left = len(traces)
        batches = (traces[first : first + LOG_BATCH] for first in range(0, left, LOG_BATCH))
    else:
        jobs = encode(arguments, prompts, tokenizer)
        budgets = {_key(j.prompt.workload, j.prompt.id, j.ids): j.budget for j in jobs}
        _check_budgets(file, budgets)
        jobs = [job for job in jobs if is_new(job.prompt.workload, job.prompt.id, job.ids)]
        left = len(jobs)
        start = partial(_start, portable(arguments), arguments.model)
        batches = workers.map(start, jobs.copy, left, arguments.batch_size) if jobs else iter(())
    with Progress(console=Console(stderr=True), refresh_per_second=1) as progress:
        task = progress.add_task("recording", total=len(prompts), completed=len(prompts) - left)
        for batch in batches:
            file.append(batch)
            progress.advance(task, len(batch))
    print(f"Wrote {left} traces to {file.path}, which holds {len(file.existing) + left}.")


def _as_recorded(
    prompts: list[Prompt], file: TraceFile, tokenizer: Any, cap: int | None
) -> list[Prompt]:
    """The prompts, each in the form in which `file` already holds it, if it does.

    A trace may hold a prompt under its line number, or without the limit in its `max_tokens`.
    """
    budgets = _recorded_budgets(file)

    def recorded(prompt: Prompt) -> Prompt:
        older = as_version_1(prompt)
        if older == prompt:
            return prompt
        ids = prompt.encode(tokenizer)
        budget = budgets.get(_key(prompt.workload, prompt.id, ids))
        if budget and budget <= prompt.budget(cap):
            return prompt
        return older if _key(older.workload, older.id, ids) in budgets else prompt

    return list(map(recorded, prompts)) if budgets else prompts


def _recorded_budgets(file: TraceFile) -> dict[tuple[str, str, int], int]:
    return {_key(t.workload, t.id, t.prompt_ids): t.max_new_tokens for t in file.existing}


def _start(arguments: Namespace, name: str) -> TraceRecorder:
    return TraceRecorder(load_model(arguments), name, arguments.batch_size)


def _key(workload: str, name: str, ids: list[int]) -> tuple[str, str, int]:
    return workload, name, hash(tuple(ids))


def _open(arguments: Namespace) -> TraceFile:
    try:
        file = TraceFile(arguments.output)
    except ValueError as error:
        raise ValueError(f"--output exists, and cannot be resumed: {error}") from None
    if others := {trace.model for trace in file.existing} - {arguments.model}:
        raise ValueError(
            f"{file.path} holds traces of another model ({min(others) or 'unnamed'}); "
            "choose another --output."
        )
    return file


def _check_budgets(file: TraceFile, budgets: dict[tuple[str, str, int], int]) -> None:
    recorded = _recorded_budgets(file)
    for key in budgets.keys() & recorded.keys():
        if budgets[key] != recorded[key]:
            raise ValueError(
                f"{file.path} holds prompt {key[1]} with at most {recorded[key]} new tokens, not "
                f"{budgets[key]}. Keep --max-new-tokens as it was, or choose another --output."
            )
