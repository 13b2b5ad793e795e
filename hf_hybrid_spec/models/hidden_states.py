"""The target's hidden states that an EAGLE-3 head drafts from."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class HiddenStateTap:
    """Hooks a few layers, in this thread only, and queues the states of the tokens that are kept.

    State 0 is the first layer's input, and state i the output of the i-th layer.
    """

    def __init__(self, layers: Sequence[nn.Module], states: Sequence[int]) -> None:
        self._layers, self._states = layers, states
        self._heard: list[list[Tensor]] = []  # by state and pass: [rows, tokens, width]
        self._queues: dict[int, list[Tensor]] = defaultdict(list)
        self.works = True

    @contextmanager
    def listening(self) -> Iterator[None]:
        self._heard, thread = [[] for _ in self._states], threading.get_ident()

        def hear(heard: list[Tensor], _: nn.Module, inputs: Any, output: Any = None) -> None:
            if threading.get_ident() == thread:
                state = inputs if output is None else output
                heard.append(state if isinstance(state, Tensor) else state[0])

        with ExitStack() as stack:
            for heard, state in zip(self._heard, self._states, strict=True):
                layer = self._layers[max(state - 1, 0)]
                register = layer.register_forward_hook if state else layer.register_forward_pre_hook
                stack.enter_context(register(partial(hear, heard)))
            yield
        if self.works and not all(self._heard):
            self.works = False
            warnings.warn(
                "The EAGLE-3 head is not drafting: the target's layers ran without their hooks, "
                "as they may when compiled.",
                stacklevel=2,
            )

    def keep_prompt(self, mask: Tensor) -> None:
        """After a prefill, which leaves out whatever a given cache already held."""
        if self.works:
            features = self._joined(mask.shape[1])
            real = mask[:, -features.shape[1] :].to(features.device) != 0
            for row, own in enumerate(features):
                self._queues[row].append(own[real[row]])

    def keep(self, rows: list[int], paths: dict[int, list[int]], width: int) -> None:
        """After a pass over `width` nodes for each of `rows`."""
        if self.works:
            for row, own in zip(rows, self._joined(width), strict=True):
                if row in paths:
                    self._queues[row].append(own[paths[row]])

    def take(self, row: int) -> Tensor | None:
        """[tokens, states * width]: what is new, up to the token before the row's last."""
        queue = self._queues.pop(row, None)
        return torch.cat(queue) if queue else None

    def _joined(self, last: int) -> Tensor:
        states = [torch.cat(passes, 1)[:, -last:] for passes in self._heard]
        self._heard = []
        return torch.cat([state.to(states[-1].device) for state in states], 2)
