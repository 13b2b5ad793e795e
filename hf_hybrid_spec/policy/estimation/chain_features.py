"""The features from which the payoff of a suffix chain is predicted."""

from collections import deque
from math import prod

import numpy as np

from hf_hybrid_spec.policy.estimation.shapes import SHAPES, TokenShapes
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.sources.suffix_chain import MATCHES, SuffixChain, best_chain
from hf_hybrid_spec.policy.sources.suffix_index import Match

HEAD = 6  # a draft's first tokens decide most of its payoff, so they are described apart
CHAIN_FEATURES = (
    *("score", "match_length", "draft_length", "from_history"),
    *("first_count", "head_count", "head_probability"),
    *("own_match", "own_matches", "own_agreeing_match", "own_agreeing"),
    *("earlier_match", "earlier_matches", "earlier_agreeing_match", "earlier_agreeing"),
    *("age", "in_prompt", "recycled_known", "recycled_product", "recycled_least"),
    *("prompt_length", "generated_length", "relative_position"),
    *("cache_rate", "last_accepted", "mean_accepted"),
    *(f"draft_{shape}" for shape in SHAPES),
    *(f"head_{shape}" for shape in SHAPES),
)
_RECENT = slice(CHAIN_FEATURES.index("cache_rate"), CHAIN_FEATURES.index("mean_accepted") + 1)


class RecentChains:
    """How the cache's drafts have fared over one request's last passes."""

    def __init__(self) -> None:
        self._chosen: deque[bool] = deque([False], maxlen=8)
        self._accepted: deque[int] = deque([0], maxlen=8)

    def note(self, accepted: int | None) -> None:
        """Record a pass. `accepted` is None where the cache's draft was not chosen."""
        self._chosen.append(accepted is not None)
        if accepted is not None:
            self._accepted.append(accepted)

    def features(self) -> tuple[float, float, float]:
        chosen, accepted = self._chosen, self._accepted
        return sum(chosen) / len(chosen), accepted[-1], sum(accepted) / len(accepted)

    def put_into(self, features: np.ndarray) -> np.ndarray:
        """A chain's features as they would be after these passes."""
        features = features.copy()
        features[_RECENT] = np.log1p(self.features())
        return features


def described_chain(
    request: Request, max_length: int, recent: RecentChains, shapes: TokenShapes
) -> tuple[SuffixChain, np.ndarray | None]:
    """The cache's draft and, unless that is empty, its features in the order of CHAIN_FEATURES."""
    found = request.matches(MATCHES)
    chain = best_chain(found, max_length)
    if not chain.tokens:
        return chain, None
    head = chain.tokens[:HEAD]
    numbers = (
        *(chain.score, chain.match_length, len(chain.tokens), chain.from_history),
        *(chain.counts[0], chain.counts[:HEAD][-1], prod(chain.ratios[:HEAD])),
        *_support(head, found, request.generated),
        *_confidence(head, request),
        *(request.prompt_length, request.generated, request.generated / request.budget),
        *recent.features(),
    )
    kinds = shapes.of(chain.tokens)
    parts = [np.log1p(numbers), kinds.mean(0), kinds[:HEAD].mean(0)]
    return chain, np.concatenate(parts, dtype=np.float32)


def _support(head: list[int], found: tuple[list[Match], list[Match]], generated: int) -> list[int]:
    """How many and how long the matches in each index are, and those that go on as `head` does."""
    numbers = []
    agreeing = [[m for m in matches if m.following[: len(head)] == head] for matches in found]
    for pair in zip(found, agreeing, strict=True):
        for matches in pair:
            numbers += [matches[0].length if matches else 0, len(matches)]
    age = agreeing[0][0].age if agreeing[0] else 0
    return [*numbers, min(age, 2048), age > generated]


def _confidence(head: list[int], request: Request) -> tuple[float, float, float]:
    """How sure the target was of these tokens when it last saw the three before each."""
    context = request.context
    known = []
    for token in head:
        if top := request.recycled.after_last(context, 3):
            known.append(top.get(token, 0.0))
        context = (*context[1:], token)
    return len(known), 10 * prod(known), 10 * min(known, default=1)
