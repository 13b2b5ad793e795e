"""One request driven from outside, through `get_candidates` and `update_candidate_strategy`."""

import time
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor

from hf_hybrid_spec.backends.eager import linear
from hf_hybrid_spec.engine.logits import top_k
from hf_hybrid_spec.engine.sampler import Sampler, SamplingConfig
from hf_hybrid_spec.engine.sequence import Sequence, Stopping
from hf_hybrid_spec.policy.context import TargetInfo, TargetState
from hf_hybrid_spec.policy.cost import MeasuredCost, knee_of
from hf_hybrid_spec.policy.draft import ROOT, Draft, Outcome
from hf_hybrid_spec.session.setup import Setup
from hf_hybrid_spec.target.model import CausalLM

_BUDGET = 256  # the caller's limit is unknown, so the features take the end to be this far off


class Standalone:
    """The target is out of sight: its cost is the time between proposing and hearing back."""

    def __init__(self, setup: Setup, ids: list[int], earlier: "Standalone | None") -> None:
        self._setup = setup
        self.known: tuple[TargetInfo, TargetState] = (
            earlier.known
            if earlier
            else (TargetInfo(MeasuredCost(knee_of("cuda")), trees=False), setup.new_state(None))
        )
        target, state = self.known
        with ExitStack() as stack:  # nothing may stay on the models between the caller's calls
            drafters = replace(setup, prefixes=None).open_drafters(None, stack, advice=[])
        if drafters:
            size = max(CausalLM(setup.assistant).vocab_size, len(setup.tokenizer or ()))
            target = replace(target, vocab_size=size)
        self._drafters = [setup.assistant, setup.companion][: len(drafters)]
        self._request = setup.speculator.request(0, ids, _BUDGET)
        sampler = Sampler(self._request, torch.tensor([ids]), SamplingConfig())
        self._sequence = Sequence(self._request, sampler, Stopping())
        for drafter in drafters:
            drafter.add(self._sequence)
        self._policy = setup.new_policy(target, state, drafters, sample=False)
        self._policy.add(self._request)
        self._draft, self._proposed = Draft(), 0.0

    def is_extended_by(self, ids: list[int]) -> bool:
        return ids[: len(self._request.tokens)] == self._request.tokens

    def propose(self, ids: list[int]) -> list[int]:
        self.observe(ids, None)
        self._sequence.end = self._request.budget = self._request.generated + _BUDGET
        with ExitStack() as stack:
            for module in self._drafters if self._setup.fast_linear else ():
                stack.enter_context(linear.attached(module))
            self._draft = self._policy.propose({0: self._setup.policy.max_draft_tokens})[0]
        self._proposed = time.perf_counter()
        return self._draft.tokens

    def observe(self, ids: list[int], scores: Tensor | None) -> None:
        new = ids[len(self._request.tokens) :]
        if not new:
            return
        draft, self._draft, tops, seconds = self._draft, Draft(), {}, None
        path = draft.follow(new)
        if isinstance(scores, Tensor) and scores.ndim == 3:
            # The first pass may include the prefill, and a subclass may have changed the draft.
            if self._request.generated and scores.shape[1] == len(draft) + 1:
                seconds = time.perf_counter() - self._proposed
            tops = dict(enumerate(top_k(scores[0, : len(path) + 1])[1], ROOT))
        self._request.tokens += new
        self._policy.observe({0: Outcome(draft, path, new, tops)}, seconds)
        self._policy.catch_up()

    def finish(self) -> None:
        self._policy.remove(0)
