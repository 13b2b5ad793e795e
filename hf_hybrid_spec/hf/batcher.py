"""Continuous batching: many prompts through one session, each taking a row as it comes free."""

import copy
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.backends import refusals
from hf_hybrid_spec.engine.logits import top_k
from hf_hybrid_spec.engine.sampler import Processor, draw_seed
from hf_hybrid_spec.generator.generator import begin_call
from hf_hybrid_spec.hf import context, prepare
from hf_hybrid_spec.hf.plain import eos_ids, run_plainly
from hf_hybrid_spec.hf.prediction import Texts
from hf_hybrid_spec.hf.prepare import Call
from hf_hybrid_spec.policy.draft import TARGET, Id, TopK
from hf_hybrid_spec.session.job import Job
from hf_hybrid_spec.session.session import Session
from hf_hybrid_spec.session.tally import Record, Tally
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.model import CausalLM, left_padded
from hf_hybrid_spec.target.notices import Refusal
from hf_hybrid_spec.target.prompts import Prompts


@dataclass(eq=False)
class Task:
    """One prompt, and in time its answer."""

    key: Any  # the caller's
    ids: list[int]
    budget: int | None = None  # None: what the generation config says
    prediction: Texts = ()
    error: Exception | None = None  # why it failed; if that is set beforehand, it is not run
    settings: dict[str, Any] = field(default_factory=dict)  # changes to the generation config
    processors: list[Processor] = field(default_factory=list)  # beside those of the config
    criteria: list[Callable[..., Tensor]] = field(default_factory=list)  # likewise
    media: dict[str, Any] = field(default_factory=dict)  # the model's inputs beside the ids
    seed: int | None = None  # by default, drawn from the global stream
    salt: str | None = None  # as in `Job`
    tokens: list[int] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)  # who drafted each token
    tops: list[TopK] = field(default_factory=list)  # the likeliest tokens in each one's place
    times: list[float] = field(default_factory=list)  # when each token came
    is_running: bool = False


