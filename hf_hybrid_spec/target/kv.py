"""One row's keys, values and recurrent states, as tensors without padding.

`KV` is a `Prefix` of prefixes/prefix.py, and `KVSpan` is its `Span`.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class Recurrence(NamedTuple):
    """What one row of a convolutional or recurrent layer remembers."""

    inputs: Tensor  # the last of its convolution, [1, tokens, channels]
    state: Tensor | None = None  # [heads, key size, value size]


@dataclass
class KV:
    length: int
    # Each attention layer's keys and then its values, [heads, columns, head size]. They are the
    # last columns: all of them, unless a sliding window has dropped some.
    tensors: list[Tensor]
    position: int  # of the next token
    # By their numbers, the layers that cannot be cut back: a Recurrence, or Transformers' layer.
    states: dict[int, Any] = field(default_factory=dict)
    windows: list[int | None] = field(default_factory=list)  # of the tensors, or of the first ones

    def windowed(self) -> list[tuple[Tensor, int | None]]:
        """Each tensor with its sliding window, or with None."""
        return list(zip_longest(self.tensors, self.windows))

    @property
    def nbytes(self) -> int:
        states = tree_leaves([getattr(state, "__dict__", state) for state in self.states.values()])
        return sum(part.nbytes for part in (*self.tensors, *states) if isinstance(part, Tensor))

    @property
    def forgets(self) -> bool:
        has_full_window = any(window and self.length >= window for window in self.windows)
        return has_full_window or bool(self.states)

    def span(self, start: int, forgets: bool) -> "KVSpan":
        tensors = [
            None if forgets and window else tensor[:, start:] for tensor, window in self.windowed()
        ]
        return KVSpan(self.length - start, tensors)

    def checkpoint(self) -> "KV":
        """A copy of all that later tokens will overwrite or drop: the states, and the windows."""
        tensors = []
        for tensor, window in self.windowed():
            columns = tensor.shape[1]
            first = max(columns - (window - 1), 0) if window else columns
            tensors.append(_compact_copy(tensor[:, first:]))
        states = {layer: _copy_of_state(state) for layer, state in self.states.items()}
        return replace(self, tensors=tensors, states=states)

    def completed(self, later: list[Any]) -> "KV":
        """This checkpoint, with the tensors that have no window taken from the same text's."""
        tensors = [
            kept if window else whole[:, : self.length]
            for (kept, window), whole in zip(self.windowed(), later, strict=True)
        ]
        return replace(self, tensors=tensors)

    def distance(self, start: int, stored: "KVSpan") -> float:
        new = self.length - start
        expected, found = [], []
        for old, fresh in zip(stored.tensors, self.tensors, strict=True):
            if old is not None and fresh.shape[1] >= new:  # a window may have dropped them already
                expected.append(old[:, :new])
                found.append(fresh[:, -new:][:, : stored.length])
        if not expected:
            return 0.0
        device = found[0].device
        before, now = _flattened(expected, device), _flattened(found, device)
        return float((now - before).norm() / before.norm().clamp(min=1e-30))


@dataclass
class KVSpan:
    length: int
    tensors: list[Tensor | None]  # as in `KV`, with None for those that only checkpoints hold

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors if tensor is not None)

    def cut(self, start: int, stop: int) -> "KVSpan":
        tensors = [None if tensor is None else tensor[:, start:stop] for tensor in self.tensors]
        return KVSpan(stop - start, tensors)

    def join(self, later: Sequence["KVSpan"]) -> "KVSpan":
        spans = [self, *later]
        tensors: list[Tensor | None] = []
        for pieces in zip(*(span.tensors for span in spans), strict=True):
            is_whole = all(piece is not None for piece in pieces)
            tensors.append(torch.cat(pieces, 1) if is_whole else None)
        return KVSpan(sum(span.length for span in spans), tensors)

    def copy(self) -> "KVSpan":
        held = [tensor for tensor in self.tensors if tensor is not None]
        are_alike = len({(tensor.shape, tensor.dtype, tensor.device) for tensor in held}) == 1
        copies = iter(torch.stack(held) if are_alike else map(_compact_copy, held))
        tensors = [None if tensor is None else next(copies) for tensor in self.tensors]
        return KVSpan(self.length, tensors)

    def as_prefix(self, checkpoint: KV | None) -> KV:
        if checkpoint is not None:
            return checkpoint.completed(self.tensors)
        tensors = [tensor for tensor in self.tensors if tensor is not None]
        return KV(self.length, tensors, position=self.length)


def _compact_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _copy_of_state(state: Any) -> Any:
    if isinstance(state, Recurrence):
        return tree_map_only(Tensor, torch.clone, state)
    return copy.deepcopy(state)


def _flattened(tensors: list[Tensor], device: torch.device) -> Tensor:
    return torch.cat([tensor.flatten().to(device) for tensor in tensors]).float()
