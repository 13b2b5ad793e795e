"""What every drafter shares: the sequences that it follows, and its scores for one step."""

from collections.abc import Callable

import torch
from torch import Tensor

from hf_hybrid_spec.engine.scoring import Scorer
from hf_hybrid_spec.engine.sequence import Sequence
from hf_hybrid_spec.policy.cost import Cost
from hf_hybrid_spec.policy.draft import ROOT, Draft, Id, Path, TopK
from hf_hybrid_spec.target.taps import HiddenStateTap


class BaseDrafter:
    """A drafter, which is a `Follower` to the engine and a `Drafter` to the policy."""

    trees = True
    stepwise = False
    blockwise = False
    unrolls = False
    keeps_scores = False  # whether someone reads its `scores`, which a replay need not keep
    cost: Cost | None = None
    prefill_seconds = 0.0
    tap: HiddenStateTap | None = None  # for the target's hidden states, if it drafts from them
    reader: Callable[[], object] | None = None  # reads a pass's scores, if no tops are wanted

    def __init__(self) -> None:
        self.sequences: dict[Id, Sequence] = {}
        self.known: dict[Id, dict[Path, tuple[TopK, Tensor]]] = {}  # after each drafted path
        self._expected: tuple[list[tuple[Id, Path]], Scorer | None] | None = None

    @property
    def passes(self) -> int:
        raise NotImplementedError

    def max_depth(self) -> int:
        raise NotImplementedError

    def backlog(self) -> int:
        raise NotImplementedError

    def unroll(self, levels: int) -> None:
        raise NotImplementedError

    def evaluate(self, drafts: dict[Id, Draft]) -> dict[Id, dict[int, TopK]]:
        self.run(drafts)
        tops = {}
        for id, draft in drafts.items():
            known, nodes = self.known[id], enumerate(draft.paths(), ROOT)
            tops[id] = {node: known[path][0] for node, path in nodes if path in known}
        return tops

    def run(self, drafts: dict[Id, Draft]) -> None:
        """Make ROOT and every node `known`. One that chooses its own nodes may leave some out."""
        raise NotImplementedError

    def top_k(self, scores: Tensor) -> list[TopK]:
        raise NotImplementedError

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.id] = sequence
        self.known[sequence.id] = {}

    def follow(self, id: Id, hidden: Tensor) -> None:
        pass

    def remove(self, id: Id) -> None:
        del self.sequences[id], self.known[id]

    def scores(self, id: Id, path: Path) -> Tensor:
        """The scores [target vocabulary] after these drafted tokens of the current step."""
        return self.known[id][path][1]

    def expect(self, places: list[tuple[Id, Path]]) -> None:
        """Get ready to `note` these places. Called before their pass, it shares its one upload."""
        rows = [(self.sequences[id].sampler, path) for id, path in places]
        is_idle = all(sampler.is_argmax or sampler.prompt.is_cpu for sampler, _ in rows)
        is_staged = not is_idle and all(sampler.config.stages is not None for sampler, _ in rows)
        self._expected = places, Scorer(rows) if is_staged else None

    def note(self, logits: Tensor, places: list[tuple[Id, Path]]) -> None:
        """Make `places` known from their `logits` [places, target vocabulary].

        The scores that are kept are those after each sequence's processors and noise.
        """
        if self._expected is None or self._expected[0] is not places:
            self.expect(places)
        assert self._expected is not None
        _, scorer = self._expected
        self._expected = None
        samplers = [self.sequences[id].sampler for id, _ in places]
        scores = logits
        if scorer is not None:
            scores = scorer(logits.clone())
        elif not all(sampler.is_argmax for sampler in samplers):
            previews = zip(samplers, logits, places, strict=True)
            scores = torch.stack(
                [sampler.preview(row, path) for sampler, row, (_, path) in previews]
            )
        tops = self.top_k(scores) if self.reader is None else [TopK()] * len(places)
        for (id, path), top, row in zip(places, tops, scores, strict=True):
            self.known[id][path] = {token: share for token, share in top.items() if share > 0}, row
        if self.reader is not None:
            self.reader()
