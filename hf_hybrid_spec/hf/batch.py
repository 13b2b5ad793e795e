"""Many prompts through one batcher, each taking a row as it comes free."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from torch import Tensor

from hf_hybrid_spec.engine.logits import top_k
from hf_hybrid_spec.engine.reports import LogprobRecorder, TokenLogprobs
from hf_hybrid_spec.generator.generator import begin_call
from hf_hybrid_spec.hf import context
from hf_hybrid_spec.hf.jobs import JobMaker, first_new_column, generate_alone
from hf_hybrid_spec.hf.plain import run_plainly
from hf_hybrid_spec.hf.prepare import Call
from hf_hybrid_spec.policy.draft import TARGET, TopK
from hf_hybrid_spec.session.job import Job, Update
from hf_hybrid_spec.session.tally import Record
from hf_hybrid_spec.target.notices import Refusal


@dataclass
class Output:
    """What has come of one prompt."""

    key: Any  # the caller's
    job: Job | None = None  # None if it could not be made
    tokens: list[int] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)  # who drafted each token
    tops: list[TopK] = field(default_factory=list)  # the likeliest tokens in each one's place
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # if its job asks for them
    times: list[float] = field(default_factory=list)  # when each token came
    error: Exception | None = None
    has_ended: bool = False

    def add(self, update: Update) -> None:
        self.tokens += update.tokens
        self.sources += update.sources
        self.tops += update.tops
        self.logprobs += update.logprobs
        self.times += [time.perf_counter()] * len(update.tokens)
        self.error, self.has_ended = update.error, update.is_last


def run_batch(
    maker: JobMaker,
    keys: Iterable[Any],
    job_of: Callable[[Any], Job],
    rows: int | None = None,
    record: Record | None = None,
) -> Iterator[list[Output]]:
    """The keys' outputs in their order, each as soon as it and those before it have ended.

    `job_of` makes a key's job with `maker`. If it raises a `ValueError`, that is the key's error.
    """
    keys = iter(keys)
    unreported, running = deque[Output](), dict[Job, Output]()
    with ExitStack() as stack:
        if record is None:
            record = stack.enter_context(closing(begin_call(maker.generator)))
            record.is_endless = True
        batcher = stack.enter_context(maker.open_batcher(record, rows))
        rows = 1 if batcher is None else batcher.rows
        while (new := list(islice(keys, rows - len(running)))) or running:
            for key in new:
                output = _begin(key, job_of)
                unreported.append(output)
                if output.job is None:
                    continue
                if batcher is None or output.job.alone is not None:
                    output.add(_answer_plainly(maker, output.job, record))
                else:
                    batcher.submit(output.job)
                    running[output.job] = output
            if batcher is not None and running:
                for update in batcher.step():
                    running[update.job].add(update)
                    if update.is_last:
                        del running[update.job]
            ended = []
            while unreported and unreported[0].has_ended:
                ended.append(unreported.popleft())
            if ended:
                yield ended


def _begin(key: Any, job_of: Callable[[Any], Job]) -> Output:
    try:
        return Output(key, job_of(key))
    except ValueError as error:
        return Output(key, error=error, has_ended=True)


def _answer_plainly(maker: JobMaker, job: Job, record: Record) -> Update:
    """It runs alone, since many settings would count the padding that a neighbour brings."""
    assert job.alone is not None
    tops: list[TopK] = []
    recorder = LogprobRecorder(job.alternatives)

    def note_tops(_: Tensor, scores: Tensor) -> Tensor:
        tops.extend(top_k(scores)[1])
        return scores

    def plain() -> Any:
        with context.bypassed():
            return generate_alone(maker.model, job, recorder, logits_processor=[note_tops])

    call, start = Call(maker.generator, (), record), first_new_column(maker.model, job)
    try:
        _, (tokens,) = run_plainly(call, Refusal(job.alone.reason), plain, start, maker.config)
    except Exception as error:
        return Update(job, is_last=True, error=error)
    sources, logprobs = [TARGET] * len(tokens), recorder.take(tokens)
    return Update(job, tokens, sources, tops[: len(tokens)], is_last=True, logprobs=logprobs)
