"""Running the target once over every row's draft."""

import time
from contextlib import nullcontext

from hf_hybrid_spec.engine.acceptance import Emitter
from hf_hybrid_spec.engine.logits import Verdict
from hf_hybrid_spec.engine.runner import Runner, feed
from hf_hybrid_spec.models.hidden_states import HiddenStateTap
from hf_hybrid_spec.policy.draft import Draft, Outcome
from hf_hybrid_spec.policy.scheduling.cost import Cost, charged


class Verifier:
    """Between passes, the cache holds each row's tokens up to, but not with, the last."""

    def __init__(
        self,
        runner: Runner,
        emitter: Emitter,
        cost: Cost,
        padding: float,
        wants_cache: bool,
        tap: HiddenStateTap | None = None,
    ) -> None:
        self._runner, self._emitter, self._cost = runner, emitter, cost
        self._padding, self._wants_cache, self._tap = padding, wants_cache, tap
        self.last: Verdict | None = None

    def room(self) -> dict[int, int]:
        """How deep each unfinished row's draft may go, under the length and position limits."""
        runner, room = self._runner, self._emitter.room()
        if self._emitter.lockstep:
            depth = min(*room.values(), *(runner.room(row) - 1 for row in runner.rows))
            return dict.fromkeys(room, max(depth, 0))
        return {row: max(min(depth, runner.room(row) - 1), 0) for row, depth in room.items()}

    def verify(self, drafts: dict[int, Draft]) -> Verdict:
        runner, tokens = self._runner, self._emitter.transcript.tokens
        if not self._wants_cache:
            runner.retain(list(drafts))
        feeds = {row: draft.after(tokens[row][-1:]) for row, draft in drafts.items()}
        width = max(map(len, feeds.values()))
        self.last = None  # frees the last logits before the next are made
        start = time.perf_counter()
        with self._tap.listening() if self._tap else nullcontext():
            self.last = Verdict(runner.rows, runner.run(feeds, last=width))
        size = charged(sum(map(len, feeds.values())), len(runner.rows) * width, self._padding)
        self._cost.observe(size, time.perf_counter() - start)
        return self.last

    def keep(self, outcomes: dict[int, Outcome]) -> None:
        paths = {row: [0, *(node + 1 for node in own.path)] for row, own in outcomes.items()}
        self._runner.keep(paths)
        if self._tap and self.last:
            self._tap.keep(self._runner.rows, paths, self.last.logits.shape[1])

    def settle(self) -> None:
        """Even out rows that ended apart: plain decoding's cache also holds their padding."""
        if self._wants_cache and not self._emitter.lockstep:
            missing = {}
            for row, tokens in enumerate(self._emitter.transcript.tokens):
                wanted = self._emitter.output(row)[:-1]
                valid = min(len(tokens) - 1, self._emitter.length(row), len(wanted))
                self._runner.shorten(row, len(tokens) - 1 - valid)
                missing[row] = wanted[valid:]
            feed(self._runner, missing)
