"""SuffixDecoding's draft: the most frequent continuation of a match, as one chain."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul

from hf_hybrid_spec.policy.sources.suffix_index import END, Match

MATCHES = 64  # continuations are counted over this many of the longest matches in each index
MIN_PROBABILITY = 0.1


@dataclass(frozen=True)
class SuffixChain:
    tokens: list[int] = field(default_factory=list)
    ratios: list[float] = field(default_factory=list)  # each token's share of the continuations
    counts: list[int] = field(default_factory=list)  # how often it continued them
    match_length: int = 0
    from_history: bool = False

    @property
    def score(self) -> float:
        return sum(accumulate(self.ratios, mul))


def best_chain(found: tuple[list[Match], list[Match]], max_length: int) -> SuffixChain:
    """The chain of highest score over every match length, in a request's text and the history."""
    chains = [
        _follow(matches[: count + 1], max_length, bool(from_history))
        for from_history, matches in enumerate(found)
        for count, match in enumerate(matches)
        if count + 1 == len(matches) or matches[count + 1].length < match.length
    ]
    return max(chains, key=lambda chain: chain.score, default=SuffixChain())


def _follow(matches: list[Match], max_length: int, from_history: bool) -> SuffixChain:
    chain = SuffixChain(match_length=matches[-1].length, from_history=from_history)
    texts = [match.following for match in matches]
    probability = 1.0
    for depth in range(min(max_length, chain.match_length)):  # no longer than its match
        nexts = [text[depth] for text in texts]
        token = nexts[0]
        if token == END or nexts.count(token) < len(nexts):
            counts = Counter(nexts)
            del counts[END]
            if not counts:
                break
            token = max(counts, key=counts.__getitem__)
            texts = [text for text in texts if text[depth] == token]
        probability *= len(texts) / len(nexts)
        if probability < MIN_PROBABILITY:
            break
        chain.tokens.append(token)
        chain.ratios.append(len(texts) / len(nexts))
        chain.counts.append(len(texts))
    return chain
