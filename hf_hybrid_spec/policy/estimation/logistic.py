"""Logistic regression that learns during decoding."""

import numpy as np

from hf_hybrid_spec.policy.native.library import library

_INPUTS = 12  # as in native/logistic.h


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(logits / 2)


def log_odds(chances: np.ndarray) -> np.ndarray:
    """The inverse of `sigmoid`, softened so that it is finite at 0 and 1."""
    return np.log((chances + 0.002) / (1.002 - chances))


class OnlineLogistic:
    """A logistic regression that takes one Newton step a pass. Threads may share one.

    `trust` is the precision of each prior weight.
    """

    def __init__(self, prior: np.ndarray, trust: np.ndarray) -> None:
        self.state = np.zeros((2 + _INPUTS, _INPUTS))  # weights, trust, then the curvature
        self.state[1] = 1
        self.state[:2, : len(prior)] = prior, trust

    def __setstate__(self, attributes: dict[str, np.ndarray]) -> None:
        """Ray unpickles arrays into shared, read-only memory, and native code writes to this."""
        self.state = attributes["state"].copy()

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return sigmoid(inputs @ self.state[0, : inputs.shape[1]])

    def update(self, inputs: np.ndarray, labels: np.ndarray) -> None:
        samples = np.zeros((len(inputs), _INPUTS + 1))
        samples[:, : inputs.shape[1]] = inputs
        samples[:, -1] = labels
        library().logistic_update(self.state.ctypes.data, samples.ctypes.data, len(samples))
