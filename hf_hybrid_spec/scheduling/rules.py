"""The published rules: each pass verifies the cache's chain, or else the draft model's."""

from itertools import takewhile

from hf_hybrid_spec.drafting.draft import MODEL, SUFFIX, Draft, Outcome
from hf_hybrid_spec.drafting.suffix_chain import MATCHES, best_chain
from hf_hybrid_spec.estimation.chain_features import RecentChains, described_chain
from hf_hybrid_spec.scheduling.session import Session

MODEL_DRAFT_TOKENS = 5


class OneSourceRule:
    """`threshold` gives Hybrid Verified Decoding's rule, and None gives SuffixDecoding's."""

    def __init__(self, session: Session, threshold: float | None) -> None:
        self._session, self._threshold = session, threshold
        self._recent = [RecentChains() for _ in session.requests]

    def allocate(self, room: dict[int, int]) -> dict[int, Draft]:
        session = self._session
        drafts, to_model = {}, {}
        for row, depth in room.items():
            depth = min(depth, session.max_draft_tokens)
            if SUFFIX in session.sources and (tokens := self._cache_draft(row, depth)):
                known = takewhile(lambda token: token < session.vocab_size, tokens)
                drafts[row] = Draft.chain(list(known), SUFFIX)
            else:
                to_model[row] = min(depth, MODEL_DRAFT_TOKENS)
        return drafts | self._model_chains(to_model)

    def observe(self, outcomes: dict[int, Outcome]) -> None:
        for row, outcome in outcomes.items():
            self._recent[row].note(len(outcome.path) if SUFFIX in outcome.draft.sources else None)
            self._session.requests[row].advance(outcome, recycle=self._threshold is not None)

    def _cache_draft(self, row: int, depth: int) -> list[int]:
        """The cache's chain if the rule takes it, and otherwise nothing."""
        session, request = self._session, self._session.requests[row]
        if self._threshold is None:
            chain = best_chain(request.matches(MATCHES), depth)
            taken = session.drafter is None or chain.score >= MODEL_DRAFT_TOKENS
        else:
            chain, features = described_chain(request, depth, self._recent[row], session.shapes)
            payoff = 0 if features is None else session.predictor._chain(features[None])[0]
            taken = max(payoff, 0) >= self._threshold
        return chain.tokens if taken else []

    def _model_chains(self, lengths: dict[int, int]) -> dict[int, Draft]:
        drafter = self._session.drafter
        drafts = {row: Draft() for row in lengths}
        for length in range(max(lengths.values(), default=0)):
            if drafter is None or length >= drafter.reach():
                break
            asked = {row: draft for row, draft in drafts.items() if length < lengths[row]}
            for row, tops in drafter.evaluate(asked).items():
                tokens = drafts[row].tokens + list(tops[len(drafts[row]) - 1])[:1]
                drafts[row] = Draft.chain(tokens, MODEL)
        return drafts
