"""One sequence's keys, values and recurrent states."""

import ctypes
from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.backends.cpu.kernels import native
from hf_hybrid_spec.backends.cpu.store import Layout, Place, Store
from hf_hybrid_spec.target.caches import widened
from hf_hybrid_spec.target.kv import KV, Recurrence


class SequenceKV:
    """The cached text, and after it the nodes of the last forward, until `keep` picks among them.

    It belongs to one thread at a time.
    """

    def __init__(self, layout: Layout, library: ctypes.CDLL, keeps_all: bool = False) -> None:
        """With `keeps_all`, a sliding window drops nothing."""
        self.layout = layout
        self._library = library
        whole = {place.store for place in layout.tensors} if keeps_all else set()
        self._stores = [
            Store(shape._replace(history=None) if index in whole else shape, parts)
            for index, (shape, parts) in enumerate(layout.parts.items())
        ]
        self._length = 0
        self._parents: list[int] = []  # of the nodes that wait after the text

    @property
    def length(self) -> int:
        """The number of cached tokens. A forward leaves it alone; `keep` adds to it."""
        return self._length

    @property
    def nbytes(self) -> int:
        return sum(store.slots.nbytes + store.states.nbytes for store in self._stores)

    def keep(self, path: Sequence[int]) -> None:
        """Add these nodes of the last forward to the text, and forget the others."""
        for parent, node in zip([-1, *path], path, strict=False):
            if not 0 <= node < len(self._parents) or self._parents[node] != parent:
                raise ValueError("path must lead down from a root of the last forward's tree")
        start, end = self._length, self._length + len(path)
        moved = [start + node for depth, node in enumerate(path) if node != depth]  # a tail
        for store in self._stores:
            if moved:
                store.move(moved, end)
            if path and store.shape.state is not None:
                fields = np.array(store.fields(), np.int64)
                threads = native.openmp(), torch.get_num_threads()
                operands = fields.ctypes.data, *store.states.shape, start, len(path)
                self._library.keep_updates(*threads, *operands)
        self._length = end
        self._parents = []

    def truncate(self, length: int) -> None:
        """Forget all but the first `length` tokens, if there are more."""
        if length < 0:
            raise ValueError(f"length must not be negative, but is {length}")
        if length < self._length and any(
            store.shape.state or store.oldest(length) < store.first for store in self._stores
        ):
            raise ValueError("a recurrent state, or a window that has moved on, cannot be cut back")
        self._length = min(length, self._length)
        self._parents = []

    def export(self, position: int) -> KV:
        """Views of the cached text, which are good until the next forward or `keep`."""
        tensors = [self._view(place) for place in self.layout.tensors]
        states = {}
        for layer, (inputs, *rest) in self.layout.recurrences.items():
            last = widened(self._view(inputs), self._stores[inputs.store].shape.history or 0)
            states[layer] = Recurrence(last, *map(self._states, rest))
        histories = (self._stores[place.store].shape.history for place in self.layout.tensors)
        windows = [None if history is None else history + 1 for history in histories]
        return KV(self._length, tensors, position, states, windows)

    def load(self, kv: KV) -> None:
        """Fills an empty cache from `kv`, of any float dtype. Missing columns count as zeros."""
        layout = self.layout
        if self._length or kv.states.keys() != layout.recurrences.keys():
            raise ValueError("only an empty cache can load a text, and only of its own model")
        if len(kv.tensors) != len(layout.tensors):
            raise ValueError(f"there must be {len(layout.tensors)} tensors of keys and values")
        columns = list(zip(layout.tensors, kv.tensors, strict=True))
        for layer, (inputs, *rest) in layout.recurrences.items():
            columns.append((inputs, kv.states[layer].inputs))
            for place in rest:
                self._states(place).copy_(kv.states[layer].state.detach())
        for store in self._stores:
            store.reserve(kv.length, 0, kv.length)
        self._length = kv.length
        for place, tensor in columns:
            store = self._stores[place.store]
            slots = store.view(place, store.first, kv.length)
            count = min(slots.shape[1], tensor.shape[1])
            slots[:, : slots.shape[1] - count] = 0
            slots[:, slots.shape[1] - count :] = tensor[:, tensor.shape[1] - count :].detach()

    def reserve(self, count: int, kept: Sequence[int] = ()) -> "array[int]":
        """The stores as the kernel reads them, with `count` slots after the text.

        Of the nodes that were waiting there only the first stay, whose parents are `kept`.
        """
        if list(kept) != self._parents[: len(kept)]:
            raise ValueError("the nodes that are done must be the first of the last forward's tree")
        self._parents = list(kept)
        fields = array("q")
        for store in self._stores:
            store.reserve(self._length, self._length + len(kept), self._length + count)
            fields.extend(store.fields())
        return fields

    def expect(self, length: int) -> None:
        """Make room at once for a text that will come in chunks, in the layers that keep it all."""
        for store in self._stores:
            if store.shape.history is None:
                store.reserve(self._length, self._length + len(self._parents), length)

    def hold(self, parents: Sequence[int]) -> None:
        """Record that a forward has written this tree's nodes after the text."""
        self._parents = list(parents)

    def _view(self, place: Place) -> Tensor:
        store = self._stores[place.store]
        return store.view(place, store.oldest(self._length), self._length)

    def _states(self, place: Place) -> Tensor:
        return self._stores[place.store].states[place.part : place.part + place.parts]
