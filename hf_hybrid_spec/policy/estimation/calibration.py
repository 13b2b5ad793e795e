"""Turning the predictor's and the draft model's views of a node into one chance, learned online."""

import math
from collections.abc import Sequence

import numpy as np

from hf_hybrid_spec.policy.draft import SUFFIX
from hf_hybrid_spec.policy.estimation.logistic import OnlineLogistic
from hf_hybrid_spec.policy.estimation.node_features import Node

_PRIOR = np.array(
    [
        *(0.0, 1.0),  # copied, no draft model: bias, predictor
        *(0.0, 1.0),  # recycled, no draft model: bias, predictor
        *(0.4, 0.5, 0.9),  # a free source and the draft model: bias, predictor, draft model
        *(-0.1, 1.05),  # the draft model alone: bias, draft model
    ]
)
_TRUST = np.array([30.0, 120.0, 30.0, 120.0, 4.0, 20.0, 20.0, 4.0, 20.0])
_EDGE = 0.002  # the draft model's probabilities count as at least this far from 0 and 1


def _inputs(node: Node) -> tuple[float, ...]:
    if node.drafter_probability is None:
        logit = node.logit or 0.0
        pair = (1, logit, 0, 0) if node.source == SUFFIX else (0, 0, 1, logit)
        return (*pair, 0, 0, 0, 0, 0)
    odds = math.log((node.drafter_probability + _EDGE) / (1 - node.drafter_probability + _EDGE))
    if node.logit is None:
        return (0, 0, 0, 0, 0, 0, 0, 1, odds)
    return (0, 0, 0, 0, 1, node.logit, odds, 0, 0)


class Calibration:
    def __init__(self) -> None:
        self._model = OnlineLogistic(_PRIOR, _TRUST)

    def chances(self, nodes: Sequence[Node]) -> list[float]:
        return self._model(np.array([_inputs(node) for node in nodes])).tolist() if nodes else []

    def update(self, nodes: Sequence[Node], accepted: Sequence[bool]) -> None:
        """Learn from the children of accepted nodes, whether they were verified or not."""
        if nodes:
            self._model.update(np.array([_inputs(node) for node in nodes]), np.array(accepted))
