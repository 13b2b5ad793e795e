"""A text's slots, as the prefix cache holds them. To keep or reuse a prefix copies no key."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from hf_hybrid_spec.backends.cuda.pool import Pool
from hf_hybrid_spec.backends.cuda.slots import Claim
from hf_hybrid_spec.backends.cuda.survey import Survey
from hf_hybrid_spec.target.kv import KV

_COMPARED_TENSORS = 8  # each takes a few launches, and the last depends on all layers


class MemoryCheckpoint(NamedTuple):
    length: int
    memory: Tensor

    @property
    def nbytes(self) -> int:
        return self.memory.nbytes


@dataclass(frozen=True)
class SlotText:
    """Both a `Prefix` and a `Span`. Layers with a window keep all tokens, and forget nothing."""

    pool: Pool
    claim: Claim
    memory: Tensor | None = None  # of a prefix's recurrent layers

    @property
    def length(self) -> int:
        return self.claim.length

    @property
    def nbytes(self) -> int:
        return self.length * self.pool.slot_bytes

    @property
    def forgets(self) -> bool:
        return self.memory is not None

    def cut(self, start: int, stop: int) -> "SlotText":
        return SlotText(self.pool, self.pool.table.claim([(self.claim, slice(start, stop))]))

    def span(self, start: int, forgets: bool) -> "SlotText":
        return self.cut(start, self.length)

    def join(self, later: Sequence["SlotText"]) -> "SlotText":
        parts = [(text.claim, slice(None)) for text in (self, *later)]
        return SlotText(self.pool, self.pool.table.claim(parts))

    def copy(self) -> "SlotText":
        """No pass writes to a slot that is claimed."""
        return self

    def checkpoint(self) -> MemoryCheckpoint:
        assert self.memory is not None
        return MemoryCheckpoint(self.length, self.memory)

    def as_prefix(self, checkpoint: MemoryCheckpoint | None) -> "SlotText":
        return self if checkpoint is None else replace(self, memory=checkpoint.memory)

    def as_kv(self, survey: Survey) -> KV:
        """In tensors, as the model's own cache holds it if the pool mirrors that."""
        pool, states = self.pool, {}
        with pool.held():
            index = pool.index(self.claim.slots)
            tensors = [tensor[index].transpose(0, 1) for tensor in pool.tensors]
        if survey.memory is not None and self.memory is not None:
            states = survey.memory.recurrences(self.memory)
        windows = [window for window in survey.windows for _ in ("keys", "values")]
        return KV(self.length, tensors, self.length, states, windows)

    def distance(self, start: int, stored: "SlotText") -> float:
        pool, count = self.pool, min(self.length - start, stored.length)
        with pool.held():
            step = len(pool.tensors) // _COMPARED_TENSORS + 1
            compared = pool.tensors[::-step]
            texts = stored.claim.slots[:count], self.claim.slots[start : start + count]
            before, now = (
                torch.cat([tensor[index].flatten() for tensor in compared]).float()
                for index in map(pool.index, texts)
            )
        return float((now - before).norm() / before.norm().clamp(min=1e-30))
