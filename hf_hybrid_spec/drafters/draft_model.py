"""The draft-model source: a small language model with its own KV cache."""

import time
from typing import Protocol

import torch
from torch import Tensor

from hf_hybrid_spec.drafters.scores import DraftScores
from hf_hybrid_spec.engine.logits import likeliest
from hf_hybrid_spec.engine.runner import FEED_TOKENS, Runner, feed
from hf_hybrid_spec.engine.sampler import Chooser
from hf_hybrid_spec.engine.sequence import Transcript
from hf_hybrid_spec.policy.draft import ROOT, Draft, Path, TopK
from hf_hybrid_spec.policy.scheduling.cost import MeasuredCost

TOP = 6


class DraftModel(Protocol):
    @property
    def trees(self) -> bool: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def position_limit(self) -> int: ...

    def start(self, ids: Tensor, mask: Tensor) -> Runner:
        """Prefill a new cache."""


class ModelDrafter:
    """Its cache holds emitted tokens only, and falls behind while other sources draft.

    A pass catches up on those tokens and looks at the drafted nodes at once. The nodes are then
    forgotten: passes this narrow cost little more than one token, and no rollback is ever deep.
    """

    stepwise = False

    def __init__(
        self,
        model: DraftModel,
        transcript: Transcript,
        chooser: Chooser,
        target_vocab_size: int,
        cost: MeasuredCost | None,
    ) -> None:
        self.trees, self.cost = model.trees, cost
        self._model, self._transcript = model, transcript
        self._vocab_size = target_vocab_size
        self._runner: Runner | None = None
        self._fed = [0] * len(transcript.tokens)  # how many of each row's new tokens are cached
        self._opinions = DraftScores(chooser, lambda scores: likeliest(scores, TOP)[1])
        self.scores = self._opinions.scores

    def reach(self) -> int:
        tokens, columns = self._transcript.tokens, self._transcript.prompt.shape[1]
        if columns + min(map(len, tokens)) < 2:  # nothing to prefill
            return 0
        return max(self._model.position_limit - columns - max(map(len, tokens)) + 1, 0)

    def backlog(self, rows: list[int]) -> int:
        tokens, columns = self._transcript.tokens, self._transcript.prompt.shape[1]
        if self._runner is None:
            return columns + max(map(len, tokens))
        self._runner.retain(rows)
        return max(len(tokens[row]) - self._fed[row] for row in rows)

    def evaluate(self, drafts: dict[int, Draft]) -> dict[int, dict[int, TopK]]:
        runner = self._runner = self._runner or self._start()
        pending = self._pending(runner)
        start = time.perf_counter()
        feeds = {}
        for row, tokens in pending.items():
            if tokens:
                self._opinions.known[row] = {}
            tree = drafts.get(row, Draft()).after(tokens)
            feeds[row] = Draft(self._in_vocabulary(tree.tokens), tree.parents, tree.sources)
        paths = {row: draft.paths() for row, draft in drafts.items()}
        width = max(map(len, feeds.values()))
        if width:
            skipped = max(min(map(len, pending.values())) - 1, 0)
            logits = runner.run(feeds, last=width - skipped)
            runner.keep({row: list(range(len(tokens))) for row, tokens in pending.items()})
            places = {
                (row, path): (index, len(pending[row]) + node - skipped)
                for index, row in enumerate(runner.rows)
                for node, path in enumerate(paths.get(row, [()]), ROOT)
                if path not in self._opinions.known[row]
            }
            self._read(logits, places)
            if self.cost is not None:
                self.cost.observe(len(runner.rows) * width, time.perf_counter() - start)
        return self._opinions.tops(drafts)

    def _start(self) -> Runner:
        transcript = self._transcript
        common = min(map(len, transcript.tokens)) - 1
        ids = transcript.batch_ids([tokens[:common] for tokens in transcript.tokens])
        mask = torch.nn.functional.pad(transcript.mask, (0, common), value=1)
        self._fed = [common] * len(ids)
        return self._model.start(ids.masked_fill(ids >= self._model.vocab_size, 0), mask)

    def _pending(self, runner: Runner) -> dict[int, list[int]]:
        """The tokens to catch up on, of which any excess over one pass is fed here."""
        tokens = self._transcript.tokens
        pending = {row: tokens[row][self._fed[row] :] for row in runner.rows}
        self._fed = [len(own) for own in tokens]
        feed(runner, {row: self._in_vocabulary(own[:-FEED_TOKENS]) for row, own in pending.items()})
        return {row: own[-FEED_TOKENS:] for row, own in pending.items()}

    def _in_vocabulary(self, tokens: list[int]) -> list[int]:
        return [token if token < self._model.vocab_size else 0 for token in tokens]

    def _read(self, logits: Tensor, places: dict[tuple[int, Path], tuple[int, int]]) -> None:
        if not places:
            return
        scores = torch.stack([logits[place] for place in places.values()])
        if extra := self._vocab_size - scores.shape[1]:  # a negative pad cuts
            scores = torch.nn.functional.pad(scores, (0, extra), value=-torch.inf)
        self._opinions.read(scores, list(places))
