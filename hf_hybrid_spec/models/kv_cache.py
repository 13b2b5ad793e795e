"""Keys and values in preallocated buffers, where every row has its own length.

Slot i of a row always holds that row's column i, as in plain decoding. A pass writes its nodes
after each row's end, and the accepted ones are then moved down. So there are never gaps to
compact, and no pass copies the whole cache.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

_SPARE = 192  # slots allocated beyond those needed
_STACK = 16  # tensors that share a buffer: more make moves quicker, fewer make growth leaner


@dataclass
class _Buffer:
    data: Tensor  # [tensors, rows, heads, slots, head size]
    members: list[int]
    base: int  # the column in slot 0; a sliding window has already dropped those before it


class RaggedKVCache:
    def __init__(self, tensors: list[Tensor], length: int) -> None:
        """Take over the last columns, [rows, heads, columns, head size], of a cache of `length`.

        `tensors` is emptied as it is copied, so that the memory is not held twice.
        """
        self.lengths = [length] * len(tensors[0])
        self._width = 0
        self._ragged: dict[torch.device, Tensor] | None = None
        self._views: dict[int, tuple[Tensor, int]] = {}
        self._buffers: list[_Buffer] = []
        alike = defaultdict(list)
        for index, tensor in enumerate(tensors):
            alike[tensor.shape, tensor.dtype, tensor.device].append(index)
        for ((rows, heads, held, size), dtype, device), indices in alike.items():
            for start in range(0, len(indices), _STACK):
                members = indices[start : start + _STACK]
                shape = (len(members), rows, heads, held + _SPARE, size)
                data = torch.zeros(shape, dtype=dtype, device=device)
                for view, index in zip(data, members, strict=True):
                    view[:, :, :held] = tensors[index]
                    tensors[index] = data.new_empty(0)
                self._buffers.append(_Buffer(data, members, length - held))
                self._assign(self._buffers[-1], data)

    def begin(self, width: int) -> None:
        """Make room for a pass of `width` nodes a row."""
        self._width, self._end = width, max(self.lengths) + width
        self._ragged = {} if min(self.lengths) + width < self._end else None
        for buffer in self._buffers:
            slots = buffer.data.shape[3]
            missing = self._end - buffer.base - slots
            if missing > 0:
                extra = missing + max(_SPARE, slots // 8)
                self._assign(buffer, torch.nn.functional.pad(buffer.data, (0, 0, 0, extra)))

    def write(self, index: int, states: Tensor, start: int) -> Tensor:
        """Store the pass's states, and return the columns from `start` to the pass's end."""
        view, base = self._views[index]
        if self._ragged is None:
            view.narrow(2, self._end - self._width - base, self._width).copy_(states)
        else:
            if view.device not in self._ragged:
                columns = torch.tensor(self.lengths)[:, None] + torch.arange(self._width)
                self._ragged[view.device] = columns[:, None, :, None].to(view.device)
            view.scatter_(2, (self._ragged[view.device] - base).expand_as(states), states)
        return view.narrow(2, start - base, self._end - start)

    def keep(self, paths: list[list[int]]) -> None:
        moves = [
            (row, length + node, length + place)
            for row, (length, path) in enumerate(zip(self.lengths, paths, strict=True))
            for place, node in enumerate(path)
            if node != place
        ]
        if moves:
            table = torch.tensor(moves).T
            for buffer in self._buffers:
                table = table.to(buffer.data.device)
                source, destination = table[1:] - buffer.base
                buffer.data[:, table[0], :, destination] = buffer.data[:, table[0], :, source]
        self.lengths = [n + len(path) for n, path in zip(self.lengths, paths, strict=True)]

    def select(self, rows: list[int]) -> None:
        self.lengths = [self.lengths[row] for row in rows]
        for buffer in self._buffers:
            self._assign(buffer, buffer.data[:, rows])

    def release(self, starts: list[int], end: int) -> list[Tensor]:
        """Hand back compact copies of each tensor's columns from its start to `end`."""
        tensors = {}
        while self._buffers:
            for index in self._buffers.pop().members:
                view, base = self._views.pop(index)
                columns = view[:, :, starts[index] - base : end - base]
                tensors[index] = columns.clone(memory_format=torch.contiguous_format)
        return [tensors[index] for index in range(len(starts))]

    def _assign(self, buffer: _Buffer, data: Tensor) -> None:
        buffer.data = data
        for index, view in zip(buffer.members, data, strict=True):
            self._views[index] = view, buffer.base
