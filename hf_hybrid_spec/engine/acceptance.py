"""Walking verified drafts token by token, and emitting what plain decoding would."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_hybrid_spec.engine.logits import Verdict
from hf_hybrid_spec.engine.sampler import Chooser
from hf_hybrid_spec.engine.sequence import Transcript
from hf_hybrid_spec.policy.draft import ROOT, TARGET, Draft, Outcome


@dataclass(frozen=True)
class Stopping:
    """When a row is finished, and what it emits from then on."""

    budget: int  # the most new tokens
    eos: frozenset[int] = frozenset()
    criteria: Callable[[Tensor, tuple[Tensor, ...] | None], Tensor] | None = None  # all others
    pad: int | None = None  # None: a finished row writes on until all are finished


class Emitter:
    """Rows may run ahead of each other, but the caller sees whole columns, in order.

    So streamers and stopping criteria get just the calls that plain decoding makes. What a row
    wrote beyond the place where a criterion stops it is thrown away.
    """

    def __init__(
        self,
        transcript: Transcript,
        chooser: Chooser,
        stopping: Stopping,
        lockstep: bool,
        stream: Callable[[Tensor], None] | None = None,
    ) -> None:
        self.transcript, self.lockstep, self.done = transcript, lockstep, False
        self._chooser, self._stopping, self._stream = chooser, stopping, stream
        self._rows = range(len(transcript.tokens))
        self._ends = [stopping.budget for _ in self._rows]  # lowered when a row stops
        self._sources: list[list[str]] = [[] for _ in self._rows]
        self._columns = 0  # that the caller has seen

    def room(self) -> dict[int, int]:
        """For each row that is still writing, the deepest draft that can be of use."""
        tokens, budget = self.transcript.tokens, self._stopping.budget
        return {row: budget - len(tokens[row]) - 1 for row in self._rows if self._writes(row)}

    def complete(self, drafts: dict[int, Draft]) -> dict[int, Draft]:
        """In step, finished rows go along, and their padding is a draft that cannot fail."""
        if not self.lockstep or len(drafts) == len(self._rows):
            return drafts
        depth = max(max(draft.depths(), default=-1) + 1 for draft in drafts.values())
        padding = Draft.chain([self._stopping.pad or 0] * depth)
        return {row: drafts.get(row, padding) for row in self._rows}

    def walk(self, drafts: dict[int, Draft], verdict: Verdict) -> dict[int, Outcome]:
        """Emit the target's token, and go on for as long as the draft holds that token."""
        outcomes = {
            row: Outcome(draft, [], [], verdict.tops(row, len(draft)))
            for row, draft in sorted(drafts.items())
        }
        nodes = dict.fromkeys(outcomes, ROOT)
        while nodes:
            following = {}
            for row, chosen in zip(nodes, self._chooser.choose(verdict, nodes), strict=True):
                token = self._append(row, chosen)
                outcomes[row].tokens.append(token)
                child = drafts[row].child(nodes[row], token)
                if child is not None:
                    following[row] = child
            self._release()
            if self.done or (self.lockstep and len(following) < len(nodes)):
                break
            nodes = {r: node for r, node in following.items() if self.lockstep or self._writes(r)}
            for row, node in nodes.items():
                outcomes[row].path.append(node)
                self._sources[row][-1] = drafts[row].sources[node]
        return outcomes

    def length(self, row: int) -> int:
        """How many of the emitted columns hold the row's own tokens."""
        return self._columns if self._stopping.pad is None else min(self._ends[row], self._columns)

    def output(self, row: int) -> list[int]:
        own = self.transcript.tokens[row][: self.length(row)]
        return own + [self._stopping.pad or 0] * (self._columns - len(own))

    def sequences(self) -> Tensor:
        return self.transcript.batch_ids([self.output(row) for row in self._rows])

    def sources(self) -> list[list[str]]:
        """Who drafted each of each row's own tokens."""
        return [self._sources[row][: self.length(row)] for row in self._rows]

    def _writes(self, row: int) -> bool:
        end = self._stopping.budget if self._stopping.pad is None else self._ends[row]
        return len(self.transcript.tokens[row]) < end

    def _append(self, row: int, token: int) -> int:
        tokens = self.transcript.tokens[row]
        if not self._writes(row):
            token = self._stopping.pad or 0
        tokens.append(token)
        self._sources[row].append(TARGET)
        if token in self._stopping.eos:
            self._ends[row] = min(self._ends[row], len(tokens))
        return token

    def _release(self) -> None:
        """Show the caller each column that no row is still working on."""
        tokens, stopping = self.transcript.tokens, self._stopping
        while not self.done and all(
            len(tokens[row]) > self._columns or not self._writes(row) for row in self._rows
        ):
            column = self._columns
            self._columns += 1
            if stopping.criteria is not None:
                fired = stopping.criteria(self.sequences(), self._chooser.scores).tolist()
                for row in self._rows:
                    if fired[row]:
                        self._ends[row] = min(self._ends[row], self._columns)
            if self._stream is not None:
                emitted = [
                    tokens[row][column] if column < self.length(row) else stopping.pad
                    for row in self._rows
                ]
                self._stream(torch.tensor(emitted))
            self.done = max(self._ends) <= self._columns
