"""The cache of a Transformers network whose rows share each pass, under masks of our own."""

from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.backends.eager.kv_cache import RaggedKVCache, compacted
from hf_hybrid_spec.policy.draft import Id

FULL, SLIDING = "full_attention", "sliding_attention"
TAKE_MASKS = ("eager", "sdpa")  # flash and flex attention take no 4D mask


class RowCache(RaggedKVCache):
    def __init__(self, like: Tensor) -> None:
        """`like` has the device and the dtype of the network's inputs."""
        super().__init__()
        self.ids: list[Id] = []
        self._like = like

    def join(self, id: Id, tensors: list[Tensor]) -> None:
        self.ids.append(id)
        self.add([tensors])

    def leave(self, id: Id) -> None:
        kept = compacted([row != id for row in self.ids])
        self.ids = [self.ids[index] for index in kept]
        self.select(kept)

    def padded(self, states: dict[Id, Tensor]) -> tuple[Tensor, list[int]]:
        """`states` as one batch [rows, tokens, width], and each row's number of tokens."""
        blank = next(iter(states.values()))[:0]
        rows = [states.get(id, blank) for id in self.ids]
        batch = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return batch.to(self._like), list(map(len, rows))

    def mask(self, visible: Tensor) -> Tensor:
        """The additive mask [rows, 1, queries, slots] for `visible` [rows, queries, slots]."""
        hidden = ~visible.to(self._like.device)[:, None]
        dtype = self._like.dtype
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)

    def append(self, counts: list[int]) -> None:
        """Keep this many of each row's first nodes."""
        self.keep([list(range(count)) for count in counts])


class CacheView:
    """What the network is given as its cache. `starts` has each layer's first visible slot."""

    def __init__(self, store: RowCache, starts: dict[int, int]) -> None:
        self._store, self._starts = store, starts

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> list[Tensor]:
        index = 2 * list(self._starts).index(layer)
        start = self._starts[layer]
        return [self._store.write(index, keys, start), self._store.write(index + 1, values, start)]
