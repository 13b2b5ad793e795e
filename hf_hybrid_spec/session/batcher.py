"""Continuous batching: jobs come from any thread and go at any time, and one thread steps them."""

import threading
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, Self

import torch

from hf_hybrid_spec.engine.sequence import Sequence
from hf_hybrid_spec.machine.memory import is_out_of_memory
from hf_hybrid_spec.policy.draft import Id
from hf_hybrid_spec.session.job import Job, Update
from hf_hybrid_spec.session.session import Session
from hf_hybrid_spec.session.setup import Setup
from hf_hybrid_spec.session.tally import Record

_CPU_ROWS, _DEVICE_ROWS = 8, 64  # that share a pass, by default


@dataclass
class _Progress:
    job: Job
    sequence: Sequence
    reported: int = 0  # how many of its tokens have been in updates
    is_suspect: bool = False  # whether it was in a pass that failed


class Batcher:
    """Each job gets the tokens that it would get alone, or an error of its own.

    Making one raises a `Refusal` if the model's rows cannot come and go.
    """

    def __init__(
        self,
        module: Any,
        setup: Setup,
        record: Record,
        rows: int | None = None,
        sample: bool = False,
    ) -> None:
        """`rows` is the most jobs in a pass. `sample` is as for a `Session`."""
        self._needs = setup.needs(batch=True, pads=False)
        self._new_session = partial(Session, module, setup, record, sample=sample)
        self._session = self._new_session(self._needs)
        self._speculator, self._device = setup.speculator, self._session.model.device
        self.max_columns = self._session.backend.use.max_columns  # of any job, with its budget
        self.rows = rows or (_CPU_ROWS if self._device.type == "cpu" else _DEVICE_ROWS)
        self._limit = self.rows  # lower while the cause of a failed pass is looked for
        self._open: dict[Id, _Progress] = {}  # the jobs that have yet to end, oldest first
        self._lock, self._ids = threading.Lock(), count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if hasattr(self, "_session"):  # a new one may have failed to open
            self._session.__exit__(kind, error, traceback)

    @property
    def is_idle(self) -> bool:
        return not self._open

    def submit(self, job: Job) -> None:
        """Call this from any thread. That thread indexes the job's texts, so no step has to."""
        if job.budget < 1 or not job.tokens:
            raise ValueError("A job needs a prompt, and a budget of at least one token.")
        sequence = job.begin(next(self._ids), self._speculator, self._device)
        sequence.request.index_text()
        with self._lock:
            self._open[sequence.id] = _Progress(job, sequence)

    @torch.no_grad()
    def step(self) -> list[Update]:
        """One pass of the target, and what that has done for each job."""
        updates = self._end_cancelled_jobs()
        self._admit_waiting_jobs()
        running = [self._open[id] for id in self._session.sequences]
        try:
            self._session.engine.step()
        except Exception as error:
            # Unless it is to be reported, the error should not hold the failed pass's memory.
            failure = error if len(running) == 1 else error.with_traceback(None)
        else:
            return updates + self._report(running)
        self._recover(running, failure)
        return updates + self._report(running)

    def _open_jobs(self) -> list[_Progress]:
        with self._lock:
            return list(self._open.values())

    def _end_cancelled_jobs(self) -> list[Update]:
        cancelled = [progress for progress in self._open_jobs() if progress.job.is_cancelled]
        for progress in cancelled:
            progress.sequence.stop(progress.sequence.request.generated)
        return self._report(cancelled, are_whole=False)

    def _admit_waiting_jobs(self) -> None:
        jobs, admitted = self._open_jobs(), self._session.sequences
        if not any(progress.is_suspect for progress in jobs):
            self._limit = self.rows
            if self._session.backend.use.needs.is_frugal and not admitted:
                self._session.close()
                self._session = self._new_session(self._needs)
                admitted = self._session.sequences
        for progress in jobs:
            if len(admitted) < self._limit and progress.sequence.id not in admitted:
                self._session.add(progress.sequence, progress.job.salt)

    def _report(self, jobs: list[_Progress], are_whole: bool = True) -> list[Update]:
        """An update for each of these jobs that has news. Those that are finished end here."""
        updates = []
        for progress in jobs:
            sequence, request = progress.sequence, progress.sequence.request
            new = slice(progress.reported, min(request.generated, sequence.end))
            if new.start < new.stop or sequence.finished:
                progress.reported = new.stop
                update = Update(
                    progress.job,
                    request.output[new],
                    sequence.sources[new],
                    request.tops[new],
                    is_last=sequence.finished,
                    error=sequence.error,
                    reused=self._session.runner.reused(sequence.id),
                    logprobs=sequence.report.logprobs[new],
                )
                updates.append(update)
            if sequence.finished:
                with self._lock:
                    del self._open[sequence.id]
                self._session.end(sequence, is_whole=are_whole and sequence.error is None)
        return updates

    def _recover(self, running: list[_Progress], error: Exception) -> None:
        """Start afresh after a pass that failed, perhaps for one row's sake or for want of memory.

        The rows resume from their tokens, half as many at a time, so a row is only blamed once it
        has failed alone, and with no more memory than plain decoding would take.
        """
        for progress in running:
            if progress.job.alternatives is not None:  # a token without its report is taken back
                progress.sequence.rewind(len(progress.sequence.report.logprobs))
        is_alone = len(running) == 1
        may_fit = is_alone and is_out_of_memory(error) and not self._session.backend.is_frugal
        if is_alone and not may_fit:
            running[0].sequence.fail(error)
        for progress in running:
            progress.is_suspect = True
        self._limit = max(len(running) // 2, 1)
        self._session.abandon()
        del self._session  # its memory may be what was lacking
        self._session = self._new_session(replace(self._needs, is_frugal=may_fit))
