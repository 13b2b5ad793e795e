"""The source "self": the target's 4-bit copy, which drafts on top of the target's own cache."""

import time

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.backends.contract import SmallCopy
from hf_hybrid_spec.drafters.base import BaseDrafter
from hf_hybrid_spec.engine.logits import top_k
from hf_hybrid_spec.engine.sampler import KeyedNoise, StreamNoise
from hf_hybrid_spec.engine.sequence import Sequence
from hf_hybrid_spec.policy.cost import Cost
from hf_hybrid_spec.policy.draft import Draft, Id, Path, TopK

TOP = 4
SHORTLIST = 64  # of the likeliest tokens, among which a sampled row's is looked for
# The copy's scores are the target's, give or take a few tenths. So it is much surer of the
# target's choice than its own probabilities say, and its scores are multiplied by this.
SHARPNESS = 4.0


class SelfDrafter(BaseDrafter):
    """It has no prefill and nothing to catch up on.

    Its nodes wait in the spare slots of the target's cache, so each runs once in a step. The
    target's pass then overwrites them.
    """

    def __init__(self, copy: SmallCopy, at_once: bool) -> None:
        """With `at_once`, the copy is made without waiting for work that would repay it."""
        super().__init__()
        self._copy, self._at_once = copy, at_once
        self.cost = copy.cost
        self._passes = 0
        self._lengths: dict[Id, int] = {}  # of each row's text, when its nodes were run
        self._noises: dict[Id, KeyedNoise | StreamNoise] = {}

    @property
    def passes(self) -> int:
        return self._passes

    @property
    def advice(self) -> list[str]:
        return self._copy.advice

    @property
    def is_waiting(self) -> bool:
        """Whether the copy is yet to be made, and nothing has been found to prevent that."""
        return not (self._copy.is_made or self.advice)

    def add(self, sequence: Sequence) -> None:
        super().add(sequence)
        self._lengths[sequence.id] = 0

    def remove(self, id: Id) -> None:
        super().remove(id)
        del self._lengths[id]
        self._noises.pop(id, None)

    def max_depth(self) -> int:
        return 2**31 if self.prepare() else 0

    def backlog(self) -> int:
        return 0

    def times(self, target: Cost, tokens: np.ndarray) -> np.ndarray:
        if self.cost is not None:
            lengths = [len(sequence.request.tokens) for sequence in self.sequences.values()]
            self.cost.select(len(lengths), sum(lengths) / len(lengths))
        return self._copy.times(target, tokens)

    def prepare(self) -> bool:
        if not self._copy.is_made:
            start = time.perf_counter()
            requests = [sequence.request for sequence in self.sequences.values()]
            ahead = max(request.budget - request.generated for request in requests)
            self._copy.make_if_due(requests[0].tokens, ahead, self._at_once)
            self.prefill_seconds += time.perf_counter() - start
        return self._copy.is_made

    def run(self, drafts: dict[Id, Draft]) -> None:
        start = time.perf_counter()
        new = {id: paths for id, draft in drafts.items() if (paths := self._new_paths(id, draft))}
        if not new:
            return
        trees = {}
        for id, paths in new.items():
            tree = Draft.tree([*self.known[id], *paths][1:])
            trees[id] = tree.after(self.sequences[id].request.tokens[-1:]), len(self.known[id])
        logits = self._copy.run(trees)
        no_scores = torch.empty(0)
        if logits is None:
            for id, paths in new.items():
                self.known[id] |= {path: ({}, no_scores) for path in paths}
                self._lengths[id] = 0  # these nodes are not in the cache
            return
        by_row = logits.split([len(paths) for paths in new.values()])
        for (id, paths), row_logits in zip(new.items(), by_row, strict=True):
            for path, top in zip(paths, self._likeliest(id, row_logits, paths), strict=True):
                self.known[id][path] = top, no_scores
        self._passes += 1
        if self.cost is not None:
            self.cost.observe(len(logits), time.perf_counter() - start)

    def _new_paths(self, id: Id, draft: Draft) -> list[Path]:
        """The draft's paths that have not been run in this step."""
        sequence = self.sequences[id]
        if self._lengths[id] != len(sequence.request.tokens):
            self._lengths[id] = len(sequence.request.tokens)
            self.known[id] = {}
            if sequence.sampler.config.sample:
                self._noises[id] = sequence.sampler.coming_noise()
        return [path for path in draft.paths() if path not in self.known[id]]

    def _likeliest(self, id: Id, logits: Tensor, paths: list[Path]) -> list[TopK]:
        """The tokens that the target may choose after each path, with a guess at their chances."""
        sampler = self.sequences[id].sampler
        if sampler.is_argmax:
            return top_k(logits.mul_(SHARPNESS), TOP)[1]
        scores, tokens = sampler.shortlist(logits, paths, SHORTLIST)
        if sampler.config.sample:
            for row, path in enumerate(paths):
                noise = self._noises[id].at(sampler.request.generated + len(path), logits[row])
                scores[row] += noise[tokens[row]]
        _, tops = top_k(scores.mul_(SHARPNESS), TOP)
        return [
            {shortlist[place]: chance for place, chance in top.items() if chance}
            for shortlist, top in zip(tokens.tolist(), tops, strict=True)
        ]
