"""The threads that run the model: one steps the session, and one runs what cannot join it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from hf_hybrid_spec.generator.generator import (
    HybridCandidateGenerator,
    begin_call,
    setup_of,
    with_salt,
)
from hf_hybrid_spec.hf.batcher import Batcher, Task
from hf_hybrid_spec.hf.requests import RequestError
from hf_hybrid_spec.policy.draft import TARGET, Id
from hf_hybrid_spec.serving.served import Served
from hf_hybrid_spec.serving.turns import Turns
from hf_hybrid_spec.session.job import Update
from hf_hybrid_spec.session.session import Session
from hf_hybrid_spec.target.notices import Refusal


class Stopped(Exception):
    def __init__(self) -> None:
        super().__init__("The server is shutting down.")


@dataclass(eq=False)
class Order:
    """A task on its way. `deliver` is called from the worker's threads."""

    task: Task
    deliver: Callable[[Update], None]
    is_cancelled: bool = False

    def fail(self, error: Exception) -> None:
        self.deliver(Update(0, [], [], [], True, error))


class Worker:
    def __init__(
        self, served: Served, generator: HybridCandidateGenerator, rows: int | None
    ) -> None:
        """A drafter or history that does not fit fails here, and not in every request."""
        self.generator, self._model = generator, served.model
        self._batcher = Batcher(served.model, generator, GenerationConfig(), served.tokenizer)
        self._inbox = SimpleQueue[Order | None]()
        self._orders: dict[Id, Order] = {}  # that the session has
        self._turns = Turns(served.model)
        self.is_stopped = False
        self.failure: Exception | None = None  # what stopped it, if not `stop`
        self.alone = ThreadPoolExecutor(1)  # for calls of the model's generate(), one at a time
        opened = Future[int]()
        self._thread = threading.Thread(target=self._run, args=(rows, opened), daemon=True)
        self._thread.start()
        self.rows = opened.result()

    def submit(self, order: Order) -> None:
        self._inbox.put(order)

    def stop(self) -> None:
        """From any thread, or a signal's handler. All orders end with `Stopped`."""
        self.is_stopped = True
        self._inbox.put(None)

    def forget(self) -> None:
        """All that requests have left behind: the histories, and with them the prefixes."""
        speculator = setup_of(self.generator).speculator
        speculator.salted.clear()
        if speculator.history is not None:
            speculator.history.clear()

    def join(self) -> None:
        self.stop()
        self._thread.join()
        self.alone.shutdown(cancel_futures=True)

    def _run(self, rows: int | None, opened: Future[int]) -> None:
        try:
            with closing(begin_call(self.generator)) as record:
                record.is_endless = True
                with self._batcher.open(record, rows) as session:
                    opened.set_result(session.rows if session else 1)
                    while not self.is_stopped:
                        self._step(session)
        except Exception as error:
            self.is_stopped, self.failure = True, error
            if not opened.done():
                opened.set_exception(error)
        waiting = [self._inbox.get() for _ in range(self._inbox.qsize())]
        for order in filter(None, [*self._orders.values(), *waiting]):
            order.fail(Stopped())

    def _step(self, session: Session | None) -> None:
        for _ in range(self._inbox.qsize() or int(not self._orders)):  # idle, it waits for one
            if (order := self._inbox.get()) is not None and not order.is_cancelled:
                self._admit(order, session)
        if session is None or not self._orders:
            return
        for id in [id for id, order in self._orders.items() if order.is_cancelled]:
            session.cancel(id)
        with self._turns:
            updates = session.step()
        for update in updates:
            order = self._orders.pop(update.id) if update.is_last else self._orders[update.id]
            order.deliver(update)

    def _admit(self, order: Order, session: Session | None) -> None:
        try:
            self._orders[self._batcher.submit(order.task, session)] = order
        except Refusal:
            self.alone.submit(self._run_alone, order)
        except Exception as error:  # nothing has run yet but the checks of the settings
            order.fail(RequestError(None, f"The settings are not valid: {error!s:.500}"))

    def _run_alone(self, order: Order) -> None:
        """By generate(), which still drafts where it can."""

        def should_stop(ids: Tensor, _: Any) -> Tensor:
            self._turns.let_other_go()
            return ids.new_full([len(ids)], order.is_cancelled or self.is_stopped, dtype=torch.bool)

        task, streamer = order.task, _Streamer(order)
        generator = self.generator if task.salt is None else with_salt(self.generator, task.salt)
        options: dict[str, Any] = {"candidate_generator": generator, "prediction": task.prediction}
        options |= {"streamer": streamer} if task.settings.get("num_beams", 1) == 1 else {}
        try:
            if self.is_stopped or order.is_cancelled:
                raise Stopped
            torch.manual_seed(task.seed)  # every job has a seed of its own, so none draws from this
            with self._turns:
                output = self._batcher.generate(task, stopping_criteria=[should_stop], **options)
            if self.is_stopped:
                raise Stopped
            start = 1 if self._model.config.is_encoder_decoder else len(task.ids)
            rest = _update(output[0, start + streamer.sent :])
            order.deliver(replace(rest, is_last=True))
        except Exception as error:
            order.fail(error)


class _Streamer:
    def __init__(self, order: Order) -> None:
        self._order, self._has_prompt, self.sent = order, False, 0

    def put(self, tokens: Tensor) -> None:
        if self._has_prompt:
            self.sent += tokens.numel()
            self._order.deliver(_update(tokens))
        self._has_prompt = True

    def end(self) -> None:
        """The last update waits until generate() has returned."""


def _update(tokens: Tensor) -> Update:
    return Update(0, tokens.flatten().tolist(), [TARGET] * tokens.numel(), [], is_last=False)
