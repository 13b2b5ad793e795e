"""The target's hidden states that an EAGLE-3 head drafts from."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_hybrid_spec.kernels.patches import CALL, patched


def layer_stack(model: Any) -> str | None:
    """The name of the list of its decoder layers."""
    total = model.config.get_text_config(decoder=True).num_hidden_layers
    lists = ((name, each) for name, each in model.named_modules() if type(each) is nn.ModuleList)
    return next((name for name, each in lists if len(each) == total), None)


class _Thread(threading.local):
    heard: dict[tuple[nn.Module, bool], list[Tensor]] | None = None  # by layer, and if its output


_thread = _Thread()


def _call(layer: nn.Module, compiled: Any, *args: Any, **kwargs: Any) -> Any:
    output = (compiled or layer._call_impl)(*args, **kwargs)
    for is_output, state in (False, args), (True, output):
        if (
            state is not None
            and (heard := (_thread.heard or {}).get((layer, is_output))) is not None
        ):
            heard.append(state if isinstance(state, Tensor) else state[0])
    return output


class HiddenStateTap:
    """State 0 is the first layer's input, and state i the output of the i-th layer."""

    def __init__(self, layers: Sequence[nn.Module], states: Sequence[int]) -> None:
        self.states = tuple(states)
        self._places = [(layers[max(state - 1, 0)], state > 0) for state in states]
        self._heard: dict[tuple[nn.Module, bool], list[Tensor]] = {}
        self.works = True

    @contextmanager
    def listening(self) -> Iterator[None]:
        """To the passes of this thread."""
        self._heard = {place: [] for place in self._places}
        with patched(((vars(layer), CALL), partial(_call, layer)) for layer, _ in self._places):
            try:
                _thread.heard = self._heard
                yield
            finally:
                _thread.heard = None
        if self.works and not all(self._heard.values()):
            self.works = False
            warnings.warn(
                "The EAGLE-3 head is not drafting: the target's layers ran without their hooks, "
                "as they may when compiled.",
                stacklevel=2,
            )

    def take(self) -> Tensor | None:
        """[rows, tokens, states * width] of what was last listened to."""
        heard, self._heard = self._heard, {}
        if not self.works:
            return None
        states = [torch.cat(heard[place], 1) for place in self._places]
        return torch.cat([state.to(states[-1].device) for state in states], 2)
