"""What a pass costs, by the number of tokens in it."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple, Protocol

import numpy as np


def charged(tokens: Any, slots: Any, padding: float) -> Any:
    """What a pass counts as, where a slot that holds only padding costs this share of a token."""
    return tokens + padding * (slots - tokens)


class Cost(Protocol):
    @property
    def passes(self) -> int:
        """How many passes it has measured."""

    def of(self, tokens: np.ndarray) -> np.ndarray:
        """The time of a pass over each of these numbers of tokens."""

    def observe(self, tokens: float, seconds: float) -> None:
        """Take note of a pass that ran."""

    def select(self, rows: int, context: float) -> None:
        """The coming passes are over this many rows, which hold this many tokens on average."""


class FixedCost:
    """A curve that the user gives: linear between its points, keeping its last slope."""

    passes = 0

    def __init__(self, points: Mapping[int, float]) -> None:
        if not (
            isinstance(points, Mapping)
            and points
            and all(isinstance(tokens, Integral) and tokens >= 1 for tokens in points)
            and all(isinstance(time, Real) and 0 < time < math.inf for time in points.values())
        ):
            raise ValueError(
                "`cost` must map token counts to positive times, such as "
                f"{{1: 1.0, 8: 1.7, 64: 9.0}}, or be None to measure them; got {points!r}."
            )
        self.points = {int(tokens): float(time) for tokens, time in points.items()}
        self._tokens, self._times = np.array(sorted(points.items()), float).T
        slopes = np.diff(self._times) / np.diff(self._tokens)
        self._slope = max(slopes[-1], 0.0) if len(slopes) else 0.0

    def of(self, tokens: np.ndarray) -> np.ndarray:
        beyond = np.maximum(tokens - self._tokens[-1], 0)
        return np.interp(tokens, self._tokens, self._times) + self._slope * beyond

    def observe(self, tokens: float, seconds: float) -> None:
        pass

    def select(self, rows: int, context: float) -> None:
        pass


KNOTS = np.array([1, 2, 3, 4, 6, 9, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 2048, 8192])
_LOG_KNOTS = np.log(KNOTS)
_WALK = np.minimum.outer(_LOG_KNOTS, _LOG_KNOTS)  # covariance of a random walk along the curve
_NOISE = 0.08**2
_DRIFT = 0.04**2 + 0.006**2 * _WALK  # the machine's load moves the level faster than the shape
_OPTIMISM = 0.7  # standard deviations by which a width that is little known looks cheaper


def knee_of(device_type: str) -> float:
    """A first guess at the tokens in a pass from which arithmetic overtakes memory traffic."""
    return 14 if device_type == "cpu" else 200


class Sparsity(NamedTuple):
    """A pass of a mixture reads the experts that its tokens wake, so each token adds to it."""

    share: float = 0.0  # of the weights that one token reads, those of its experts
    chance: float = 1.0  # that a token wakes a given expert

    def reads(self, tokens: Any) -> Any:
        """How many times one token's weights a pass reads, if its tokens choose independently."""
        return 1 + self.share * ((1 - (1 - self.chance) ** tokens) / self.chance - 1)


DENSE = Sparsity()


