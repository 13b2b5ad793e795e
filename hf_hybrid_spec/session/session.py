"""A model that is ready to decode: its backend, its drafters, the policy and the engine."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import torch

from hf_hybrid_spec.backends.needs import Needs
from hf_hybrid_spec.backends.table import choose_backend
from hf_hybrid_spec.drafters.self_draft import SelfDrafter
from hf_hybrid_spec.engine.engine import Engine
from hf_hybrid_spec.engine.overlap import Overlap
from hf_hybrid_spec.engine.sequence import Sequence
from hf_hybrid_spec.policy.context import TargetInfo, TargetState
from hf_hybrid_spec.policy.draft import Id
from hf_hybrid_spec.policy.protocols import Policy
from hf_hybrid_spec.runners.model_runner import ModelRunner
from hf_hybrid_spec.session import advice
from hf_hybrid_spec.session.setup import Setup
from hf_hybrid_spec.session.tally import Record
from hf_hybrid_spec.target.notices import log_once
from hf_hybrid_spec.target.taps import HiddenStateTap


class Session:
    """Its owner adds sequences, steps its `engine`, and ends them, all from one thread.

    Making one raises a `Refusal` if the model cannot take drafts. The model must not be changed
    while the session is open.
    """

    @torch.no_grad()
    def __init__(
        self,
        module: Any,
        setup: Setup,
        record: Record,
        needs: Needs,
        *,
        sample: bool = False,
        lockstep: bool = False,
        tap: HiddenStateTap | None = None,
        new_policy: Callable[["Session"], Policy] | None = None,
    ) -> None:
        """`sample` says whether most rows will, which only selects what is known of their drafts.

        `lockstep` is for a caller that must see all rows' logits together. `tap` and `new_policy`
        are those of a candidate generator that is not ours.
        """
        self._setup, self._record = setup, record
        self.sequences: dict[Id, Sequence] = {}  # that the engine has, oldest first
        self._state: TargetState | None = None  # what our policy has learned of the model
        self._self_drafter: SelfDrafter | None = None
        self._is_closed = False
        with ExitStack() as stack:
            self.backend = backend = choose_backend(module, needs, stack)
            self.model = model = backend.use.model
            if needs.is_frugal:
                setup = replace(setup, finds_drafter=False)
            call = {"batch": backend.use.is_batch, "budget": needs.budget, "salts": needs.salts}
            self.drafters = setup.open_drafters(model, stack, backend.use.advice, **call)
            model.tap = self.drafters[0].tap if self.drafters else tap
            self.runner = ModelRunner(backend, setup.prefixes)
            has_trees = backend.takes_trees and all(drafter.trees for drafter in self.drafters)
            in_lockstep = lockstep or not has_trees
            policy = new_policy(self) if new_policy else self._our_policy(sample, in_lockstep)
            followers = filter(None, [*self.drafters, self._self_drafter])
            # A call's rows all start together, so only rows that come and go need chunks.
            chunk = backend.chunk_tokens if needs.prompts is None else None
            overlap = Overlap(backend.cost, model.device) if backend.runs_aside else None
            self.engine = Engine(
                self.runner, policy, record, followers, in_lockstep, chunk, overlap
            )
            if (notice := backend.precision_notice()) is not None:
                log_once(notice)
            record.advise(backend.use.advice)
            if lockstep:
                record.advise([advice.WHOLE_COLUMNS])
            record.lap("setup")
            stack.callback(self._count_passes)
            stack.callback(self.runner.disown_unfinished)
            stack.callback(self.runner.close)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if error is None:
            self.close()
        else:
            self._stack.__exit__(kind, error, traceback)

    def add(self, sequence: Sequence, salt: str | None = None) -> None:
        """The engine's next steps prefill and decode it. `salt` is that of its job."""
        self.sequences[sequence.id] = sequence
        if salt is not None:
            self.backend.use.needs.salts[sequence.id] = salt
        self.engine.add(sequence)

    def end(self, sequence: Sequence, is_whole: bool) -> None:
        """Take a sequence out, if it was added, and count it.

        A whole one, which was neither cancelled nor failed, also goes to the state folder and the
        listeners.
        """
        setup, request = self._setup, sequence.request
        if self.sequences.pop(sequence.id, None) is not None:
            self.engine.remove(sequence)
        self.backend.use.needs.salts.pop(sequence.id, None)
        if sequence.error is None:
            self._record.add_row(sequence.sources[: sequence.end])
        if not is_whole:
            return
        if setup.warm is not None and self._state is not None:
            setup.warm.save(self.backend, self._state, request, sequence.end)
        for listener in tuple(setup.listeners):
            listener(self.model.module.name_or_path, request, sequence.end)

    @torch.no_grad()
    def close(self, outputs: list[list[int]] | None = None) -> None:
        """End all sequences. `outputs` are a finished call's rows, with their padding."""
        if self._is_closed:
            return
        self._is_closed = True
        awaits_copy = self._self_drafter is not None and self._self_drafter.is_waiting
        with self._stack:
            self.runner.close(outputs)
            for sequence in list(self.sequences.values()):
                self.end(sequence, is_whole=outputs is not None)
        record = self._record
        record.lap("emit")
        untried = "" if self._setup.names_drafter else self.model.module.name_or_path
        record.advise(
            advice.after_decoding(record.stats, bool(self.drafters), awaits_copy, untried)
        )

    def abandon(self) -> None:
        """Let go of the model after a failed pass. The sequences can go on in another session."""
        self._is_closed = True
        self._stack.close()

    def _our_policy(self, sample: bool, lockstep: bool) -> Policy:
        setup, backend, module = self._setup, self.backend, self.model.module
        states = setup.speculator.states.setdefault(module, {})
        if sample not in states:
            states[sample] = setup.new_state(module)
            if setup.warm is not None:
                setup.warm.load(backend, states[sample], sample)
        self._state = states[sample]
        self._self_drafter = setup.open_self_drafter(backend)
        target = TargetInfo(
            backend.cost, self.model.vocab_size, backend.takes_trees, lockstep, backend.padding
        )
        return setup.new_policy(target, self._state, self.drafters, sample, self._self_drafter)

    def _count_passes(self) -> None:
        stats = self._record.stats
        stats.runner = self.backend.name
        stats.target_passes += self.model.passes
        stats.reused_tokens += self.model.reused
        stats.drafter_passes += sum(drafter.passes for drafter in self.drafters[:1])
        stats.companion_passes += sum(companion.passes for companion in self.drafters[1:])
        if self._self_drafter is not None:
            stats.drafter_passes += self._self_drafter.passes
            self._record.advise(self._self_drafter.advice)
