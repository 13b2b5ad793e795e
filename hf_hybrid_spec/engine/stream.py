"""Plain sampling's coming draws from a device's global random stream, taken for a whole pass.

`torch.multinomial` divides the probabilities by one exponential number each, and takes the largest.
So the numbers for each depth of a draft can be drawn in advance, and the unused ones put back.
"""

import functools
import threading

import torch
from torch import Tensor

_lock = threading.RLock()  # two of our calls must not get the same numbers


class DrawsAhead:
    def __init__(self, count: int, vocab: int, device: torch.device) -> None:
        self._device = device
        self.exponentials = torch.empty((count, vocab), dtype=torch.float32, device=device)
        with _lock:
            self._states = [_state_of(device)]  # after each number of draws
            for row in self.exponentials:
                row.exponential_()
                self._states.append(_state_of(device))

    def keep(self, count: int) -> None:
        """Leave the stream as so many draws would, unless someone else has drawn from it since."""
        with _lock:
            if _state_of(self._device).equal(self._states[-1]):
                _set_state(self._device, self._states[count])


@functools.cache
def can_draw_ahead(device: torch.device) -> bool:
    """Whether `torch.multinomial` is still what we take it for, on this device."""
    probabilities = torch.ones((1, 4099), dtype=torch.float32, device=device)
    with _lock:
        before = _state_of(device)
        ahead = DrawsAhead(2, probabilities.shape[1], device)
        after = _state_of(device)
        _set_state(device, before)
        drawn = torch.cat([torch.multinomial(probabilities, 1)[0] for _ in range(2)])
        has_gone_as_far = _state_of(device).equal(after)
        _set_state(device, before)
    return has_gone_as_far and drawn.equal((probabilities / ahead.exponentials).argmax(1))


def _state_of(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def _set_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
