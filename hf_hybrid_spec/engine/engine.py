"""The one decode loop. Sequences join and leave it between steps."""

import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

from hf_hybrid_spec.engine.acceptance import RowGroup, accept, plan_draws
from hf_hybrid_spec.engine.logits import TargetLogits
from hf_hybrid_spec.engine.overlap import Overlap, StepSums
from hf_hybrid_spec.engine.runner import Follower, Forward, Target
from hf_hybrid_spec.engine.sequence import Sequence
from hf_hybrid_spec.engine.stats import Recorder
from hf_hybrid_spec.engine.transfer import rows_of
from hf_hybrid_spec.policy.draft import Draft, Id, Outcome
from hf_hybrid_spec.policy.protocols import Policy

# Between two chunks of a long prompt, the running sequences get one pass. Those that overtake it
# get up to this many steps, so that a short request is soon out of the way, and no more.
_OVERTAKING_STEPS = 16
_PADDED_ROWS, _PADDING_TOKENS = 8, 32  # in one pass over the padding of finished rows


@dataclass
class _LongPrefill:
    chunks: Generator[Forward | None, None, None]
    tokens_left: int  # roughly


class Engine:
    """Between steps, the target's cache holds each sequence up to, but not with, its last token.

    In lockstep all sequences advance equally. Those that are finished go along, emitting padding,
    until they are removed, and new ones wait until no other is left.
    """

    def __init__(
        self,
        target: Target,
        policy: Policy,
        recorder: Recorder,
        followers: Iterable[Follower] = (),
        lockstep: bool = False,
        chunk: int | None = None,
        overlap: Overlap | None = None,
    ) -> None:
        """With `chunk`, other sequences wait for at most about that many tokens of a prefill.

        With `overlap`, half of the sequences may be drafted for while the others are verified.
        """
        self._target, self._policy, self._recorder = target, policy, recorder
        self._followers, self._chunk = list(followers), chunk
        self._lockstep = lockstep or target.lockstep
        self._waiting: dict[Id, Sequence] = {}  # for their prefill
        self._running: dict[Id, Sequence] = {}
        self._long: dict[Id, _LongPrefill] = {}  # of the waiting ones, those that are under way
        self._overlap = None if self._lockstep or not policy.drafts_aside else overlap
        self._drafted: dict[Id, Draft] = {}  # during the last pass, for the next
        self._has_just_prefilled = False
        self._steps_without_chunk = 0  # for which a long prompt has been waiting

    def add(self, sequence: Sequence) -> None:
        """It may already have an output, which is then prefilled with its prompt."""
        self._waiting[sequence.id] = sequence
        self._policy.add(sequence.request)

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out, finished or not. What it wrote goes to the history."""
        self._waiting.pop(sequence.id, None)
        self._drafted.pop(sequence.id, None)
        if (unfinished := self._long.pop(sequence.id, None)) is not None:
            unfinished.chunks.close()  # the runner then frees what it has prefilled
            self._target.release(sequence.id)
        if sequence.id in self._running:
            self._retire(sequence.id)
        self._policy.remove(sequence.id, sequence.end)

    def step(self, group: RowGroup | None = None) -> None:
        """One pass: a prefill for sequences that wait, or a draft for each that runs, in turns."""
        self._retire_finished()
        self._steps_without_chunk = self._steps_without_chunk + 1 if self._long_prompts() else 0
        self._has_just_prefilled = self._is_prefill_due()
        if self._has_just_prefilled:
            self._prefill(group)
            return
        if not (max_depth := self._max_depth()):
            return
        began = time.perf_counter()
        drafts, resting = self._turns(max_depth)
        drafts = drafts or self._policy.propose(max_depth)
        self._recorder.lap("draft")
        is_whole = len(drafts) == len(max_depth)
        running = self._running if self._lockstep else {id: self._running[id] for id in drafts}
        draft_seconds = time.perf_counter() - began
        while True:
            trees = self._trees_of(running, drafts)
            feeds = {id: tree.after(running[id].request.tokens[-1:]) for id, tree in trees.items()}
            start = time.perf_counter()
            draws = plan_draws(running, trees, group)
            with self._drafting_beside(resting):
                forward = self._target.forward(feeds)
            # A device is busy until the logits are read.
            self._policy.catch_up()
            self._recorder.count(drafts)
            logits = TargetLogits(forward, trees, draws)
            seconds = time.perf_counter() - start if is_whole and not forward.cold else None
            self._recorder.lap("verify")
            if not (any(drafts.values()) and logits.has_nan):
                break
            # A mask does not stop NaN: one wrong guess that overflows would spoil its whole row.
            # So the pass runs again without drafts.
            self._target.commit({})
            drafts, resting = {id: Draft() for id in drafts}, {}
        outcomes = accept(running, trees, logits, self._lockstep, group)
        self._commit(forward, outcomes)
        self._policy.observe({id: outcomes[id] for id in drafts}, seconds)
        if forward.logits.is_cpu:  # there it would not overlap the next pass, but add to its time
            self._policy.catch_up()
        if self._overlap is not None and not forward.cold:
            emitted = sum(len(outcome.tokens) for outcome in outcomes.values())
            size = sum(map(len, feeds.values()))
            sums = StepSums(1, emitted, time.perf_counter() - began, draft_seconds, size)
            self._overlap.observe(len(max_depth), is_whole, sums)

    def pad(self, length: int) -> None:
        """Run the finished sequences on, up to `length` new tokens, for their padding's logits."""
        while short := [row for row in self._running.values() if row.request.generated < length]:
            feeds = {}
            for row in islice(short, _PADDED_ROWS):
                missing = length - row.request.generated
                count = min(missing, _PADDING_TOKENS, max(self._target.room(row.id), 1))
                padding = [row.stopping.pad] * (count - 1)
                feeds[row.id] = Draft.chain([row.request.tokens[-1], *padding])
            forward = self._target.forward(feeds)
            for id, feed in feeds.items():
                row = self._running[id]
                logits = forward.logits[forward.starts[id] :][: len(feed)]
                row.report.keep_logits(row.request.generated, logits.clone())
                for _ in feed.tokens:
                    row.append(row.stopping.pad)
            self._target.commit({id: list(range(len(feed))) for id, feed in feeds.items()})
            self._recorder.lap("verify")

    def _turns(self, max_depth: dict[Id, int]) -> tuple[dict[Id, Draft], dict[Id, int]]:
        """If rows take turns: the drafts of this pass, and the rows to draft for while it runs."""
        drafts = {id: draft for id, draft in self._drafted.items() if id in max_depth}
        self._drafted = {}
        if not self._takes_turns(max_depth):
            return drafts, {}
        if not drafts:
            drafts = self._policy.propose_aside(dict([*max_depth.items()][::2]))
        return drafts, {id: depth for id, depth in max_depth.items() if id not in drafts}

    def _takes_turns(self, rows: dict[Id, int]) -> bool:
        """A row that draws from the global stream would get other numbers in another order."""
        if self._overlap is None or not self._overlap.is_on or len(rows) < 2:
            return False
        return not any(self._running[id].sampler.uses_global_stream for id in rows)

    @contextmanager
    def _drafting_beside(self, resting: dict[Id, int]) -> Iterator[None]:
        """The block launches a pass, and the `resting` rows are drafted for while that runs."""
        if self._overlap is None or not resting:
            yield
            return
        self._overlap.fork()
        yield
        self._recorder.lap("verify")
        with self._overlap.aside():
            self._drafted = self._policy.propose_aside(resting)
        self._recorder.lap("draft")

    def _retire_finished(self) -> None:
        """In lockstep they stay until all are finished and others wait to start.

        One whose logits are wanted stays for `pad`.
        """
        finished = [
            id for id, row in self._running.items() if row.finished and not row.report.wants_tensors
        ]
        if not self._lockstep or (self._waiting and len(finished) == len(self._running)):
            for id in finished:
                self._retire(id)

    def _is_prefill_due(self) -> bool:
        if not (self._waiting and self._running):
            return bool(self._waiting)
        if self._lockstep or self._has_just_prefilled:
            return False
        id = min(self._waiting, key=self._tokens_left)
        is_overtaken = id in self._long and max(self._running) > id
        return not is_overtaken or self._steps_without_chunk > _OVERTAKING_STEPS

    def _long_prompts(self) -> list[Id]:
        """The waiting sequences that are prefilled in chunks."""
        if self._chunk is None or self._lockstep:
            return []
        waiting = self._waiting.items()
        return [id for id, sequence in waiting if len(sequence.request.tokens) > self._chunk]

    def _prefill(self, group: RowGroup | None) -> None:
        """Run whole prompts or a chunk of a long one. A prompt that ends gets its first token."""
        if prompts := self._whole_prompts():
            forward: Forward | None = self._target.prefill(prompts)
        else:
            forward = self._next_chunk()
        if forward is not None:
            self._start_running(forward, group)
        self._recorder.lap("prefill")

    def _whole_prompts(self) -> dict[Id, list[int]]:
        """The prompts of the next prefill; none if it is the turn of a long one.

        The one with the least left to run goes first, and short ones share a pass. Of prompts that
        begin alike, one therefore ends before the others start from its prefix.
        """
        prompts = {id: sequence.request.tokens for id, sequence in self._waiting.items()}
        chunk = self._chunk
        if chunk is None or self._lockstep:
            return {id: list(prompt) for id, prompt in prompts.items()}
        if self._steps_without_chunk > _OVERTAKING_STEPS:
            return {}
        first = min(prompts, key=self._tokens_left)
        short = [id for id in prompts if id != first and len(prompts[id]) <= chunk]
        chosen, tokens = {}, 0
        for id in first, *short:
            tokens += len(prompts[id])
            if tokens > chunk:
                break
            chosen[id] = list(prompts[id])
        return chosen

    def _next_chunk(self) -> Forward | None:
        """Go on with the long prompt that has least left. Only its last chunk has a result."""
        assert self._chunk is not None
        self._steps_without_chunk = 0
        id = min(self._long_prompts(), key=self._tokens_left)
        if id not in self._long:
            prompt = list(self._waiting[id].request.tokens)
            chunks = self._target.prefill_in_chunks(id, prompt, self._chunk)
            self._long[id] = _LongPrefill(chunks, self._tokens_left(id))
        self._long[id].tokens_left -= self._chunk
        forward = next(self._long[id].chunks)
        if forward is not None:
            del self._long[id]
        return forward

    def _start_running(self, prefill: Forward, group: RowGroup | None) -> None:
        new = {id: self._waiting.pop(id) for id in list(self._waiting) if id in prefill.starts}
        self._running |= new
        for follower in self._followers:
            for id, sequence in new.items():
                follower.add(sequence)
                if id in prefill.hidden:
                    follower.follow(id, prefill.hidden[id])
        drafts = {id: Draft() for id in new}
        self._policy.catch_up(prefilling=new)
        logits = TargetLogits(prefill, drafts, plan_draws(new, drafts, group))
        self._policy.observe(accept(new, drafts, logits, group=group))

    def _tokens_left(self, id: Id) -> int:
        """About how many tokens of a waiting sequence's prompt have yet to run."""
        if id in self._long:
            return self._long[id].tokens_left
        prompt = self._waiting[id].request.tokens
        return len(prompt) - self._target.known(id, prompt)

    def _max_depth(self) -> dict[Id, int]:
        """Each unfinished sequence's deepest useful draft, under length and position limits."""
        depths = {}
        for id, sequence in self._running.items():
            if not sequence.finished:
                unspent = sequence.request.budget - sequence.request.generated
                depths[id] = max(min(unspent, self._target.room(id)) - 1, 0)
        if self._lockstep and depths:
            room = min(map(self._target.room, self._running)) - 1
            return dict.fromkeys(depths, max(min(room, *depths.values()), 0))
        return depths

    def _trees_of(self, running: dict[Id, Sequence], drafts: dict[Id, Draft]) -> dict[Id, Draft]:
        """In lockstep, a finished sequence's padding is a draft that cannot fail."""
        if not self._lockstep:
            return {id: drafts[id] for id in running}
        depth = max(max(draft.depths(), default=-1) + 1 for draft in drafts.values())
        return {
            id: drafts[id] if id in drafts else Draft.chain([sequence.stopping.pad] * depth)
            for id, sequence in running.items()
        }

    def _commit(self, forward: Forward, outcomes: dict[Id, Outcome]) -> None:
        """In a feed, node 0 is the row's last token, so the draft's nodes count from 1."""
        paths = {id: [0, *(node + 1 for node in outcome.path)] for id, outcome in outcomes.items()}
        self._target.commit(paths)
        for follower in self._followers:
            for id, hidden in forward.hidden.items():
                follower.follow(id, rows_of(hidden, paths[id]))
        self._recorder.lap("emit")

    def _retire(self, id: Id) -> None:
        del self._running[id]
        self._target.release(id)
        for follower in self._followers:
            follower.remove(id)
