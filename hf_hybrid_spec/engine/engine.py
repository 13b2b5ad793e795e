"""The one decode loop. Sequences join and leave it between steps."""

import time
from collections.abc import Iterable

from hf_hybrid_spec.engine.acceptance import Batch, accept, plan_draws
from hf_hybrid_spec.engine.logits import TargetLogits
from hf_hybrid_spec.engine.runner import Follower, Runner
from hf_hybrid_spec.engine.sequence import Sequence
from hf_hybrid_spec.engine.stats import Recorder
from hf_hybrid_spec.engine.transfer import rows_of
from hf_hybrid_spec.policy.draft import Draft, Id, Outcome
from hf_hybrid_spec.policy.protocols import Policy


class Engine:
    """Between steps, the runner's cache holds each sequence up to, but not with, its last token.

    In lockstep all sequences advance equally. Those that are finished go along, emitting padding,
    until they are removed, and new ones wait until no other is left.
    """

    def __init__(
        self,
        runner: Runner,
        policy: Policy,
        recorder: Recorder,
        followers: Iterable[Follower] = (),
        lockstep: bool = False,
    ) -> None:
        self._runner, self._policy, self._recorder = runner, policy, recorder
        self._followers, self._lockstep = list(followers), lockstep
        self._waiting: dict[Id, Sequence] = {}
        self._running: dict[Id, Sequence] = {}

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence.id] = sequence
        self._policy.add(sequence.request)

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out, finished or not. What it wrote goes to the history."""
        self._waiting.pop(sequence.id, None)
        if sequence.id in self._running:
            self._retire(sequence.id)
        self._policy.remove(sequence.id, sequence.end)

    def step(self, batch: Batch | None = None) -> dict[Id, Outcome]:
        """One pass: the prefill of the sequences that wait, or else a draft for each that runs."""
        lockstep = self._lockstep or self._runner.lockstep
        done = all(sequence.finished for sequence in self._running.values())
        if not lockstep or (self._waiting and done):
            for id in [id for id, sequence in self._running.items() if sequence.finished]:
                self._retire(id)
        if self._waiting and not (lockstep and self._running):
            return self._prefill(batch)
        max_depth = self._max_depth(lockstep)
        if not max_depth:
            return {}
        drafts = self._policy.propose(max_depth)
        self._recorder.lap("draft")
        return self._verify(drafts, lockstep, batch)

    def _prefill(self, batch: Batch | None) -> dict[Id, Outcome]:
        new, self._waiting = self._waiting, {}
        forward = self._runner.prefill({id: own.request.tokens[:] for id, own in new.items()})
        self._running |= new
        for follower in self._followers:
            for id, sequence in new.items():
                follower.add(sequence)
                if id in forward.hidden:
                    follower.follow(id, forward.hidden[id])
        drafts = {id: Draft() for id in new}
        logits = TargetLogits(forward, drafts, plan_draws(new, drafts, batch))
        outcomes = accept(new, drafts, logits, batch=batch)
        self._policy.observe(outcomes)
        self._recorder.lap("prefill")
        return outcomes

    def _max_depth(self, lockstep: bool) -> dict[Id, int]:
        """Each unfinished sequence's deepest useful draft, under length and position limits."""
        depths = {
            id: max(min(own.request.budget - own.request.generated, self._runner.room(id)) - 1, 0)
            for id, own in self._running.items()
            if not own.finished
        }
        if lockstep and depths:
            room = min(map(self._runner.room, self._running)) - 1
            return dict.fromkeys(depths, max(min(room, *depths.values()), 0))
        return depths

    def _verify(
        self, drafts: dict[Id, Draft], lockstep: bool, batch: Batch | None
    ) -> dict[Id, Outcome]:
        running, every = self._running, drafts
        if lockstep:  # a finished sequence's padding is a draft that cannot fail
            depth = max(max(draft.depths(), default=-1) + 1 for draft in drafts.values())
            every = {id: Draft.chain([own.stopping.pad] * depth) for id, own in running.items()}
        every = {id: drafts.get(id, every[id]) for id in running}
        feeds = {id: draft.after(running[id].request.tokens[-1:]) for id, draft in every.items()}
        start = time.perf_counter()
        draws = plan_draws(running, every, batch)
        forward = self._runner.forward(feeds)
        logits = TargetLogits(forward, every, draws)
        seconds = None if forward.cold else time.perf_counter() - start
        self._recorder.count(drafts)
        self._recorder.lap("verify")
        if any(drafts.values()) and (forward.void or logits.has_nan):
            # A mask does not stop NaN: one wrong guess that overflows would spoil its whole row.
            self._runner.commit({})
            return self._verify({id: Draft() for id in drafts}, lockstep, batch)
        outcomes = accept(running, every, logits, lockstep, batch)
        paths = {id: [0, *(node + 1 for node in own.path)] for id, own in outcomes.items()}
        self._runner.commit(paths)
        for follower in self._followers:
            for id, hidden in forward.hidden.items():
                follower.follow(id, rows_of(hidden, paths[id]))
        self._recorder.lap("emit")
        self._policy.observe({id: outcomes[id] for id in drafts}, seconds)
        return outcomes

    def _retire(self, id: Id) -> None:
        del self._running[id]
        self._runner.release(id)
        for follower in self._followers:
            follower.remove(id)
