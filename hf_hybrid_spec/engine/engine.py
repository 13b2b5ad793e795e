"""The one decode loop. Sequences join and leave it between steps."""

import time
from collections.abc import Iterable, Iterator
from itertools import accumulate

from hf_hybrid_spec.engine.acceptance import RowGroup, accept, plan_draws
from hf_hybrid_spec.engine.logits import TargetLogits
from hf_hybrid_spec.engine.runner import Follower, Forward, Runner
from hf_hybrid_spec.engine.sequence import Sequence
from hf_hybrid_spec.engine.stats import Recorder
from hf_hybrid_spec.engine.transfer import rows_of
from hf_hybrid_spec.policy.draft import Draft, Id, Outcome
from hf_hybrid_spec.policy.protocols import Policy

# Between two chunks of a long prompt, the running sequences get one pass. They get this many while
# one of them has overtaken that prompt, so that a short request is soon out of the way.
_OVERTAKING_PASSES = 16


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
        chunk: int | None = None,
    ) -> None:
        """With `chunk`, other sequences wait for at most about that many tokens of a prefill."""
        self._runner, self._policy, self._recorder = runner, policy, recorder
        self._followers, self._lockstep, self._chunk = list(followers), lockstep, chunk
        self._waiting: dict[Id, Sequence] = {}
        self._running: dict[Id, Sequence] = {}
        self._long: dict[Id, Iterator[Forward | None]] = {}  # the prefills that are under way
        self._left: dict[Id, int] = {}  # about how many tokens each of those has yet to run
        self._passes = 0  # since the last step that prefilled

    def add(self, sequence: Sequence) -> None:
        """It may already have an output, which is then prefilled with its prompt."""
        self._waiting[sequence.id] = sequence
        self._policy.add(sequence.request)

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out, finished or not. What it wrote goes to the history."""
        self._waiting.pop(sequence.id, None)
        if self._long.pop(sequence.id, None) is not None:
            del self._left[sequence.id]
            self._runner.release(sequence.id)
        if sequence.id in self._running:
            self._retire(sequence.id)
        self._policy.remove(sequence.id, sequence.end)

    def step(self, batch: RowGroup | None = None) -> None:
        """One pass: a prefill for sequences that wait, or a draft for each that runs, in turns."""
        lockstep, running = self._lockstep or self._runner.lockstep, self._running
        if not lockstep or (self._waiting and all(own.finished for own in running.values())):
            for id in [id for id, sequence in running.items() if sequence.finished]:
                self._retire(id)
        if self._waiting and not (running and (lockstep or self._passes < self._passes_due())):
            self._passes = 0
            return self._prefill(batch, lockstep)
        self._passes += 1
        if not (max_depth := self._max_depth(lockstep)):
            return None
        drafts = self._policy.propose(max_depth)
        self._recorder.lap("draft")
        while True:
            every = self._with_padding(drafts) if lockstep else {id: drafts[id] for id in running}
            feeds = {id: own.after(running[id].request.tokens[-1:]) for id, own in every.items()}
            start = time.perf_counter()
            draws = plan_draws(running, every, batch)
            forward = self._runner.forward(feeds)
            logits = TargetLogits(forward, every, draws)
            seconds = None if forward.cold else time.perf_counter() - start
            self._recorder.count(drafts)
            self._recorder.lap("verify")
            if not (any(drafts.values()) and logits.has_nan):
                break
            # A mask does not stop NaN: one wrong guess that overflows would spoil its whole row.
            self._runner.commit({})
            drafts = {id: Draft() for id in drafts}
        outcomes = accept(running, every, logits, lockstep, batch)
        self._commit(forward, outcomes)
        return self._policy.observe({id: outcomes[id] for id in drafts}, seconds)

    def _prefill(self, batch: RowGroup | None, lockstep: bool) -> None:
        forward = self._next_prefill(lockstep)
        if forward is not None:
            new = {id: self._waiting.pop(id) for id in [*self._waiting] if id in forward.starts}
            self._running |= new
            for follower in self._followers:
                for id, sequence in new.items():
                    follower.add(sequence)
                    if id in forward.hidden:
                        follower.follow(id, forward.hidden[id])
            drafts = {id: Draft() for id in new}
            logits = TargetLogits(forward, drafts, plan_draws(new, drafts, batch))
            self._policy.observe(accept(new, drafts, logits, batch=batch))
        self._recorder.lap("prefill")

    def _next_prefill(self, lockstep: bool) -> Forward | None:
        """The prompt with the least left to run goes first, and short ones share a pass.

        Of prompts that begin alike, one therefore ends before the others start from its prefix.
        """
        prompts, chunk = (
            {id: own.request.tokens[:] for id, own in self._waiting.items()},
            self._chunk,
        )
        if chunk is None or (lockstep and not self._long):
            return self._runner.prefill(prompts)
        id = min(prompts, key=self._tokens_left)
        if len(prompts[id]) <= chunk:
            others = (own for own in prompts if own != id and len(prompts[own]) <= chunk)
            short = {own: prompts[own] for own in (id, *others)}
            sizes = zip(short, accumulate(map(len, short.values())), strict=True)
            return self._runner.prefill({id: short[id] for id, n in sizes if n <= chunk})
        self._left[id] = self._tokens_left(id) - chunk
        if id not in self._long:
            self._long[id] = self._runner.prefill_in_chunks(id, prompts[id], chunk)
        if (forward := next(self._long[id])) is not None:
            del self._long[id], self._left[id]
        return forward

    def _tokens_left(self, id: Id) -> int:
        prompt = self._waiting[id].request.tokens
        return self._left[id] if id in self._left else len(prompt) - self._runner.known(id, prompt)

    def _passes_due(self) -> int:
        """How many passes the running sequences get before the next step that prefills."""
        id = min(self._waiting, key=self._tokens_left)
        return _OVERTAKING_PASSES if id in self._long and max(self._running) > id else 1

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

    def _with_padding(self, drafts: dict[Id, Draft]) -> dict[Id, Draft]:
        """In lockstep, a finished sequence's padding is a draft that cannot fail."""
        depth = max(max(draft.depths(), default=-1) + 1 for draft in drafts.values())
        return {
            id: drafts[id] if id in drafts else Draft.chain([own.stopping.pad] * depth)
            for id, own in self._running.items()
        }

    def _commit(self, forward: Forward, outcomes: dict[Id, Outcome]) -> None:
        paths = {id: [0, *(node + 1 for node in own.path)] for id, own in outcomes.items()}
        self._runner.commit(paths)
        for follower in self._followers:
            for id, hidden in forward.hidden.items():
                follower.follow(id, rows_of(hidden, paths[id]))
        self._recorder.lap("emit")

    def _retire(self, id: Id) -> None:
        del self._running[id]
        self._runner.release(id)
        for follower in self._followers:
            follower.remove(id)
