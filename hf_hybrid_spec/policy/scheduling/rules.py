"""The published rules: each pass verifies the cache's chain, or else the model's draft."""

from heapq import nlargest
from itertools import islice, takewhile

from hf_hybrid_spec.policy.context import PolicyContext
from hf_hybrid_spec.policy.draft import MODEL, ROOT, SUFFIX, Draft, Outcome, Path
from hf_hybrid_spec.policy.estimation.chain_features import RecentChains, described_chain
from hf_hybrid_spec.policy.sources.suffix_chain import MATCHES, best_chain

MODEL_DRAFT_TOKENS = 5
HEAD_NODES, HEAD_DEPTH, HEAD_BRANCHES = 32, 8, 4  # the tree of Hybrid Verified Decoding


class OneSourceRule:
    """`threshold` gives Hybrid Verified Decoding's rule, and None gives SuffixDecoding's."""

    def __init__(self, session: PolicyContext, threshold: float | None) -> None:
        self._session, self._threshold = session, threshold
        self._recent = [RecentChains() for _ in session.requests]
        head = session.drafter is not None and session.drafter.stepwise
        self._depth = HEAD_DEPTH if head else MODEL_DRAFT_TOKENS
        self._branches = HEAD_BRANCHES if head and session.trees else 1

    def allocate(self, room: dict[int, int]) -> dict[int, Draft]:
        session = self._session
        drafts, to_model = {}, {}
        for row, depth in room.items():
            depth = min(depth, session.max_draft_tokens)
            if SUFFIX in session.sources and (tokens := self._cache_draft(row, depth)):
                known = takewhile(lambda token: token < session.vocab_size, tokens)
                drafts[row] = Draft.chain(list(known), SUFFIX)
            else:
                to_model[row] = min(depth, self._depth)
        return drafts | self._model_drafts(to_model)

    def observe(self, outcomes: dict[int, Outcome]) -> None:
        for row, outcome in outcomes.items():
            self._recent[row].note(len(outcome.path) if SUFFIX in outcome.draft.sources else None)
            self._session.requests[row].advance(outcome, recycle=self._threshold is not None)

    def _cache_draft(self, row: int, depth: int) -> list[int]:
        """The cache's chain if the rule takes it, and otherwise nothing."""
        session, request = self._session, self._session.requests[row]
        if self._threshold is None:
            chain = best_chain(request.matches(MATCHES), depth)
            taken = session.drafter is None or chain.score >= self._depth
        else:
            chain, features = described_chain(request, depth, self._recent[row], session.shapes)
            payoff = 0 if features is None else session.predictor._chain(features[None])[0]
            taken = max(payoff, 0) >= self._threshold
        return chain.tokens if taken else []

    def _model_drafts(self, depths: dict[int, int]) -> dict[int, Draft]:
        """Level by level, expand the likeliest paths; then keep the likeliest of all."""
        drafter, branches = self._session.drafter, self._branches
        chances: dict[int, dict[Path, float]] = {row: {(): 1.0} for row in depths}
        expanded: dict[int, list[Path]] = {row: [] for row in depths}
        for depth in range(max(depths.values(), default=0)):
            if drafter is None or depth >= drafter.reach():
                break
            asked = {row: Draft.tree(own) for row, own in expanded.items() if depth < depths[row]}
            for row, tops in drafter.evaluate(asked).items():
                children = {
                    (*path, token): chances[row][path] * share
                    for node, path in enumerate([(), *expanded[row]], ROOT)
                    if len(path) == depth
                    for token, share in islice(tops[node].items(), branches)
                }
                chances[row] |= children
                expanded[row] += nlargest(branches, children, children.__getitem__)
        most = min(HEAD_NODES, self._session.max_draft_tokens)
        return {  # ties keep their order, so parents come first
            row: Draft.tree(nlargest(1 + most, own, own.__getitem__)[1:], MODEL)
            for row, own in chances.items()
        }
