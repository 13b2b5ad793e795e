"""A text's slots, as the prefix cache holds them. To keep or reuse a prefix copies no key."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from hf_hybrid_spec.backends.cuda.pool import Pool
from hf_hybrid_spec.backends.cuda.slots import Claim
from hf_hybrid_spec.target.kv import KV

_COMPARED_TENSORS = 8  # each takes a few launches, and the last depends on all layers


@dataclass(frozen=True)
class SlotText:
    """Both a `Prefix` and a `Span`. Layers with a window keep all tokens, so it never forgets."""

    pool: Pool
    claim: Claim
    forgets = False

    @property
    def length(self) -> int:
        return self.claim.length

    @property
    def nbytes(self) -> int:
        return self.length * self.pool.slot_bytes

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

    def checkpoint(self) -> "SlotText":
        return self

    def as_prefix(self, checkpoint: None) -> "SlotText":
        return self

    def as_kv(self, windows: list[int | None]) -> KV:
        """A copy in tensors, as a cache with these layers holds it if the pool mirrors that."""
        pool = self.pool
        with pool.held():
            index = pool.index(self.claim.slots)
            tensors = [tensor[index].transpose(0, 1) for tensor in pool.tensors]
        of_tensors = [window for window in windows for _ in ("keys", "values")]
        return KV(self.length, tensors, self.length, windows=of_tensors)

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
