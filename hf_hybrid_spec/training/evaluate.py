"""How well the predictor finds the suffix drafts that pay, beside the raw suffix score."""

from dataclasses import dataclass

import numpy as np
from sklearn.metrics import average_precision_score, precision_score, recall_score

from hf_hybrid_spec.drafting.history import History
from hf_hybrid_spec.estimation.chain_features import CHAIN_FEATURES
from hf_hybrid_spec.estimation.network import Network
from hf_hybrid_spec.estimation.shapes import TokenShapes
from hf_hybrid_spec.training.replay import Examples, Recording, chain_examples, copy_of
from hf_hybrid_spec.training.traces import Trace

THRESHOLD = 6


@dataclass(frozen=True)
class Quality:
    drafts: int
    reaching: float  # the share of drafts with at least THRESHOLD accepted tokens
    precision: float
    recall: float
    ranking: float  # average precision
    score_ranking: float  # the same for the suffix score

    @classmethod
    def of(cls, network: Network, examples: Examples) -> "Quality":
        reached, payoffs = examples.labels >= THRESHOLD, network(examples.features)
        scores = examples.features[:, CHAIN_FEATURES.index("score")]
        return cls(
            len(reached),
            reached.mean(),
            precision_score(reached, payoffs >= THRESHOLD, zero_division=np.nan),
            recall_score(reached, payoffs >= THRESHOLD, zero_division=np.nan),
            average_precision_score(reached, payoffs),
            average_precision_score(reached, scores),
        )


def held_out_examples(
    network: Network, traces: list[Trace], history: History, shapes: TokenShapes
) -> Examples:
    """Every draft of these traces. Each starts from `history`, and none sees another."""
    return Examples.join(
        chain_examples(Recording(trace, copy_of(history)), shapes, THRESHOLD, network)
        for trace in traces
    )
