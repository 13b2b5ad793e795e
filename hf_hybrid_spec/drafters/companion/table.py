"""Speculative Verification's table: from a companion's agreement to the chance of acceptance."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hf_hybrid_spec.policy.estimation.logistic import sigmoid

MAX_SAMPLES = 8192  # the latest are kept
_PER_CELL, _MAX_BINS = 50, 8
_PRIOR = np.array([-1.8, 1.8, 1.6])  # log-odds: bias, S, A
_PRIOR_SAMPLES = 10  # what the prior weighs in each cell
_REBIN_EVERY = 16


class Agreement(NamedTuple):
    """How a companion (c) sees the draft model's (q) first choice at one position."""

    token: int
    overlap: float  # S, the sum over the vocabulary of min(q, c)
    ratio: float  # A, min(1, c(token) / q(token))


@dataclass(frozen=True)
class Bins:
    """Cells that hold about equally many samples: S is cut first, and then A within each part."""

    overlap_edges: np.ndarray
    ratio_edges: np.ndarray  # [overlap bins, ratio bins - 1]

    @classmethod
    def of(cls, points: np.ndarray) -> "Bins":
        """The cells for `points` [samples, 2], of S and A."""
        count = int(min(max((len(points) / _PER_CELL) ** 0.5, 1), _MAX_BINS))
        cuts = np.arange(1, count) / count
        edges = np.quantile(points[:, 0], cuts) if len(points) else cuts
        parts = np.searchsorted(edges, points[:, 0], "right")
        within = [points[parts == part, 1] for part in range(count)]
        return cls(edges, np.array([np.quantile(r, cuts) if len(r) else cuts for r in within]))

    def __len__(self) -> int:
        return len(self.ratio_edges) ** 2

    def cells(self, points: np.ndarray) -> np.ndarray:
        parts = np.searchsorted(self.overlap_edges, points[:, 0], "right")
        return parts * len(self.ratio_edges) + (self.ratio_edges[parts] <= points[:, 1:]).sum(1)


class AgreementTable:
    """Starts from a smooth prior, and cuts finer cells as samples arrive.

    Threads may share one: the state is replaced whole, and a lost update costs nothing.
    """

    def __init__(self, samples: np.ndarray | None = None) -> None:
        """`samples` is [n, 3]: S, A, and 1 or 0 for whether the target accepted the token."""
        self.samples = np.empty((0, 3), np.float32) if samples is None else samples[-MAX_SAMPLES:]
        self._rebin()

    def chances(self, points: np.ndarray) -> np.ndarray:
        """The chance of acceptance at each of `points` [n, 2], of S and A."""
        bins, counts, hits = self._state
        cells = bins.cells(points)
        prior = sigmoid(_PRIOR[0] + points @ _PRIOR[1:])
        return (hits[cells] + _PRIOR_SAMPLES * prior) / (counts[cells] + _PRIOR_SAMPLES)

    def update(self, samples: np.ndarray) -> None:
        self.samples = np.concatenate([self.samples, samples], dtype=np.float32)[-MAX_SAMPLES:]
        self._unbinned += len(samples)
        if self._unbinned >= _REBIN_EVERY:
            self._rebin()

    def _rebin(self) -> None:
        samples = self.samples
        self._unbinned = 0
        bins = Bins.of(samples[:, :2])
        cells = bins.cells(samples[:, :2])
        counts = np.bincount(cells, minlength=len(bins))
        hits = np.bincount(cells, samples[:, 2], minlength=len(bins))
        self._state = bins, counts, hits
