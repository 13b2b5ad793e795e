"""Choosing the fastest matmul for a shape."""

import time
from collections.abc import Callable

from torch import Tensor

Matmul = Callable[[Tensor, Tensor, Tensor | None], Tensor]

TRIALS = 3
TRIAL_SECONDS = 0.02  # a matmul that has run this long is measured well enough


class Autotuner:
    """Finds the fastest matmul for one shape by letting each do some of the real work.

    Nothing is computed twice, and the weights are as cold as they are in any pass.
    """

    def __init__(self, matmuls: list[Matmul]) -> None:
        self._times: dict[Matmul, list[tuple[float, int]]] = {matmul: [] for matmul in matmuls}
        self.winner: Matmul | None = None

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.winner is not None:
            return self.winner(x, weight, bias)
        waiting = [
            matmul
            for matmul, times in self._times.items()
            if len(times) < TRIALS and sum(seconds for seconds, _ in times) < TRIAL_SECONDS
        ]
        if not waiting:
            self.winner = min(self._times, key=self._seconds_per_token)
            return self.winner(x, weight, bias)
        matmul = min(waiting, key=lambda matmul: len(self._times[matmul]))
        start = time.perf_counter()
        out = matmul(x, weight, bias)
        self._times[matmul].append((time.perf_counter() - start, x.numel() // x.shape[-1]))
        return out

    def _seconds_per_token(self, matmul: Matmul) -> float:
        # Trials may differ in width; reading the weights costs about as much as eight tokens.
        return min(seconds / (tokens + 8) for seconds, tokens in self._times[matmul])
