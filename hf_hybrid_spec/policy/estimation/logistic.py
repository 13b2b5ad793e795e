"""Logistic regression that learns during decoding."""

import numpy as np

_MEMORY = 0.9995  # the weight that an observation keeps as each later one arrives


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(logits / 2)


def log_odds(chances: np.ndarray) -> np.ndarray:
    """A little short of infinite at 0 and 1."""
    return np.log((chances + 0.002) / (1.002 - chances))


class OnlineLogistic:
    """Updated by one Newton step a pass. `trust` is the precision of each prior weight.

    Threads may share one: the state is replaced whole, and a lost update costs nothing.
    """

    def __init__(self, prior: np.ndarray, trust: np.ndarray) -> None:
        self._trust = np.diag(trust)
        self._state = prior, np.zeros_like(self._trust)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return sigmoid(inputs @ self._state[0])

    def update(self, inputs: np.ndarray, labels: np.ndarray) -> None:
        weights, curvature = self._state
        chances = sigmoid(inputs @ weights)
        # The floor bounds the step where the prediction is both confident and wrong.
        spread = np.maximum(chances * (1 - chances), 0.02)
        curvature = curvature * _MEMORY ** len(inputs) + (inputs.T * spread) @ inputs
        gradient = inputs.T @ (labels - chances)
        self._state = weights + np.linalg.solve(curvature + self._trust, gradient), curvature
