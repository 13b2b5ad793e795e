"""Keys and values in preallocated buffers, where every row has its own length.

A pass writes its nodes after each row's end, and the accepted ones are then moved down. So there
are never gaps to compact, and no pass copies the whole cache.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.engine.transfer import Upload

_SPARE = 64  # slots allocated beyond those needed, or a sixteenth if that is more
_MAX_BUFFER_BYTES = 2**25  # tensors share a buffer so that moves are quick, but growing copies it
_MAX_MEMBERS = 16


@dataclass
class _Buffer:
    data: Tensor  # [tensors, rows, heads, slots, head size]
    members: list[int]


def compacted(staying: list[bool]) -> list[int]:
    """The rows that stay, where the last of them take the places of those that leave."""
    count = sum(staying)
    last = (row for row in range(count, len(staying)) if staying[row])
    return [row if staying[row] else next(last) for row in range(count)]


class RaggedKVCache:
    """Slots beyond a row's end are masked, so they may hold anything but NaN."""

    def __init__(self) -> None:
        self.lengths: list[int] = []
        self._buffers: list[_Buffer] = []
        self._views: dict[int, Tensor] = {}  # by tensor: [rows, heads, slots, head size]
        self._width = self._end = self._stop = 0
        self._slots: dict[torch.device, Upload] = {}  # of the pass's nodes, if the rows are ragged
        # Kept nodes are moved when the next pass begins, so that they share its upload.
        self._moves: list[tuple[int, int, int]] = []  # the row, from where, to where
        self._moving: list[tuple[_Buffer, Upload]] = []

    def add(self, rows: list[list[Tensor]]) -> None:
        """Append rows of tensors [heads, columns, head size].

        The lists are emptied as they are copied, so that the memory is not held twice.
        """
        first = len(self.lengths)
        lengths = [row[0].shape[1] for row in rows]
        if not self._buffers:
            self._plan_buffers(rows[0], len(rows) * max(lengths))
        self.lengths += lengths
        for buffer in self._buffers:
            self._fit(buffer, max(lengths))
            for data, row, length in zip(
                buffer.data.unbind(1)[first:], rows, lengths, strict=False
            ):
                data[:, :, :length] = torch.stack([row[index] for index in buffer.members])
                data[:, :, length:] = 0
                for index in buffer.members:
                    row[index] = data.new_empty(0)

    def select(self, rows: list[int]) -> None:
        """Keep these rows, in an order that `compacted` gave."""
        self._move()
        self.lengths = [self.lengths[row] for row in rows]
        self._moves = [
            (rows.index(row), source, destination)
            for row, source, destination in self._moves
            if row in rows
        ]
        for buffer in self._buffers:
            for place, row in enumerate(rows):
                if place != row:
                    buffer.data[:, place] = buffer.data[:, row]
            self._fit(buffer, 0)

    def begin(self, width: int, stop: int = 0) -> None:
        """Make room for a pass of `width` nodes a row, which sees at least the slots to `stop`."""
        self._width = width
        self._end = max(self.lengths) + width
        self._stop = max(stop, self._end)
        self._slots = {}
        for buffer in self._buffers:
            if self._stop > buffer.data.shape[3]:
                self._fit(buffer, self._stop)
        if min(self.lengths) + width < self._end:
            slots = np.add.outer(self.lengths, np.arange(width))
            self._slots = self._uploads(slots[:, None, :, None])
        self._plan_moves()

    def write(self, index: int, states: Tensor, start: int) -> Tensor:
        """Store the pass's states, and return the slots that it sees, from `start` on."""
        self._move()
        view = self._views[index]
        if self._slots:
            view.scatter_(2, self._slots[view.device].get().expand_as(states), states)
        else:
            view.narrow(2, self._end - self._width, self._width).copy_(states)
        return view.narrow(2, start, self._stop - start)

    def keep(self, paths: list[list[int]]) -> None:
        """Keep these nodes of the pass. A pass of which nothing is kept may have left NaN."""
        self._moves = []
        for row, (length, path) in enumerate(zip(self.lengths, paths, strict=True)):
            for place, node in enumerate(path):
                if node != place:
                    self._moves.append((row, length + node, length + place))
        if not any(paths):
            for buffer in self._buffers:
                for row, length in enumerate(self.lengths):
                    buffer.data[:, row, :, length : length + self._width] = 0
        self.lengths = [n + len(path) for n, path in zip(self.lengths, paths, strict=True)]

    def read(self, row: int, start: int) -> list[Tensor]:
        """Views of a row's slots from `start` on, each [heads, columns, head size]."""
        self._plan_moves()
        self._move()
        end = self.lengths[row]
        return [self._views[index][row, :, start:end] for index in range(len(self._views))]

    def _uploads(self, values: np.ndarray) -> dict[torch.device, Upload]:
        devices = {buffer.data.device for buffer in self._buffers}
        return {device: Upload(values, device) for device in devices}

    def _plan_moves(self) -> None:
        if self._moves:
            tables = self._uploads(np.array(self._moves).T)
            self._moving = [(buffer, tables[buffer.data.device]) for buffer in self._buffers]
            self._moves = []

    def _move(self) -> None:
        """Moves the kept nodes down to their rows' ends.

        No buffer is moved twice, even if memory runs out and the pass is repeated.
        """
        while self._moving:
            buffer, table = self._moving[-1]
            rows, source, destination = table.get()
            buffer.data[:, rows, :, destination] = buffer.data[:, rows, :, source]
            self._moving.pop()

    def _plan_buffers(self, tensors: list[Tensor], slots: int) -> None:
        alike = defaultdict(list)
        for index, tensor in enumerate(tensors):
            alike[tensor.shape, tensor.dtype, tensor.device].append(index)
        for ((heads, _, size), dtype, device), indices in alike.items():
            tensor_bytes = heads * max(slots, 1) * size * dtype.itemsize
            count = min(max(_MAX_BUFFER_BYTES // tensor_bytes, 1), _MAX_MEMBERS)
            for start in range(0, len(indices), count):
                members = indices[start : start + count]
                data = torch.empty((len(members), 0, heads, 0, size), dtype=dtype, device=device)
                self._buffers.append(_Buffer(data, members))

    def _fit(self, buffer: _Buffer, slots: int) -> None:
        """Give the buffer at least this many slots, and a row for each length."""
        rows = len(self.lengths)
        _, held_rows, _, held_slots, _ = buffer.data.shape
        more_slots = slots + max(_SPARE, slots // 16) - held_slots if slots > held_slots else 0
        if more_slots or rows > held_rows:
            more = 0, 0, 0, more_slots, 0, 0, 0, max(rows - held_rows, 0)
            buffer.data = torch.nn.functional.pad(buffer.data, more)
        self._views.update(zip(buffer.members, buffer.data[:, :rows], strict=True))
