"""What a model's layers keep for each token of a sequence, in float32."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from hf_hybrid_spec.backends.cpu.kernels import native, structs

MIN_HEADROOM = 128  # slots; memory that is never written is never resident


class Shape(NamedTuple):
    """Layers of one shape share a store. A part of it is one head's keys, for instance."""

    size: int  # floats that a part has for each token
    history: int | None  # the last tokens of the text that a layer needs; None for all
    state: tuple[int, int] | None = None  # each part's recurrent state: key size, value size


class Place(NamedTuple):
    """Some consecutive parts of a store."""

    store: int
    part: int
    parts: int


@dataclass
class Layout:
    """Where each layer's part of the cache lies."""

    parts: Counter[Shape] = field(default_factory=Counter)  # of each store
    tensors: list[Place] = field(default_factory=list)  # each attention layer's keys, then values
    # By the number of a recurrent layer: its convolution's inputs, and then any state.
    recurrences: dict[int, list[Place]] = field(default_factory=dict)

    def allot(self, shape: Shape, parts: int) -> Place:
        self.parts[shape] += parts
        return Place(list(self.parts).index(shape), self.parts[shape] - parts, parts)


class Store:
    """The cache of all layers of one shape. The token at place p has the slot p - `first`."""

    def __init__(self, shape: Shape, parts: int) -> None:
        self.shape = shape
        self.first = 0
        with torch.inference_mode(False):  # so that they can be written in either mode
            self.slots = native.floats(parts, 0, shape.size)
            self.states = native.floats(parts, *shape.state or (0, 0)).zero_()

    def fields(self) -> tuple[int, int, int, int]:
        """The fields of sequence.h's `Store`."""
        return self.slots.data_ptr(), self.slots.shape[1], self.first, self.states.data_ptr()

    def oldest(self, length: int) -> int:
        """The first place that a text of this length still needs."""
        return 0 if self.shape.history is None else max(length - self.shape.history, 0)

    def view(self, place: Place, start: int, end: int) -> Tensor:
        parts = self.slots[place.part : place.part + place.parts]
        return parts[:, start - self.first : end - self.first]

    def reserve(self, length: int, held: int, needed: int) -> None:
        """Make room for the places up to `needed`, and keep what is written up to `held`.

        That may drop the slots which a text of `length` no longer needs.
        """
        if self.shape.history is None and needed <= self.slots.shape[1]:
            return
        first = self.oldest(length) // structs.KEY_TILE * structs.KEY_TILE
        size = needed - first + max(MIN_HEADROOM, (needed - first) // 4)
        parts, capacity, _ = self.slots.shape
        is_oversized = self.shape.history is not None and capacity > 2 * size  # as after a prefill
        if needed - self.first <= capacity and not is_oversized:
            return
        kept = self.slots[:, first - self.first : held - self.first]
        if is_oversized or needed - first + MIN_HEADROOM // 2 > capacity:
            with torch.inference_mode(False):
                self.slots = native.floats(parts, size + -size % structs.KEY_TILE, self.shape.size)
        # A copy within one store may overlap itself, which NumPy allows for.
        self.slots.numpy()[:, : kept.shape[1]] = kept.numpy()
        self.first = first

    def move(self, places: list[int], end: int) -> None:
        """Put the slots of these places just before `end`."""
        slots = self.slots.numpy()
        end -= self.first
        slots[:, end - len(places) : end] = slots[:, [place - self.first for place in places]]
