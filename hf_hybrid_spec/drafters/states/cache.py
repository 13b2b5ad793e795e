"""A draft network's keys and values, with a row for each sequence."""

import torch
from torch import Tensor


class RowCache:
    """Its tensors are [rows, heads, slots, size], and stay where they are until it grows.

    Slots beyond a row's end are masked, so they may hold anything but NaN.
    """

    def __init__(self) -> None:
        self.rows = self.slots = 0
        self._tensors: dict[int, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def reserve(self, rows: int, slots: int) -> None:
        more_rows = max(rows - self.rows, 0)
        more_slots = slots + slots // 8 - self.slots if slots > self.slots else 0
        if not (more_rows or more_slots):
            return
        padding = 0, 0, 0, more_slots, 0, 0, 0, more_rows
        for index in self._tensors:
            self._tensors[index] = torch.nn.functional.pad(self._tensors[index], padding)
        self.rows += more_rows
        self.slots += more_slots

    def tensor(self, index: int, like: Tensor) -> Tensor:
        """The tensor with this number. The first states that are written give it its shape."""
        if index not in self._tensors:
            _, heads, _, size = like.shape
            self._tensors[index] = like.new_zeros((self.rows, heads, self.slots, size))
        return self._tensors[index]

    def wipe(self, row: int) -> None:
        """Clear a row for a new sequence, since the last one may have left NaN."""
        if row < self.rows:
            for tensor in self._tensors.values():
                tensor[row].zero_()