class MeasuredCost:
    """Seconds, learned from the passes that decoding runs anyway, so measuring costs nothing.

    A Kalman filter tracks the logarithm of the time at each knot, from a roofline prior that is
    flat up to about `knee` tokens, unless the model is a mixture. Threads may share one: the state
    is replaced whole.
    """

    def __init__(
        self, knee: float, attention: float = 0.0, rows: float = 1, sparsity: Sparsity = DENSE
    ) -> None:
        """`attention` is its share of a token's arithmetic, over that of the weights."""
        self.passes = 0
        # Reading a row's cache takes about as long as a few of its tokens' arithmetic.
        roofline = np.hypot(sparsity.reads(KNOTS), KNOTS / knee)
        roofline += attention * np.hypot(rows / 4, KNOTS / knee)
        prior = np.log(roofline) + 0.04 * _LOG_KNOTS
        # The mean, its covariance, and the hopeful curve that `of` answers from.
        self._state = prior, 100.0 + 0.2**2 * _WALK, prior

    def of(self, tokens: np.ndarray) -> np.ndarray:
        return np.interp(tokens, KNOTS, np.exp(self._state[2])) * np.maximum(tokens / KNOTS[-1], 1)

    def select(self, rows: int, context: float) -> None:
        pass

    def observe(self, tokens: float, seconds: float) -> None:
        mean, covariance, _ = self._state
        place = np.interp(math.log(tokens), _LOG_KNOTS, np.arange(len(KNOTS)))
        at = np.maximum(1 - abs(np.arange(len(KNOTS)) - place), 0)
        covariance = covariance + _DRIFT
        shared = covariance @ at
        variance = at @ shared + _NOISE
        surprise = math.log(max(seconds, 1e-9)) - at @ mean
        if surprise > 0:  # a pass can be held up for any length of time, but never hurried
            variance *= max(1.0, surprise**2 / (4 * variance))
        mean = mean + shared * surprise / variance
        covariance = covariance - np.outer(shared, shared) / variance
        shared = covariance @ at
        doubt = np.sqrt(np.maximum(covariance.diagonal() - 2 * shared + at @ shared, 0))
        hopeful = mean - _OPTIMISM * np.minimum(doubt, 0.15)
        self._state = mean, covariance, np.minimum.accumulate(hopeful[::-1])[::-1]
        self.passes += 1


class CostByContext:
    """One call's view of a model's `curves`, of which each range of contexts has its own.

    At a context of `parity` tokens, attention takes as much arithmetic as the weights.
    """

    def __init__(
        self,
        curves: dict[tuple[int, int], MeasuredCost],
        knee: float,
        parity: float,
        sparsity: Sparsity = DENSE,
        name: str = "",
    ) -> None:
        self.name = name
        self._curves, self._knee, self._parity, self._sparsity = curves, knee, parity, sparsity
        self.select(1, 0)

    @property
    def passes(self) -> int:
        return self._curve.passes

    def select(self, rows: int, context: float) -> None:
        level = round(1.5 * math.log2(1 + context / self._parity))
        # Each row reads a cache of its own, so with long ones it matters whose the tokens are.
        rows = 2 ** round(math.log2(rows)) if level else 1
        self._curve = self._curve_at(level, rows)

    def export(self) -> list[Any]:
        """All of the model's curves, as plain lists."""
        return [
            [key, curve.passes, [part.tolist() for part in curve._state]]
            for key, curve in self._curves.copy().items()
        ]

    def restore(self, exported: list[Any]) -> None:
        """Load what `export` gave into the curves that have measured nothing themselves."""
        for key, passes, (mean, covariance, hopeful) in exported:
            curve = self._curve_at(*key)
            if not curve.passes:
                curve._state = np.array(mean), np.array(covariance), np.array(hopeful)
                curve.passes = passes

    def _curve_at(self, level: int, rows: int) -> MeasuredCost:
        if (level, rows) not in self._curves:
            attention = 2 ** (level / 1.5) - 1
            self._curves[level, rows] = MeasuredCost(self._knee, attention, rows, self._sparsity)
        return self._curves[level, rows]

    def of(self, tokens: np.ndarray) -> np.ndarray:
        return self._curve.of(tokens)

    def observe(self, tokens: float, seconds: float) -> None:
        self._curve.observe(tokens, seconds)


class SteppedCost:
    """Passes that are padded to the next of a few `sizes`, so that the cost rises in steps."""

    def __init__(self, cost: Cost, sizes: tuple[int, ...]) -> None:
        self._cost = cost
        counts = np.arange(sizes[-1] + 1)
        self._padded = np.array(sizes)[np.searchsorted(sizes, counts)]  # by the number of tokens

    @property
    def passes(self) -> int:
        return self._cost.passes

    def select(self, rows: int, context: float) -> None:
        self._cost.select(rows, context)

    def of(self, tokens: np.ndarray) -> np.ndarray:
        return self._cost.of(self._run(tokens))

    def observe(self, tokens: float, seconds: float) -> None:
        self._cost.observe(float(self._run(tokens)), seconds)

    def _run(self, tokens: Any) -> Any:
        """Beyond the last size, nothing is padded."""
        return np.maximum(self._padded.take(np.ceil(tokens).astype(int), mode="clip"), tokens)
