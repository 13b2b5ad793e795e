"""The keys and values of all of a model's rows and prefixes, and the graphs that point to them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.backends.cuda.graphs import Graphs
from hf_hybrid_spec.backends.cuda.slots import RESERVED, Claim, SlotTable
from hf_hybrid_spec.machine import memory
from hf_hybrid_spec.target.knowledge import Knowledge

FIRST_SLOTS = 4096  # the least that a pool grows to if memory allows, as growing costs the graphs
HEADROOM = 2**29  # bytes that it leaves to the passes, unless its rows need them
IDLE_SHARE = 0.25  # of the free memory and its own, that it may keep between calls
_LAST_SLOTS = 256  # by which it grows at a time once it is in that headroom
_serials = count()


class LayerStore(NamedTuple):
    """What one layer keeps of a token."""

    heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype


def bytes_of_slot(stores: tuple[LayerStore, ...]) -> int:
    sizes = (s.heads * (s.key_size + s.value_size) * s.dtype.itemsize for s in stores)
    return sum(sizes)


class Pool:
    """A `Holder` and `Lender` that outlives calls. Threads take turns with it, in `held`."""

    def __init__(self, stores: tuple[LayerStore, ...], device: torch.device) -> None:
        self.stores, self.device = stores, device
        self.serial = next(_serials)
        self.slot_bytes = bytes_of_slot(stores)
        self.table = SlotTable()
        self.graphs = Graphs(device)
        self._users = set[object]()
        self._was_training = False  # in its last use
        self._lock = threading.RLock()
        self._stream: Any = None  # on which it was last used
        # Each store's keys and then its values, [slots, heads, size].
        with self.held():
            self.tensors = [
                torch.zeros((RESERVED, store.heads, size), dtype=store.dtype, device=device)
                for store in stores
                for size in (store.key_size, store.value_size)
            ]
        memory.holders.add(self)
        memory.lenders.add(self)

    @classmethod
    def of(
        cls, knowledge: Knowledge, stores: tuple[LayerStore, ...], device: torch.device
    ) -> "Pool":
        """A model's pool. It takes the place of one that no longer fits the model."""
        pool = knowledge.made.get(Pool)
        if pool is not None and (pool.stores, pool.device) != (stores, device):
            discard_pool(knowledge)
        return knowledge.once(Pool, lambda: cls(stores, device))

    @property
    def nbytes(self) -> int:
        return (self.table.capacity - RESERVED) * self.slot_bytes

    @contextmanager
    def held(self) -> Iterator[None]:
        """This thread alone may use the tensors and the graphs, on its current stream.

        What is made meanwhile is no inference tensor, which a later call could not write to.
        """
        is_cuda = self.device.type == "cuda"
        on_device = torch.cuda.device(self.device) if is_cuda else nullcontext()
        with self._lock, on_device, torch.inference_mode(False), torch.no_grad():
            if is_cuda:
                earlier, self._stream = self._stream, torch.cuda.current_stream()
                if earlier is not None and earlier.cuda_stream != self._stream.cuda_stream:
                    self._stream.wait_stream(earlier)
            yield

    @contextmanager
    def in_use(self, is_training: bool = False) -> Iterator[None]:
        """When its last user leaves, a pool that has grown large gives memory back.

        Between a trainer's calls it stays, with its graphs, only once a step has shown that it can.
        """
        self._users.add(user := object())
        try:
            yield
        finally:
            self._users.discard(user)
            has_seen_step, self._was_training = self._was_training, is_training
            if not self._users:
                limit = IDLE_SHARE * (memory.free_bytes(self.device) + self.nbytes)
                if is_training and not (has_seen_step and memory.has_ample_room(self.device)):
                    self.shrink(0)
                elif self.nbytes > limit:
                    self.shrink(limit)

    def extend(self, counts: dict[Claim, int]) -> None:
        """Add so many slots to each claim. The caller must not hold the pool."""
        while not self.table.extend(counts):
            self.make_room(sum(counts.values()))

    def make_room(self, needed: int, expected: int = 0) -> None:
        """See that `needed` slots are free, and `expected` more if memory is plentiful.

        It grows into half of the spare memory. Kept prefixes go before it takes any more.
        """
        table = self.table
        if table.free >= needed + expected:
            return
        slack = table.capacity // 8  # with less to spare, it would soon have to sweep again
        if table.sweep() >= needed + max(expected, slack):
            return
        affordable = max(memory.free_bytes(self.device) - HEADROOM, 0) // 2 // self.slot_bytes
        evicted = max(needed, slack) * self.slot_bytes
        while needed - table.free > affordable and memory.give_back(evicted, spared=self):
            table.sweep()
            evicted *= 2  # a prefix frees nothing of what running rows share with it
        lack = needed - table.free
        if lack > affordable:
            self._grow(self._last_growth(lack))
        elif lack > 0 or affordable > slack:
            self._grow(min(max(lack + expected, table.capacity, FIRST_SLOTS), affordable))

    def shrink(self, nbytes: float) -> None:
        """Keep at most this much, beside the slots that are in use. The graphs go too."""
        if nbytes and nbytes >= self.nbytes:
            return
        with self.held(), suppress(torch.OutOfMemoryError):  # even this takes a little memory
            self.graphs.clear()
            self.table.shrink(RESERVED + int(nbytes // self.slot_bytes), self._move)
            self._resize(self.table.capacity)

    def trim(self) -> None:
        self.shrink(FIRST_SLOTS * self.slot_bytes)

    def index(self, slots: np.ndarray) -> Tensor:
        return torch.from_numpy(slots.astype(np.int64)).to(self.device)

    def _last_growth(self, lack: int) -> int:
        possible = memory.free_bytes(self.device) // self.slot_bytes
        if lack > possible:
            raise torch.OutOfMemoryError(
                f"{self.device} is out of memory for the keys and values of {lack} more tokens."
            )
        return min(lack + _LAST_SLOTS, possible)

    def _grow(self, slots: int) -> None:
        with self.held():
            self.graphs.clear()
            capacity = self.table.capacity + slots
            self._resize(capacity)
            self.table.grow(capacity)

    def _resize(self, capacity: int) -> None:
        """One tensor at a time, so that only one is ever held twice."""
        for number in range(len(self.tensors)):
            old = self.tensors[number]
            if len(old) == capacity:
                continue
            new = old.new_empty((capacity, *old.shape[1:]))
            kept = min(capacity, len(old))
            new[:kept] = old[:kept]
            if self._stream is not None:  # `old` goes back to the stream that it was made on
                self._stream.synchronize()
            self.tensors[number] = new

    def _move(self, sources: np.ndarray, targets: np.ndarray) -> None:
        source_index, target_index = self.index(sources), self.index(targets)
        for tensor in self.tensors:
            tensor.index_copy_(0, target_index, tensor[source_index])


def discard_pool(knowledge: Knowledge) -> None:
    """Free a model's pool, but for the slots of prefixes that a generator still keeps."""
    if (pool := knowledge.made.pop(Pool, None)) is not None:
        pool.shrink(0)
