"""The source "self": the target's 4-bit copy, which drafts on top of the target's own cache."""

import time

import numpy as np
import torch

from hf_hybrid_spec.backends.cpu import quantized
from hf_hybrid_spec.backends.cpu.copy_keeper import CopyKeeper
from hf_hybrid_spec.backends.cpu.program import Program
from hf_hybrid_spec.backends.plan import Plan
from hf_hybrid_spec.drafters.base import BaseDrafter
from hf_hybrid_spec.engine.logits import top_k
from hf_hybrid_spec.engine.sampler import KeyedNoise, StreamNoise
from hf_hybrid_spec.engine.sequence import Sequence
from hf_hybrid_spec.policy.cost import Cost
from hf_hybrid_spec.policy.draft import Draft, Id, Path, TopK
from hf_hybrid_spec.runners.guard import ModelRunner

TOP = 4
SHORTLIST = 64  # of the likeliest tokens, among which a sampled row's is looked for
# The copy's scores are the target's, give or take a few tenths. So it is much surer of the
# target's choice than its own probabilities say, and its scores are multiplied by this.
SHARPNESS = 4.0
OVERHEAD = 0.06  # of a pass of the target, which that of the copy takes beside reading its weights
MAX_IDLE = 64  # steps after which its measured time is doubted, as the machine may have been busy


class SelfDrafter(BaseDrafter):
    """It has no prefill and nothing to catch up on.

    Its nodes wait in the spare slots of the target's cache, so each runs once in a step. The
    target's pass then overwrites them.
    """

    def __init__(self, plan: Plan, runner: ModelRunner, at_once: bool) -> None:
        """With `at_once`, the copy is made without waiting for work that would repay it."""
        super().__init__()
        assert plan.decoder is not None
        self._decoder, self._runner, self._at_once = plan.decoder, runner, at_once
        self._keeper = plan.knowledge.once(CopyKeeper, CopyKeeper)
        self._keeper.check(plan.decoder)
        self._plan = plan
        self.cost = plan.cost_of_copy if plan.needs.measured else None
        share = quantized.bytes_of_copy(plan.decoder) / quantized.bytes_of_original(plan.decoder)
        self._share, self._passes = share + OVERHEAD, 0
        self._steps: dict[Id, int] = {}  # the length of each row's text, when its nodes were run
        self._noises: dict[Id, KeyedNoise | StreamNoise] = {}
        self._program: tuple[int, Program] | None = None  # with the number of its copy
        self.advice: list[str] = []

    @property
    def passes(self) -> int:
        return self._passes

    @property
    def is_waiting(self) -> bool:
        """Whether the copy is yet to be made, and nothing has been found to prevent that."""
        return self._keeper.copy is None and not self.advice

    def add(self, sequence: Sequence) -> None:
        super().add(sequence)
        self._steps[sequence.id] = 0

    def remove(self, id: Id) -> None:
        super().remove(id)
        del self._steps[id]
        self._noises.pop(id, None)

    def max_depth(self) -> int:
        return 2**31 if self.prepare() else 0

    def backlog(self) -> int:
        return 0

    def times(self, target: Cost, tokens: np.ndarray) -> np.ndarray:
        if self.cost is not None:
            lengths = [len(own.request.tokens) for own in self.sequences.values()]
            self.cost.select(len(lengths), sum(lengths) / len(lengths))
        self._keeper.idle += 1
        if self.cost is not None and self.cost.passes and self._keeper.idle < MAX_IDLE:
            return self.cost.of(tokens)
        return self._share * target.of(tokens)

    def prepare(self) -> bool:
        if self._runner.fused is None:
            return False
        if self._keeper.copy is None:
            requests = [own.request for own in self.sequences.values()]
            ahead = max(request.budget - request.generated for request in requests)
            is_due = self._at_once or self._keeper.finds_stored(self._plan)
            if is_due or self._keeper.would_repay(ahead, self._plan.sparsity):
                start = time.perf_counter()
                self.advice = self._keeper.make(self._plan, requests[0].tokens)
                self.prefill_seconds += time.perf_counter() - start
        return self._keeper.copy is not None

    def run(self, drafts: dict[Id, Draft]) -> None:
        start, fused = time.perf_counter(), self._runner.fused
        new = {id: paths for id, draft in drafts.items() if (paths := self._new_paths(id, draft))}
        # Another thread may take the copy away at any time. This reference lasts for the pass.
        if not new or fused is None or (copy := self._keeper.copy) is None:
            for id, paths in new.items():
                self.known[id] |= {path: ({}, torch.empty(0)) for path in paths}
                self._steps[id] = 0  # these nodes are not in the cache
            return
        if self._program is None or self._program[0] != copy.number:
            self._program = copy.number, copy.program(self._decoder)
        trees = {}
        for id, paths in new.items():
            tree = Draft.tree([*self.known[id], *paths][1:])
            trees[id] = tree.after(self.sequences[id].request.tokens[-1:]), len(self.known[id])
        logits = fused.run_copy(self._program[1], trees)
        for (id, paths), own in zip(
            new.items(), logits.split([*map(len, new.values())]), strict=True
        ):
            tops = self._likeliest(id, own, paths)
            self.known[id] |= {
                path: (top, own[:0].clone()) for path, top in zip(paths, tops, strict=True)
            }
        self._passes, self._keeper.idle = self._passes + 1, 0
        if self.cost is not None:
            self.cost.observe(len(logits), time.perf_counter() - start)

    def _new_paths(self, id: Id, draft: Draft) -> list[Path]:
        sequence = self.sequences[id]
        if self._steps[id] != len(sequence.request.tokens):
            self._steps[id], self.known[id] = len(sequence.request.tokens), {}
            if sequence.sampler.config.sample:
                self._noises[id] = sequence.sampler.coming_noise()
        return [path for path in draft.paths() if path not in self.known[id]]

    def _likeliest(self, id: Id, logits: torch.Tensor, paths: list[Path]) -> list[TopK]:
        """After each path: the tokens that the target may choose, with a first guess at chances."""
        sampler = self.sequences[id].sampler
        if sampler.is_argmax:
            return top_k(logits.mul_(SHARPNESS), TOP)[1]
        scores, tokens = sampler.shortlist(logits, paths, SHORTLIST)
        for row, path in enumerate(paths if sampler.config.sample else ()):
            noise = self._noises[id].at(sampler.request.generated + len(path), logits[row])
            scores[row] += noise[tokens[row]]
        tops = zip(tokens.tolist(), top_k(scores.mul_(SHARPNESS), TOP)[1], strict=True)
        return [{own[place]: share for place, share in top.items() if share} for own, top in tops]
