"""What the recurrent layers remember of a row, and how that moves on with the row's text.

A memory is one tensor, [layers, floats], which is never changed once it is written. So a prefix's
checkpoint shares it, and a pass that fails leaves it whole. A pass over a tree writes no memory,
but notes of each node, from which the memory after any path is then made. Kernels find all these by
their addresses, which lets a graph serve any rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_hybrid_spec.backends.cuda.imitation import address_of
from hf_hybrid_spec.target.caches import widened
from hf_hybrid_spec.target.kv import Recurrence

_FLOAT_BYTES = 4


class RecurrentSizes(NamedTuple):
    """Of a layer with a convolution, and with a gated delta rule if it has heads."""

    taps: int
    channels: int
    heads: int = 0
    key_heads: int = 0
    key_size: int = 0
    value_size: int = 0

    @property
    def window(self) -> int:
        """A memory starts with the convolution's last inputs, [taps, channels]."""
        return self.taps * self.channels

    @property
    def floats(self) -> int:
        """The state follows, [heads, key size, value size]."""
        return self.window + self.heads * self.key_size * self.value_size

    @property
    def noted(self) -> int:
        """A node's notes are its inputs, its keys, and each head's update and then its decay."""
        return self.channels + self.key_heads * self.key_size + self.heads * (self.value_size + 1)


class Step(NamedTuple):
    """The tensors of one row in one pass."""

    before: Tensor
    after: Tensor  # written by the pass if there are no notes, and otherwise once a path is kept
    notes: Tensor | None  # [nodes, layers, floats]

    @property
    def addresses(self) -> tuple[int, int, int]:
        notes = 0 if self.notes is None else address_of(self.notes)
        return address_of(self.before), address_of(self.after), notes


class MemoryLayout(NamedTuple):
    layers: tuple[int, ...]  # their numbers in the model
    sizes: RecurrentSizes  # which they all have

    def blank(self, device: torch.device) -> Tensor:
        return torch.zeros(
            (len(self.layers), self.sizes.floats), dtype=torch.float32, device=device
        )

    def step(self, memory: Tensor, nodes: int | None) -> Step:
        """With None, the row is sure to keep its nodes."""
        notes = None
        if nodes is not None:
            notes = memory.new_empty((nodes, len(self.layers), self.sizes.noted))
        return Step(memory, torch.empty_like(memory), notes)

    def bytes_needed(self, rows: int, nodes: int) -> int:
        floats = 2 * rows * self.sizes.floats + nodes * self.sizes.noted
        return len(self.layers) * floats * _FLOAT_BYTES

    def recurrences(self, memory: Tensor) -> dict[int, Recurrence]:
        """Views of it, by the numbers of the layers."""
        sizes, views = self.sizes, {}
        for layer, floats in zip(self.layers, memory, strict=True):
            inputs = floats[: sizes.window].view(1, sizes.taps, sizes.channels)
            state = floats[sizes.window :].view(sizes.heads, sizes.key_size, sizes.value_size)
            views[layer] = Recurrence(inputs, state if sizes.heads else None)
        return views

    def memory_of(self, recurrences: dict[int, Recurrence], device: torch.device) -> Tensor:
        memory = self.blank(device)
        for layer, (inputs, state) in self.recurrences(memory).items():
            given = recurrences[layer]
            inputs.copy_(widened(given.inputs[:, -self.sizes.taps :], self.sizes.taps))
            if state is not None and given.state is not None:
                state.copy_(given.state)
        return memory