class Batcher:
    """Each prompt gets what generate() gives it alone under `config`, or an error of its own."""

    def __init__(self, model: Any, generator: Any, config: Any, tokenizer: Any = None) -> None:
        """A mistake in the set-up, such as another model's head, raises here."""
        self._model, self._generator, self._tokenizer = model, generator, tokenizer
        self._config = self._merged = copy.deepcopy(config)
        self._config.update(num_beams=1, num_return_sequences=1, return_dict_in_generate=False)
        self._refusal: Refusal | None = None
        try:
            compat.check(model)
            self._merged = merged = compat.merged_config(model, self._config)[0]
            if merged.pad_token_id is None:  # generate() would warn of it for every prompt
                self._config.pad_token_id = min(eos_ids(merged), default=0)
            setup, _ = prepare.setup_for(generator, merged, {"tokenizer": tokenizer})
            vars(self._config).update(prepare.NO_DRAFTER)
            self._setup = prepare.with_draft_length(setup, merged, {})
            call = Call(generator, (), Record(Tally(), streamed=False))
            refusals.check_external(call.external, rows=2)
            refusals.check_settings(model, merged, {})
            with self.open(call.record):
                pass
        except Refusal as refusal:
            self._refusal = refusal

    def run(
        self, tasks: Iterable[Task], rows: int | None = None, record: Record | None = None
    ) -> Iterator[list[Task]]:
        """The tasks in their order, each as soon as it and those before it have ended."""
        tasks, unreported, running = iter(tasks), deque[Task](), dict[Id, Task]()
        with ExitStack() as stack:
            if record is None:
                record = stack.enter_context(closing(begin_call(self._generator)))
                record.is_endless = True
            call = Call(self._generator, (), record)
            session = stack.enter_context(self.open(record, rows))
            rows = session.rows if session else 1
            while (new := list(islice(tasks, rows - len(running)))) or running:
                unreported += new
                for task in new:
                    if task.error is None and (id := self._start(task, call, session)) is not None:
                        running[id], task.is_running = task, True
                for update in session.step() if session and running else ():
                    task = running.pop(update.id) if update.is_last else running[update.id]
                    task.tokens += update.tokens
                    task.sources += update.sources
                    task.tops += update.tops
                    task.times += [time.perf_counter()] * len(update.tokens)
                    task.error, task.is_running = update.error, not update.is_last
                ended = []
                while unreported and not unreported[0].is_running:
                    ended.append(unreported.popleft())
                yield from [ended] * bool(ended)

    def open(
        self, record: Record, rows: int | None = None
    ) -> AbstractContextManager[Session | None]:
        """None if no task can share a pass with another."""
        if self._refusal:
            return nullcontext()
        sample = bool(self._merged.do_sample)
        return Session(self._model, self._setup, record, rows=rows, sample=sample)

    def submit(self, task: Task, session: Session | None) -> Id:
        """Raises a `Refusal` if the task cannot join the others."""
        if session is None or task.media:
            raise Refusal(str(self._refusal or "media cannot join a running batch"))
        if task.settings:
            merged = compat.merged_config(self._model, self._config_of(task))[0]
            refusals.check_settings(self._model, merged, {})
        given = {"tokenizer": self._tokenizer, "stopping_criteria": task.criteria}
        options = prepare.stop_strings_as_criteria(self._merged, given)
        with context.bypassed():
            job = self.generate(task, custom_generate=partial(self._job, task, session), **options)
        return session.submit(job)

    def generate(self, task: Task, **arguments: Any) -> Any:
        """The model's generate() for this task alone."""
        inputs = left_padded([task.ids], CausalLM(self._model).device) | task.media
        defaults = {"tokenizer": self._tokenizer, "logits_processor": task.processors[:]}
        defaults["stopping_criteria"] = task.criteria[:]
        config = self._config_of(task)
        return self._model.generate(**inputs, generation_config=config, **defaults | arguments)

    def _config_of(self, task: Task) -> Any:
        config = copy.copy(self._config)
        vars(config).update(task.settings, max_new_tokens=task.budget or config.max_new_tokens)
        return config

    def _start(self, task: Task, call: Call, session: Session | None) -> Id | None:
        """Submit a task. One that cannot join the others is answered here and now."""
        try:
            return self.submit(task, session)
        except Refusal as refusal:
            self._answer_plainly(task, call, refusal)
        except Exception as error:
            task.error = error
        return None

    def _job(
        self,
        task: Task,
        session: Session,
        _: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> Job:
        """With the processors and criteria that generate() prepares for this prompt alone."""
        model = session.plan.model
        prompts = Prompts(input_ids, generation_config, inputs, model.names)
        budget, stopping = prepare.stopping_of(prompts, stopping_criteria)
        refusals.check_joinable(model, prompts, budget, session.plan.max_columns)
        seed = draw_seed() if generation_config.do_sample and task.seed is None else task.seed
        shared = Job(
            [], budget, stopping=stopping, seed=seed, prediction=task.prediction, salt=task.salt
        )
        return prepare.jobs_of(prompts, logits_processor, model, self._setup, shared)[0]

    def _answer_plainly(self, task: Task, call: Call, refusal: Refusal) -> None:
        """Alone, since many settings would count the padding that a neighbour brings."""

        def note(_: Tensor, scores: Tensor) -> Tensor:
            task.tops += top_k(scores)[1]
            return scores

        def plain() -> Any:
            try:
                if task.seed is not None:
                    torch.manual_seed(task.seed)
                with context.bypassed():
                    return self.generate(task, logits_processor=[*task.processors, note])
            except Exception as error:
                task.error = error
                return None

        start = 1 if self._model.config.is_encoder_decoder else len(task.ids)
        for tokens in run_plainly(call, refusal, plain, start, self._merged)[1]:
            task.tokens, task.sources = tokens, [TARGET] * len(tokens)
            task.tops, task.times = task.tops[: len(tokens)], [time.perf_counter()] * len(tokens)
