"""`hf-hybrid-spec generate --prompts`."""

import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from hf_hybrid_spec.bulk.answering import ERROR, LENGTH, Answerer, rule_of
from hf_hybrid_spec.bulk.output import OutputFile, key_of, row_of
from hf_hybrid_spec.bulk.reading import Reading
from hf_hybrid_spec.bulk.settings import checked_settings
from hf_hybrid_spec.bulk.workers import Work
from hf_hybrid_spec.cli.loading import load_generator, load_model, portable, workers_of
from hf_hybrid_spec.data.prompts import Prompt
from hf_hybrid_spec.data.released import as_version_1
from hf_hybrid_spec.data.schemas import check_constrains
from hf_hybrid_spec.hf.errors import blaming
from hf_hybrid_spec.storage.lock import locked
from hf_hybrid_spec.target.loading import load_tokenizer, pick_dtype, weights_digest

_LASTING_FLAGS = ("template", "system", "id_field", "samples", "logprobs", "seed")


def run(arguments: Namespace) -> int:
    """Start or resume a bulk job. `arguments.schema` is the schema itself here, not its file."""
    output = arguments.output
    workers = workers_of(arguments)
    if output.suffix == ".gz" or output.is_dir():
        raise ValueError("--output must name a plain JSON Lines file.")
    if streams := [path for path in arguments.prompts if path.exists() and not path.is_file()]:
        raise ValueError(f"--prompts are read twice, so {streams[0]} must be a file.")
    remote = portable(arguments)
    settings = {
        "model": remote.model,
        "dtype": pick_dtype(arguments.dtype, workers.device),  # by default, that of the arithmetic
        "max_new_tokens": arguments.max_new_tokens,
        "temperature": arguments.temperature,
        "schema": arguments.schema,
        **{name: getattr(arguments, name) for name in _LASTING_FLAGS},
    }
    with locked(output):
        file = OutputFile(output, settings)
        if arguments.schema is not None and not file.is_lenient:
            with blaming("--schema"):
                check_constrains(arguments.schema)
        total, waiting = _survey(arguments, file)
        load_tokenizer(arguments.model)  # a wrong name fails here, and not in each worker
        file.admit_weights(weights_digest(arguments.model))
        sums = Counter[str]()
        start = time.perf_counter()
        if waiting:
            read = partial(_waiting, remote, file.version, waiting)
            batches = workers.map(
                partial(_start, remote, file.is_lenient), read, len(waiting), arguments.batch_size
            )
            with Progress(console=Console(stderr=True), refresh_per_second=1) as progress:
                task = progress.add_task("generating", total=total, completed=total - len(waiting))
                for number, rows in enumerate(batches):
                    if not number:  # only now is it sure that the job can run
                        file.begin(file.failed & waiting)
                    file.append(rows)
                    progress.advance(task, len(rows))
                    for row in rows:
                        sums.update({key: row[key] for key in ("new_tokens", "drafted_tokens")})
                        sums[row["finish_reason"]] += 1
        else:
            file.begin(())
    _report(output, total, len(waiting), sums, time.perf_counter() - start)
    return int(sums[ERROR] > 0)


def _reading(arguments: Namespace, version: int) -> Reading:
    flags = "field", "template", "system", "id_field", "encoding"
    return Reading(**{flag: getattr(arguments, flag) for flag in flags}, lenient=version < 3)


def _samples(arguments: Namespace, prompt: Prompt) -> list[Prompt]:
    if arguments.samples is None:
        return [prompt]
    return [replace(prompt, sample=sample) for sample in range(arguments.samples)]


def _prompts(arguments: Namespace, version: int) -> Iterator[Prompt]:
    """The prompts of all files, under the ids that an output of this format `version` gives."""
    task_ids = set[str]()
    for path in arguments.prompts:
        prefix = f"{path.name}:" if len(arguments.prompts) > 1 else ""
        prompts = _reading(arguments, version).prompts(path, prefix)
        for prompt in islice(prompts, arguments.limit):
            older = as_version_1(prompt)
            if version == 1:
                yield older
            elif prompt.id == older.id:
                yield prompt
            elif prompt.id in task_ids:  # several rows may belong to one task: add the line number
                yield replace(prompt, id=f"{prompt.id}:{older.id}")
            else:
                task_ids.add(prompt.id)
                yield prompt


def _survey(arguments: Namespace, file: OutputFile) -> tuple[int, set[str]]:
    """Check every row. Returns the number of answers, and the keys of those yet to be written."""
    for path in arguments.prompts:
        _reading(arguments, file.version).check_columns(path)
    seen, waiting, are_all_empty = set[str](), set[str](), True
    for prompt in _prompts(arguments, file.version):
        if prompt.id in seen:
            raise ValueError(f"{prompt.origin}: the id {prompt.id!r} is used twice.")
        seen.add(prompt.id)
        are_all_empty &= not prompt.messages
        samples = _samples(arguments, prompt)
        if any(map(file.answers_another, samples)):
            raise ValueError(
                f"{prompt.origin}: {file.path} answers another prompt under the id {prompt.id!r}. "
                "Keep the prompts as they were, or choose another --output."
            )
        keys = (key_of(each.id, each.sample) for each in samples)
        if unanswered := [key for key in keys if key not in file.answered]:
            waiting.update(unanswered)
            try:
                rule_of(prompt, None, file.is_lenient)
                checked_settings(prompt.settings)
            except ValueError as error:
                raise ValueError(f"{prompt.origin}: {error}") from None
    if are_all_empty:
        raise ValueError(
            f"{prompt.origin}: the prompt is empty, as are all others. "
            "Name their column with --field."
        )
    return len(seen) * (arguments.samples or 1), waiting


def _waiting(arguments: Namespace, version: int, keys: Collection[str]) -> Iterator[Prompt]:
    for prompt in _prompts(arguments, version):
        samples = _samples(arguments, prompt)
        yield from (each for each in samples if key_of(each.id, each.sample) in keys)


def _start(arguments: Namespace, lenient: bool) -> Work:
    tokenizer = load_tokenizer(arguments.model)
    generator = load_generator(arguments, tokenizer)
    model = load_model(arguments)
    settings = arguments.max_new_tokens, arguments.temperature, arguments.schema
    options = {"seed": arguments.seed, "has_logprobs": bool(arguments.logprobs)}
    answer = Answerer(model, tokenizer, generator, *settings, lenient, **options)
    return lambda prompts: (
        [row_of(*pair) for pair in pairs] for pairs in answer(prompts, arguments.batch_size)
    )


def _report(output: Path, total: int, tried: int, sums: Counter[str], seconds: float) -> None:
    print(f"Wrote {tried:,} rows to {output}; {total - tried:,} were there already.")
    if tokens := sums["new_tokens"]:
        print(
            f"{tokens:,} new tokens in {seconds:.0f} s with loading, {tokens / seconds:.1f} a "
            f"second; {sums['drafted_tokens'] / tokens:.0%} came from drafts. "
            f"Answers cut short by their token limit: {sums[LENGTH]:,}."
        )
    if sums[ERROR]:
        print(
            f"{sums[ERROR]:,} prompts failed; their rows say why. Run this again to retry them.",
            file=sys.stderr,
        )
