"""One request driven from outside, through `get_candidates` and `update_candidate_strategy`."""

import time

import torch
from torch import Tensor

from hf_hybrid_spec.engine.logits import likeliest
from hf_hybrid_spec.engine.sampler import Choice, Chooser
from hf_hybrid_spec.engine.sequence import Transcript
from hf_hybrid_spec.integration.assembly import add_small_models, open_session, small_models
from hf_hybrid_spec.integration.config import Settings, TargetState
from hf_hybrid_spec.models.causal_lm import CausalLM
from hf_hybrid_spec.models.profile import ACCELERATOR_KNEE, in_use
from hf_hybrid_spec.models.vocabulary import shapes_of
from hf_hybrid_spec.policy.context import PolicyContext
from hf_hybrid_spec.policy.draft import ROOT, Draft, Outcome
from hf_hybrid_spec.policy.scheduling.cost import Cost, MeasuredCost
from hf_hybrid_spec.policy.sources.history import fingerprint

_BUDGET = 256  # the caller's limit is unknown, so the features take the end to be this far off


class Standalone:
    """The target is out of sight: its cost is the time between proposing and hearing back."""

    def __init__(self, settings: Settings, ids: list[int], earlier: "Standalone | None") -> None:
        self._learned: TargetState = (
            earlier._learned
            if earlier
            else TargetState(shapes_of(settings.tokenizer), fingerprint(settings.tokenizer))
        )
        cost: Cost = earlier._session.cost if earlier else MeasuredCost(ACCELERATOR_KNEE)
        self._session: PolicyContext = open_session(settings, self._learned, [ids], _BUDGET, cost)
        self._session.trees = False
        (self._request,) = self._session.requests
        self._transcript = Transcript(torch.empty((1, 0), dtype=torch.long), None)
        self._transcript.tokens = [self._request.tokens]
        self._models = small_models(settings, None)
        if self._models:
            self._session.vocab_size = CausalLM(self._models[0].module).vocab_size
            chooser = Chooser(Choice(), self._transcript, lockstep=True, keyed=False)
            with in_use(self._models):
                add_small_models(self._session, settings, self._models, self._transcript, chooser)
        self._policy = settings.make_policy(self._session)
        self._draft, self._proposed = Draft(), 0.0

    def is_extended_by(self, ids: list[int]) -> bool:
        return ids[: len(self._request.tokens)] == self._request.tokens

    def propose(self, ids: list[int]) -> list[int]:
        self.observe(ids, None)
        self._request.budget = self._request.generated + _BUDGET
        with in_use(self._models):
            self._draft = self._policy.allocate({0: self._session.max_draft_tokens})[0]
        self._proposed = time.perf_counter()
        return self._draft.tokens

    def observe(self, ids: list[int], scores: Tensor | None) -> None:
        new = ids[len(self._request.tokens) :]
        if not new:
            return
        draft, self._draft, tops = self._draft, Draft(), {}
        path = draft.follow(new)
        if isinstance(scores, Tensor) and scores.ndim == 3:
            if self._request.generated:  # the first pass may include the prefill
                self._session.cost.observe(scores.shape[1], time.perf_counter() - self._proposed)
            # A subclass may have changed the draft, so only the accepted part is sure to be ours.
            tops = dict(enumerate(likeliest(scores[0, : len(path) + 1])[1], ROOT))
        self._policy.observe({0: Outcome(draft, path, new, tops)})

    def finish(self) -> None:
        self._request.finish()
