"""The threads that run the model: one steps the batcher, and one runs what cannot join it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from hf_hybrid_spec.backends.limits import rescales_positions
from hf_hybrid_spec.engine.reports import LogprobRecorder
from hf_hybrid_spec.generator.generator import (
    HybridCandidateGenerator,
    begin_call,
    setup_of,
    with_salt,
)
from hf_hybrid_spec.hf.jobs import JobMaker, first_new_column, generate_alone
from hf_hybrid_spec.policy.draft import TARGET
from hf_hybrid_spec.serving.logprobs import Logprob
from hf_hybrid_spec.serving.scoring import score_prompt
from hf_hybrid_spec.serving.served import Served
from hf_hybrid_spec.serving.turns import Turns
from hf_hybrid_spec.session.batcher import Batcher
from hf_hybrid_spec.session.job import Job, Update

Deliver = Callable[[Update], None]


class Stopped(Exception):
    def __init__(self) -> None:
        super().__init__("The server is shutting down.")


class Worker:
    def __init__(
        self,
        served: Served,
        generator: HybridCandidateGenerator,
        rows: int | None,
        beside: "Worker | None" = None,
    ) -> None:
        """A drafter or history that does not fit fails here, and not in every request.

        It takes turns with the worker `beside` it, since either would keep the whole device busy.
        """
        self._served = served
        self._steps: Turns = Turns() if beside is None else beside._steps
        self.generator, self._model = generator, served.model
        self.make_job = JobMaker(served.model, generator, GenerationConfig(), served.tokenizer)
        self.lone_calls = ThreadPoolExecutor(1)  # of the model's generate(), one at a time
        self.is_stopped = False
        self.failure: Exception | None = None  # what stopped it, if not `stop`
        self._deliveries: dict[Job, Deliver] = {}  # of the jobs that the batcher has
        self._wake_ups = SimpleQueue[None]()  # unlike an Event, safe in a signal's handler
        # Dynamic RoPE and LongRoPE write each pass's frequencies into the model. A long lone call
        # would change them in the middle of its neighbours' pass.
        self._turns = Turns(rescales_positions(served.model.config.get_text_config(decoder=True)))
        opened = Future[Batcher | None]()
        self._thread = threading.Thread(target=self._run, args=(rows, opened), daemon=True)
        self._thread.start()
        self._batcher = opened.result()
        self.rows = 1 if self._batcher is None else self._batcher.rows

    def submit(self, job: Job, deliver: Deliver) -> None:
        """Start a job that `make_job` has made. The worker's threads `deliver` its updates.

        The calling thread indexes the job's texts, so it should not be an event loop.
        """
        if self.is_stopped:
            raise Stopped
        if self._batcher is None or job.alone is not None:
            self.lone_calls.submit(self._run_alone, job, deliver)
            return
        self._deliveries[job] = deliver
        self._batcher.submit(job)
        self._wake_ups.put(None)
        if self.is_stopped:  # the stepping thread may have ended without seeing the job
            self._end_as_stopped(job)

    def score(self, ids: list[int], alternatives: int, salt: str | None) -> Future[list[Logprob]]:
        """The log probabilities of a prompt's own tokens."""

        def run() -> list[Logprob]:
            with self._turns:
                return score_prompt(self._served, setup_of(self.generator), ids, alternatives, salt)

        return self.lone_calls.submit(run)

    def stop(self) -> None:
        """End all jobs with `Stopped`. Any thread, or a signal's handler, may call this."""
        self.is_stopped = True
        self._wake_ups.put(None)

    def forget(self) -> None:
        """Forget what requests have left behind: the histories and the prefixes."""
        setup = setup_of(self.generator)
        setup.speculator.salted.clear()
        if setup.speculator.history is not None:
            setup.speculator.history.clear()
        if setup.prefixes is not None:
            setup.prefixes.clear()

    def join(self) -> None:
        self.stop()
        self._thread.join()
        self.lone_calls.shutdown(cancel_futures=True)

    def _run(self, rows: int | None, opened: Future[Batcher | None]) -> None:
        try:
            with closing(begin_call(self.generator)) as record:
                record.is_endless = True
                with self.make_job.open_batcher(record, rows) as batcher:
                    opened.set_result(batcher)
                    while not self.is_stopped:
                        if batcher is None or batcher.is_idle:
                            self._wake_ups.get()
                        else:
                            self._step(batcher)
        except Exception as error:
            self.is_stopped, self.failure = True, error
            if not opened.done():
                opened.set_exception(error)
        for job in list(self._deliveries):
            self._end_as_stopped(job)

    def _step(self, batcher: Batcher) -> None:
        with self._turns, self._steps:
            updates = batcher.step()
        for update in updates:
            deliver = self._deliveries.get(update.job)
            if update.is_last:
                self._deliveries.pop(update.job, None)
            if deliver is not None:
                deliver(update)

    def _end_as_stopped(self, job: Job) -> None:
        if (deliver := self._deliveries.pop(job, None)) is not None:
            deliver(Update(job, is_last=True, error=Stopped()))

    def _run_alone(self, job: Job, deliver: Deliver) -> None:
        """Run a job by generate(), which still drafts where it can."""
        assert job.alone is not None

        def should_stop(ids: Tensor, _: Any) -> Tensor:
            self._turns.let_other_go()
            return ids.new_full([len(ids)], job.is_cancelled or self.is_stopped, dtype=torch.bool)

        generator = self.generator if job.salt is None else with_salt(self.generator, job.salt)
        streamer = _Streamer(job, deliver)
        has_beams = job.alone.arguments["generation_config"].num_beams > 1
        try:
            if self.is_stopped or job.is_cancelled:
                raise Stopped
            with self._turns:
                output = generate_alone(
                    self._model,
                    job,
                    streamer.recorder,
                    candidate_generator=generator,
                    prediction=job.prediction,
                    stopping_criteria=[should_stop],
                    streamer=None if has_beams else streamer,
                )
            if self.is_stopped:
                raise Stopped
            unsent = output[0, first_new_column(self._model, job) + streamer.sent :]
            streamer.send(unsent, is_last=True)
        except Exception as error:
            deliver(Update(job, is_last=True, error=error))


class _Streamer:
    """Turns what generate() streams into updates."""

    def __init__(self, job: Job, deliver: Deliver) -> None:
        self._job, self._deliver = job, deliver
        self._has_seen_prompt = False
        self.recorder = LogprobRecorder(job.alternatives)
        self.sent = 0  # tokens

    def put(self, tokens: Tensor) -> None:
        if self._has_seen_prompt:
            self.send(tokens)
        self._has_seen_prompt = True

    def end(self) -> None:
        """The last update waits until generate() has returned."""

    def send(self, ids: Tensor, is_last: bool = False) -> None:
        tokens = ids.flatten().tolist()
        self.sent += len(tokens)
        sources, logprobs = [TARGET] * len(tokens), self.recorder.take(tokens)
        self._deliver(Update(self._job, tokens, sources, is_last=is_last, logprobs=logprobs))
