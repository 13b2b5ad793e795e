"""The published rules: each pass verifies the cache's chain, or else the model's draft."""

from heapq import nlargest
from itertools import accumulate, islice, takewhile
from operator import mul

from hf_hybrid_spec.policy.context import PolicyContext
from hf_hybrid_spec.policy.draft import MODEL, ROOT, SELF, SUFFIX, Draft, Id, Outcome, Path
from hf_hybrid_spec.policy.estimation.chain_features import RecentChains, described_chain
from hf_hybrid_spec.policy.estimation.predictor import parts_of
from hf_hybrid_spec.policy.protocols import Policy
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.sources.grammar import Grammar
from hf_hybrid_spec.policy.sources.suffix_chain import MATCHES, best_chain

MODEL_DRAFT_TOKENS = 5
HEAD_NODES, HEAD_DEPTH, HEAD_BRANCHES = 32, 8, 4  # the tree of Hybrid Verified Decoding


class OneSourceRule(Policy):
    """The policy "threshold" is Hybrid Verified Decoding's rule, and "score" SuffixDecoding's."""

    def __init__(self, context: PolicyContext) -> None:
        super().__init__()
        self._context, self._config = context, context.config
        self._predicts = context.config.policy == "threshold"
        self._recent: dict[Id, RecentChains] = {}

    def add(self, request: Request) -> None:
        super().add(request)
        self._recent[request.id] = RecentChains()

    def remove(self, id: Id, length: int | None = None) -> None:
        super().remove(id, length)
        del self._recent[id]

    def propose(self, max_depth: dict[Id, int]) -> dict[Id, Draft]:
        drafts, to_model = {}, {}
        grammars = {id: self.requests[id].grammar() for id in max_depth}
        for id, depth in max_depth.items():
            depth = min(depth, self._config.max_draft_tokens)
            tokens, source = self._hinted(id, depth, grammars[id])
            if not tokens and SUFFIX in self._config.sources:
                tokens, source = self._cache_draft(id, depth), SUFFIX
            if tokens:
                known = takewhile(lambda token: token < self._context.target.vocab_size, tokens)
                drafts[id] = Draft.chain(list(known), source)
            else:
                to_model[id] = depth
        drafts |= model_drafts(self._context, to_model)
        return {id: _allowed(draft, grammars[id]) for id, draft in drafts.items()}

    def observe(self, outcomes: dict[Id, Outcome], seconds: float | None = None) -> None:
        for id, outcome in outcomes.items():
            self._recent[id].note(len(outcome.path) if SUFFIX in outcome.draft.sources else None)
            self.requests[id].learn(outcome, recycle=self._predicts)

    def _hinted(self, id: Id, depth: int, grammar: Grammar | None) -> tuple[list[int], str]:
        """The likely part of the request's own hints, which come before either source."""
        hints = self.requests[id].hints(depth)[:1]
        if grammar:
            hints.append(grammar.hint(depth))
        for tokens, chances, source in hints:
            if likely := sum(path > 0.5 for path in accumulate(chances, mul)):
                return tokens[:likely], source
        return [], SUFFIX

    def _cache_draft(self, id: Id, depth: int) -> list[int]:
        """The cache's chain, or nothing if the rule prefers the drafter."""
        context, request = self._context, self.requests[id]
        if not (context.drafter or context.self_drafter):  # then no chain displaces anything
            return best_chain(request.matches(MATCHES), depth).tokens
        if self._predicts:
            chain, features = described_chain(
                request, depth, self._recent[id], context.state.shapes
            )
            payoff = 0 if features is None else parts_of(context.predictor).chain(features[None])[0]
            taken = max(payoff, 0) >= self._config.threshold
        else:
            chain = best_chain(request.matches(MATCHES), depth)
            taken = chain.score >= _model_shape(context)[0]
        return chain.tokens if taken else []


def _allowed(draft: Draft, grammar: Grammar | None) -> Draft:
    if grammar is None:
        return draft
    paths = [path for path in draft.paths()[1:] if grammar.allowed(path) == len(path)]
    return Draft.tree(paths, *draft.sources[:1])


def model_drafts(context: PolicyContext, depths: dict[int, int]) -> dict[int, Draft]:
    """Level by level, expand the likeliest paths; then keep the likeliest of all."""
    drafter, source = (context.drafter, MODEL) if context.drafter else (context.self_drafter, SELF)
    most_depth, branches = _model_shape(context)
    depths = {row: min(depth, most_depth) for row, depth in depths.items()}
    chances: dict[int, dict[Path, float]] = {row: {(): 1.0} for row in depths}
    expanded: dict[int, list[Path]] = {row: [] for row in depths}
    for depth in range(max(depths.values(), default=0)):
        if drafter is None or depth >= drafter.max_depth():
            break
        asked = {row: Draft.tree(paths) for row, paths in expanded.items() if depth < depths[row]}
        for row, tops in drafter.evaluate(asked).items():
            children: dict[Path, float] = {}
            for node, path in enumerate([(), *expanded[row]], ROOT):
                if len(path) == depth and node in tops:
                    for token, share in islice(tops[node].items(), branches):
                        children[(*path, token)] = chances[row][path] * share
            chances[row] |= children
            expanded[row] += nlargest(branches, children, children.__getitem__)
    most = min(HEAD_NODES, context.config.max_draft_tokens)
    return {  # ties keep their order, so parents come first
        row: Draft.tree(nlargest(1 + most, by_path, by_path.__getitem__)[1:], source)
        for row, by_path in chances.items()
    }


def _model_shape(context: PolicyContext) -> tuple[int, int]:
    """The depth of the model's draft, and its branches at each level."""
    if context.drafter is not None and (context.drafter.stepwise or context.drafter.blockwise):
        return HEAD_DEPTH, HEAD_BRANCHES if context.target.trees else 1
    return MODEL_DRAFT_TOKENS, 1
