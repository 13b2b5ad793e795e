"""Drafting for half of a batch while the other half is verified, where that measures faster.

The idea is Speculative Verification's. It reads the target's weights twice as often, so it pays
only where passes are bound by arithmetic, or where drafting takes about as long as they do.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from operator import add
from typing import Any, NamedTuple

import numpy as np
import torch

from hf_hybrid_spec.policy.cost import Cost

WINDOW = 8  # passes of each row, over which a speed is measured
WINDOWS_AFTER_A_WIN = 8  # before whole passes are measured again
_HOPE = 1.1  # the gain that the cost curve must promise, for a trial
_MARGIN = 1.03  # and that which a trial must show
_DRIFT = 1.25  # of the number of rows, beyond which two speeds cannot be compared


class StepSums(NamedTuple):
    """Sums over some steps."""

    steps: int = 0
    tokens: int = 0  # emitted
    seconds: float = 0.0
    draft_seconds: float = 0.0
    size: int = 0  # the tokens in their passes

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


class Overlap:
    def __init__(self, cost: Cost, device: torch.device) -> None:
        self.is_on = False
        self._cost, self._device = cost, device
        self._rows = 0  # when the measurements began
        self._window = StepSums()
        self._whole_speed = 0.0
        self._wins = 0
        self._pause, self._windows_to_wait = 1, 0  # the pause doubles with each trial that is lost

    def observe(self, rows: int, is_whole: bool, step: StepSums) -> None:
        """Learn from a step. `rows` are running, and `is_whole` says whether all were verified."""
        if not self._rows / _DRIFT <= rows <= self._rows * _DRIFT:
            self._rows, self._window, self.is_on = rows, StepSums(), False
        if is_whole == self.is_on:  # it was drafted before a switch, or the rows cannot take turns
            return
        window = self._window = StepSums(*map(add, self._window, step))
        if window.steps < (2 * WINDOW if self.is_on else WINDOW):
            return
        self._window = StepSums()
        if self.is_on:
            self._judge_trial(window)
        else:
            self._consider_trial(window)

    def fork(self) -> None:
        """Call this before a pass is launched. Work `aside` then waits only for earlier work."""
        if self._device.type == "cuda":
            _side_stream(self._device).wait_stream(torch.cuda.current_stream(self._device))

    @contextmanager
    def aside(self) -> Iterator[None]:
        """The work in this block runs beside the pass. A drafter on another GPU does so anyway."""
        if self._device.type != "cuda":
            yield
            return
        side = _side_stream(self._device)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            torch.cuda.current_stream(self._device).wait_stream(side)

    def _consider_trial(self, whole: StepSums) -> None:
        self._whole_speed, self._wins = whole.speed, 0
        self._windows_to_wait -= 1
        size = whole.size / whole.steps
        half_pass, whole_pass = self._cost.of(np.array([max(size / 2, 1), size]))
        verifying = (whole.seconds - whole.draft_seconds) * 2 * half_pass / whole_pass
        is_hopeful = whole.seconds > _HOPE * max(verifying, whole.draft_seconds)
        self.is_on = self._rows > 1 and self._windows_to_wait <= 0 and bool(is_hopeful)

    def _judge_trial(self, halves: StepSums) -> None:
        if halves.speed > _MARGIN * self._whole_speed:
            self._wins += 1
            self._pause = 1
            self.is_on = self._wins < WINDOWS_AFTER_A_WIN
        else:
            self._pause *= 2
            self._windows_to_wait = self._pause
            self.is_on = False


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """Its priority lets a drafter's small kernels in between the target's large ones."""
    return torch.cuda.Stream(device, priority=-1)
