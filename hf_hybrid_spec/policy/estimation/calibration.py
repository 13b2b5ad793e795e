"""Turning the predictor's and the draft model's views of a node into one chance, learned online."""

import numpy as np

from hf_hybrid_spec.policy.estimation.logistic import OnlineLogistic

_PRIOR = np.array(
    [
        *(0.0, 1.0),  # copied, no draft model: bias, predictor
        *(0.0, 1.0),  # recycled, no draft model: bias, predictor
        *(0.4, 0.5, 0.9),  # a free source and the draft model: bias, predictor, draft model
        *(-0.1, 1.05),  # the draft model alone: bias, draft model
        *(0.0, 0.05, 0.9),  # the 4-bit copy: bias, predictor if a free source agrees, copy
    ]
)
_TRUST = np.array([30.0, 120.0, 30.0, 120.0, 4.0, 20.0, 20.0, 4.0, 20.0, 4.0, 60.0, 20.0])


class Calibration(OnlineLogistic):
    """The regression that gives a node its chance. native/estimation.h asks it and updates it."""

    def __init__(self) -> None:
        super().__init__(_PRIOR, _TRUST)
