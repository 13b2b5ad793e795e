"""A running model: it takes jobs from any thread, and one thread steps it."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from typing import Any, Self

import torch

from hf_hybrid_spec.backends.plan import Needs, plan
from hf_hybrid_spec.engine.acceptance import RowGroup
from hf_hybrid_spec.engine.engine import Engine
from hf_hybrid_spec.engine.sampler import KeyedNoise, Sampler
from hf_hybrid_spec.engine.sequence import Sequence
from hf_hybrid_spec.policy.context import TargetInfo, TargetState
from hf_hybrid_spec.policy.draft import Id
from hf_hybrid_spec.policy.protocols import Policy
from hf_hybrid_spec.runners.guard import ModelRunner
from hf_hybrid_spec.session import advice
from hf_hybrid_spec.session.job import Job, Update
from hf_hybrid_spec.session.setup import Setup
from hf_hybrid_spec.session.tally import Record
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.taps import HiddenStateTap

# On a CPU, and elsewhere: the rows that share a pass, and the prompt tokens that a step may take.
_ROWS, _CHUNK_TOKENS = (8, 64), (256, 2048)
# The fused decoder reads a prompt as fast in small chunks, and a short request waits less for one.
_FUSED_CHUNK_TOKENS = 64


class Session:
    """Owns the target, the drafters, the policy and the engine, until it is closed.

    Making one raises a `Refusal` if the model cannot take drafts. The model must not be changed
    while the session is open. If `needs` has prompts, they are its only jobs: those run together,
    stay until it is closed, and share their errors. Otherwise jobs come and go independently.
    """

    def __init__(
        self,
        module: Any,
        setup: Setup,
        record: Record,
        needs: Needs | None = None,
        *,
        rows: int | None = None,
        sample: bool = False,
        lockstep: bool = False,
        tap: HiddenStateTap | None = None,
        policy: Callable[["Session"], Policy] | None = None,
    ) -> None:
        """`rows` is the most jobs in a pass. `sample` says whether most jobs will, which only
        selects what is known of their drafts. `tap` and `policy` are a foreign generator's.
        """
        self._module, self._setup, self._record = module, setup, record
        self._needs = needs or setup.needs(batch=True)
        self._sample, self._lockstep, self._tap, self._new_policy = sample, lockstep, tap, policy
        self._is_fixed = self._needs.prompts is not None
        self.sequences: dict[Id, Sequence] = {}  # of the jobs that have yet to end, oldest first
        self._admitted: dict[Id, Sequence] = {}  # those of them that the engine has
        self._reported: dict[Id, int] = {}  # how many of each one's tokens
        self._cancelled = set[Id]()  # since the last step
        self._suspects = set[Id]()  # they were in a pass that failed
        self._lock, self._ids = threading.Lock(), count()
        self._is_closed = False
        self._state: TargetState | None = None  # a foreign generator has none
        self._open()
        self.rows = self._limit = rows or _ROWS[self.plan.model.device.type != "cpu"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self.close() if error is None else self._stack.__exit__(kind, error, traceback)

    def submit(self, job: Job) -> Id:
        """From any thread. Ids count from 0."""
        if job.budget < 1 or not (job.tokens or self._is_fixed):
            raise ValueError("A job needs a prompt, and a budget of at least one token.")
        ids = job.ids
        if ids is None:
            ids = torch.tensor([job.tokens], device=self.plan.model.device)
        is_keyed = job.sampling.sample and job.seed is not None
        noise = KeyedNoise(job.seed or 0, job.stream) if is_keyed else None
        with self._lock:
            id, known = next(self._ids), (job.prediction, job.grammar, job.salt)
            if job.salt is not None:
                self._needs.salts[id] = job.salt
            request = self._setup.speculator.request(id, job.tokens, job.budget, *known)
            sampler = Sampler(request, ids, job.sampling, noise)
            self.sequences[id] = Sequence(request, sampler, job.stopping)
        return id

    def cancel(self, id: Id) -> None:
        """From any thread. The next step gives the job's last update, unless it has had that."""
        with self._lock:
            self._cancelled.add(id)

    @torch.no_grad()
    def step(self, batch: RowGroup | None = None) -> list[Update]:
        """One pass of the target. A fixed session's client reads its `sequences` instead."""
        with self._lock:
            cancelled, self._cancelled = self._cancelled, set()
            sequences = list(self.sequences.values())
        for own in sequences:
            if own.id in cancelled:
                own.stop(own.request.generated)
        updates = self._updates([own for own in sequences if own.id in cancelled], is_whole=False)
        for own in sequences:
            has_room = self._is_fixed or len(self._admitted) < self._limit
            if has_room and own.id not in self._admitted and not own.finished:
                self._engine.add(self._admitted.setdefault(own.id, own))
        try:
            self._engine.step(batch)
            return updates + self._updates(list(self._admitted.values()))
        except Exception as error:
            if self._is_fixed:
                raise
            failure = error.with_traceback(None) if len(self._admitted) > 1 else error
        return updates + self._recover(failure)

    @torch.no_grad()
    def close(self, outputs: list[list[int]] | None = None) -> None:
        """`outputs` are the rows as a fixed session's client returns them, with their padding."""
        if self._is_closed:
            return
        self._is_closed = True
        awaits_copy = self._self_drafter is not None and self._self_drafter.is_waiting
        with self._stack:
            self.runner.close(outputs)
            for sequence in list(self.sequences.values()):
                self._end(sequence, is_whole=outputs is not None)
        self._record.lap("emit")
        stats = self._record.stats
        self._record.advise(advice.after_decoding(stats, bool(self.drafters), awaits_copy))

    @torch.no_grad()
    def _open(self) -> None:
        setup, needs, module = self._setup, self._needs, self._module
        with ExitStack() as stack:
            self.plan = chosen = plan(module, needs, stack)
            model = chosen.model
            call = {"batch": chosen.is_batch, "budget": needs.budget, "salts": needs.salts}
            self.drafters = drafters = setup.open_drafters(model, stack, **call)
            model.tap = drafters[0].tap if drafters else self._tap
            if model.tap is not None and chosen.compiler is not None:
                compat.require(compat.install_capturing_hooks)
            self.runner = ModelRunner(chosen, setup.prefixes, pads=self._is_fixed)
            lockstep = self._lockstep or not (chosen.trees and all(own.trees for own in drafters))
            self._self_drafter = None
            if self._new_policy is not None:
                policy = self._new_policy(self)
            else:
                states = setup.speculator.states.setdefault(module, {})
                if self._sample not in states:
                    states[self._sample] = setup.new_state(module)
                    if setup.warm is not None:
                        setup.warm.load(chosen, states[self._sample], self._sample)
                info = chosen.cost, model.vocab_size, chosen.trees, lockstep, chosen.padding
                self._state = state = states[self._sample]
                self._self_drafter = copy = setup.open_self_drafter(chosen, self.runner)
                policy = setup.new_policy(TargetInfo(*info), state, drafters, self._sample, copy)
            chunk = None if self._is_fixed else _CHUNK_TOKENS[model.device.type != "cpu"]
            if chunk is not None and chosen.decoder is not None:
                chunk = min(chunk, _FUSED_CHUNK_TOKENS)
            followers = filter(None, [*drafters, self._self_drafter])
            self._engine = Engine(self.runner, policy, self._record, followers, lockstep, chunk)
            advice.note_precision(chosen)
            self._record.advise(chosen.advice + advice.on_rows(self._lockstep))
            self._record.lap("setup")
            stack.callback(self._count_passes)
            stack.callback(self.runner.close)
            self._stack = stack.pop_all()

    def _updates(self, sequences: list[Sequence], is_whole: bool = True) -> list[Update]:
        updates = []
        for own in () if self._is_fixed else sequences:
            new = slice(self._reported.get(own.id, 0), min(own.request.generated, own.end))
            if new.start < new.stop or own.finished:
                self._reported[own.id] = new.stop
                parts = own.request.output[new], own.sources[new], own.request.tops[new]
                reused = self.runner.reused(own.id)
                updates.append(Update(own.id, *parts, own.finished, own.error, reused))
            if own.finished:
                self._end(own, is_whole and own.error is None)
        return updates

    def _end(self, sequence: Sequence, is_whole: bool) -> None:
        with self._lock:
            del self.sequences[sequence.id]
        if self._admitted.pop(sequence.id, None) is not None:
            self._engine.remove(sequence)
        self._reported.pop(sequence.id, None)
        self._needs.salts.pop(sequence.id, None)
        self._suspects.discard(sequence.id)
        self._limit = self._limit if self._suspects else self.rows
        if sequence.error is None:
            self._record.add_row(sequence.sources[: sequence.end])
        if is_whole and self._setup.warm is not None and self._state is not None:
            self._setup.warm.save(self.plan, self._state, sequence.request, sequence.end)
        for listener in tuple(self._setup.listeners) if is_whole else ():
            listener(self._module.name_or_path, sequence.request, sequence.end)

    def _recover(self, error: Exception) -> list[Update]:
        """After a pass that failed, perhaps for one row's sake or for want of memory.

        All starts afresh. The rows resume from their tokens, half as many at a time, so a row is
        only blamed once it has failed alone.
        """
        rows, self._admitted = list(self._admitted.values()), {}
        if len(rows) == 1 and not rows[0].finished:
            rows[0].error = error
            rows[0].stop(rows[0].request.generated)
        self._limit = max(len(rows) // 2, 1)
        self._suspects |= {own.id for own in rows}
        self._stack.close()
        # Their memory may be what was lacking.
        del self._engine, self.runner, self.drafters, self._self_drafter
        self._open()
        return self._updates(rows)

    def _count_passes(self) -> None:
        stats, model = self._record.stats, self.plan.model
        drafter, companion, *_ = *(each.passes for each in self.drafters), 0, 0
        stats.runner = self.runner.name
        stats.target_passes += model.passes
        stats.reused_tokens += model.reused
        stats.drafter_passes += drafter
        stats.companion_passes += companion
        if self._self_drafter is not None:
            stats.drafter_passes += self._self_drafter.passes
            self._record.advise(self._self_drafter.advice)
