"""Running trees, with rows that advance independently, on a model that only has attention."""

import copy
from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hf_hybrid_spec.kernels import linear as fast_linear
from hf_hybrid_spec.models.causal_lm import CausalLM, Prefilled
from hf_hybrid_spec.models.kv_cache import RaggedKVCache
from hf_hybrid_spec.models.masks import TreeMasks, first_visible
from hf_hybrid_spec.policy.draft import Draft

_FULL, _SLIDING = "full_attention", "sliding_attention"


def layer_windows(model: CausalLM) -> list[int | None] | None:
    """Each layer's sliding window, or None for a model whose masks we cannot write."""
    layers = model.new_cache().layers
    windows = [getattr(layer, "sliding_window", None) for layer in layers]
    known = (
        model.takes_positions
        and set(getattr(model.config, "layer_types", None) or ()) <= {_FULL, _SLIDING}
        and not getattr(model.config, "attention_chunk_size", None)
        and model.config._attn_implementation in ("eager", "sdpa")
        and all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
        and len(set(windows) - {None}) <= 1
    )
    return windows if known else None


class _StoredLayer(DynamicLayer):
    """Shows the model one layer of a RaggedKVCache."""

    def __init__(self, store: RaggedKVCache, index: int, window: int | None) -> None:
        super().__init__()
        self.is_initialized, self.is_sliding = True, window is not None
        self._store, self._index, self._window = store, index, window

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        store, index = self._store, 2 * self._index
        start = first_visible(store.lengths, self._window)
        return store.write(index, keys, start), store.write(index + 1, values, start)

    def get_seq_length(self) -> int:
        return max(self._store.lengths)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        start = first_visible(self._store.lengths, self._window)
        return self.get_seq_length() - start + query_length, start


class TreeRunner:
    """Borrows the cache's tensors until `close`."""

    trees = True

    def __init__(self, model: CausalLM, prefilled: Prefilled, windows: list[int | None]):
        self.rows = list(range(len(prefilled.positions)))
        self._model, self._original = model, prefilled.cache
        self._positions = dict(enumerate(prefilled.positions))
        self._windows = {_FULL if window is None else _SLIDING: window for window in windows}
        self._masks = TreeMasks(prefilled.mask, model.dtype, model.device)
        length, tensors = self._original.get_seq_length(), list[Tensor]()
        for layer in self._original.layers:
            tensors += layer.keys, layer.values
            layer.keys = layer.values = None
        self._store = RaggedKVCache(tensors, length)
        self._cache = copy.copy(self._original)
        self._cache.layers = [_StoredLayer(self._store, *each) for each in enumerate(windows)]

    def room(self, row: int) -> int:
        return self._model.position_limit - self._positions[row]

    def run(self, feeds: dict[int, Draft], last: int) -> Tensor:
        trees = [feeds.get(row, Draft()) for row in self.rows]
        width = max(map(len, trees))
        ids, positions = [], []
        for row, tree in zip(self.rows, trees, strict=True):
            padding = [0] * (width - len(tree))
            ids.append(tree.tokens + padding)
            positions.append([self._positions[row] + depth for depth in tree.depths()] + padding)
        self._store.begin(width)
        with fast_linear.packed([len(tree) for tree in trees]):
            return self._model(ids, self._mask(trees), positions, self._cache, last)

    def keep(self, paths: dict[int, list[int]]) -> None:
        self._store.keep([paths.get(row, []) for row in self.rows])
        for row, path in paths.items():
            self._positions[row] += len(path)

    def retain(self, rows: list[int]) -> None:
        kept = [index for index, row in enumerate(self.rows) if row in rows]
        if len(kept) < len(self.rows):
            self.rows = [self.rows[index] for index in kept]
            self._store.select(kept)
            self._masks.select(kept)

    def shorten(self, row: int, count: int) -> None:
        self._store.lengths[self.rows.index(row)] -= count
        self._positions[row] -= count

    def close(self, wanted: bool) -> None:
        if not wanted:
            return
        layers, length = self._original.layers, min(self._store.lengths)
        windows = [getattr(layer, "sliding_window", None) for layer in layers for _ in "kv"]
        tensors = self._store.release([first_visible([length], w) for w in windows], length)
        for layer, keys, values in zip(layers, tensors[::2], tensors[1::2], strict=True):
            layer.keys, layer.values = keys, values
            if layer.is_sliding:
                layer.cumulative_length = length

    def _mask(self, trees: list[Draft]) -> Tensor | dict[str, Tensor] | None:
        if [len(tree) for tree in trees] == [1] and not self._masks.padded:
            return None  # a plain step, for which attention has quicker paths
        lengths = self._store.lengths
        masks = {k: self._masks.build(trees, lengths, w) for k, w in self._windows.items()}
        return masks if len(masks) > 1 else next(iter(masks.values()))
