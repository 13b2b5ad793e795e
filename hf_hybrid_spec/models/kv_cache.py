"""Keys and values in preallocated buffers, where every row has its own length.

A pass writes its nodes after each row's end, and the accepted ones are then moved down. So there
are never gaps to compact, and no pass copies the whole cache.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

_SPARE = 64  # slots allocated beyond those needed, or a sixteenth if that is more
_MAX_BUFFER_BYTES = 2**25  # tensors share a buffer so that moves are quick, but growing copies it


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
        self._width = self._end = 0
        self._ragged: dict[torch.device, Tensor] | None = None

    def add(self, rows: list[list[Tensor]]) -> None:
        """Append rows of tensors [heads, columns, head size].

        The lists are emptied as they are copied, so that the memory is not held twice.
        """
        first, lengths = len(self.lengths), [row[0].shape[1] for row in rows]
        if not self._buffers:
            self._plan(rows[0], len(rows) * max(lengths))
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
        self.lengths = [self.lengths[row] for row in rows]
        for buffer in self._buffers:
            for place, row in enumerate(rows):
                if place != row:
                    buffer.data[:, place] = buffer.data[:, row]
            self._fit(buffer, 0)

    def begin(self, width: int) -> None:
        """Make room for a pass of `width` nodes a row."""
        self._width, self._end = width, max(self.lengths) + width
        self._ragged = {} if min(self.lengths) + width < self._end else None
        for buffer in self._buffers:
            if self._end > buffer.data.shape[3]:
                self._fit(buffer, self._end)

    @property
    def is_plain_step(self) -> bool:
        """Whether the pass adds one token to rows of one length."""
        return self._width == 1 and self._ragged is None

    def write(self, index: int, states: Tensor, start: int) -> Tensor:
        """Store the pass's states, and return the slots from `start` to the pass's end."""
        view = self._views[index]
        if self._ragged is None:
            view.narrow(2, self._end - self._width, self._width).copy_(states)
        else:
            if view.device not in self._ragged:
                slots = torch.tensor(self.lengths)[:, None] + torch.arange(self._width)
                self._ragged[view.device] = slots[:, None, :, None].to(view.device)
            view.scatter_(2, self._ragged[view.device].expand_as(states), states)
        return view.narrow(2, start, self._end - start)

    def keep(self, paths: list[list[int]]) -> None:
        """Keep these nodes of the pass. A pass of which nothing is kept may have left NaN."""
        moves = [
            (row, length + node, length + place)
            for row, (length, path) in enumerate(zip(self.lengths, paths, strict=True))
            for place, node in enumerate(path)
            if node != place
        ]
        if moves:
            table = torch.tensor(moves).T
            for buffer in self._buffers:
                rows, source, destination = table = table.to(buffer.data.device)
                buffer.data[:, rows, :, destination] = buffer.data[:, rows, :, source]
        elif not any(paths):
            for buffer in self._buffers:
                for row, length in enumerate(self.lengths):
                    buffer.data[:, row, :, length : length + self._width] = 0
        self.lengths = [n + len(path) for n, path in zip(self.lengths, paths, strict=True)]

    def read(self, row: int, start: int) -> list[Tensor]:
        """Views of a row's slots from `start` on, each [heads, columns, head size]."""
        end = self.lengths[row]
        return [self._views[index][row, :, start:end] for index in range(len(self._views))]

    def _plan(self, tensors: list[Tensor], slots: int) -> None:
        alike = defaultdict(list)
        for index, tensor in enumerate(tensors):
            alike[tensor.shape, tensor.dtype, tensor.device].append(index)
        for ((heads, _, size), dtype, device), indices in alike.items():
            count = _MAX_BUFFER_BYTES // (heads * max(slots, 1) * size * dtype.itemsize)
            count = min(max(count, 1), 16)
            for start in range(0, len(indices), count):
                members = indices[start : start + count]
                data = torch.empty((len(members), 0, heads, 0, size), dtype=dtype, device=device)
                self._buffers.append(_Buffer(data, members))

    def _fit(self, buffer: _Buffer, slots: int) -> None:
        """Give the buffer at least this many slots, and a row for each length."""
        rows, held = len(self.lengths), buffer.data.shape
        more_slots = slots + max(_SPARE, slots // 16) - held[3] if slots > held[3] else 0
        if more_slots or rows > held[1]:
            more = 0, 0, 0, more_slots, 0, 0, 0, max(rows - held[1], 0)
            buffer.data = torch.nn.functional.pad(buffer.data, more)
        self._views.update(zip(buffer.members, buffer.data[:, :rows], strict=True))
