"""The features from which the payoff of a suffix chain is predicted."""

from collections import deque
from math import prod

import numpy as np

from hf_hybrid_spec.drafting.request import Request
from hf_hybrid_spec.drafting.suffix_chain import SuffixChain
from hf_hybrid_spec.estimation.shapes import SHAPES, TokenShapes

HEAD = 6  # a draft's first tokens decide most of its payoff, so they are described apart
CHAIN_FEATURES = (
    *("score", "match_length", "draft_length", "from_history"),
    *("first_count", "head_count", "head_probability"),
    *("prompt_length", "generated_length", "relative_position"),
    *("cache_rate", "last_accepted", "mean_accepted"),
    *(f"draft_{shape}" for shape in SHAPES),
    *(f"head_{shape}" for shape in SHAPES),
)


class RecentChains:
    """How the cache's drafts have fared over one request's last passes."""

    def __init__(self) -> None:
        self._chosen: deque[bool] = deque([False], maxlen=8)
        self._accepted: deque[int] = deque([0], maxlen=8)

    def note(self, accepted: int | None) -> None:
        """`accepted` is None where the cache's draft was not chosen."""
        self._chosen.append(accepted is not None)
        if accepted is not None:
            self._accepted.append(accepted)

    def features(self) -> tuple[float, float, float]:
        chosen, accepted = self._chosen, self._accepted
        return sum(chosen) / len(chosen), accepted[-1], sum(accepted) / len(accepted)


def chain_features(
    chain: SuffixChain, request: Request, recent: RecentChains, shapes: TokenShapes
) -> np.ndarray:
    """One row, in the order of CHAIN_FEATURES, for a chain that is not empty."""
    numbers = (
        *(chain.score, chain.match_length, len(chain.tokens), chain.from_history),
        *(chain.counts[0], chain.counts[:HEAD][-1], prod(chain.ratios[:HEAD])),
        *(request.prompt_length, request.generated, request.generated / request.budget),
        *recent.features(),
    )
    kinds = shapes.of(chain.tokens)
    return np.concatenate([np.log1p(numbers), kinds.mean(0), kinds[:HEAD].mean(0)], dtype="f4")
