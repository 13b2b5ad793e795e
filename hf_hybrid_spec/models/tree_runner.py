"""Running trees, with rows that advance independently, on a model that only has attention."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from hf_hybrid_spec.engine.runner import Forward
from hf_hybrid_spec.kernels import linear
from hf_hybrid_spec.models.attention import shared
from hf_hybrid_spec.models.causal_lm import CausalLM
from hf_hybrid_spec.models.kv_cache import RaggedKVCache, compacted
from hf_hybrid_spec.models.masks import first_visible, tree_mask
from hf_hybrid_spec.models.ragged import FEED_TOKENS, KV, PLAIN_LAYERS, RaggedRunner, feed, joined
from hf_hybrid_spec.policy.draft import Draft, Id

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
        and all(type(layer) in PLAIN_LAYERS for layer in layers)
        and len(set(windows) - {None}) <= 1
    )
    return windows if known else None


class _StoredLayer(DynamicLayer):
    """Shows the model one layer of a RaggedKVCache."""

    def __init__(
        self,
        store: RaggedKVCache,
        index: int,
        window: int | None,
        lengths: dict[Id, int],
        config: Any,
    ) -> None:
        super().__init__()
        self.is_initialized, self.is_sliding = True, window is not None
        self._store, self._index, self._window, self._lengths = store, index, window, lengths
        self._heads = getattr(config, "num_attention_heads", 0)  # of the queries
        self._is_sdpa = config._attn_implementation == "sdpa"  # without a mask, it repeats nothing

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        store, index = self._store, 2 * self._index
        start = first_visible(store.lengths, self._window)
        keys, values = store.write(index, keys, start), store.write(index + 1, values, start)
        repeats = keys.shape[1] < self._heads and not (self._is_sdpa and store.is_plain_step)
        return (shared(keys), shared(values)) if repeats else (keys, values)

    def get_seq_length(self) -> int:
        return max(self._lengths.values())

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        visible = max(self._store.lengths) - first_visible(self._store.lengths, self._window)
        return visible + query_length, self.get_seq_length() - visible


class TreeRunner(RaggedRunner):
    """With `pads`, prompts of different lengths share a prefill, and otherwise none is padded."""

    name = "trees"

    def __init__(self, model: CausalLM, windows: list[int | None], pads: bool = True) -> None:
        self._model, self._windows, self._pads = model, windows, pads
        self._rows: list[Id | None] = []  # None: released, and yet to be taken out of the stores
        self._lengths: dict[Id, int] = {}
        self._positions: dict[Id, int] = {}
        # Sliding layers may hold fewer of a row's columns, so they have a store of their own.
        self._stores = {window: RaggedKVCache() for window in windows}
        self._cache = model.new_cache()
        self._cache.layers = [
            _StoredLayer(
                self._stores[window],
                windows[:index].count(window),
                window,
                self._lengths,
                model.config,
            )
            for index, window in enumerate(windows)
        ]

    def room(self, id: Id) -> int:
        return self._model.position_limit - self._positions[id]

    def prefill(self, prompts: dict[Id, list[int]], past: dict[Id, KV] | None = None) -> Forward:
        past = past or {}
        groups: dict[tuple[bool, int], dict[Id, list[int]]] = defaultdict(dict)
        for id, prompt in prompts.items():
            new = prompt[past[id].length :] if id in past else prompt
            groups[id in past, 0 if self._pads else len(new)][id] = new
        passes = []
        for (resumes, _), group in groups.items():
            if resumes:
                passes.append(self._resume(group, past))
            else:
                forward, prefilled = self._model.prefill(group)
                self.adopt(prefilled)
                passes.append(forward)
        return joined(passes)

    def _resume(self, tokens: dict[Id, list[int]], past: dict[Id, KV]) -> Forward:
        """Apart from the rows that are running, which would go along as padding."""
        own = TreeRunner(self._model, self._windows) if self._lengths else self
        own.load({id: past[id] for id in tokens})
        width = min(*map(len, tokens.values()), FEED_TOKENS)  # the last pass ends all rows at once
        passes = feed(own, {id: new[:-width] for id, new in tokens.items()})
        passes += feed(own, {id: new[-width:] for id, new in tokens.items()})
        if own is not self:
            self.load({id: own.export(id) for id in tokens})
        last = passes[-1]
        hidden = {
            id: torch.cat([p.hidden[id] for p in passes if id in p.hidden]) for id in last.hidden
        }
        return Forward(last.logits, {id: last.starts[id] + width - 1 for id in tokens}, hidden)

    def forward(self, feeds: dict[Id, Draft], skip: int = 0) -> Forward:
        self._compact()
        width, some = max(map(len, feeds.values())), max(feeds.values(), key=len).tokens[:1]
        trees, ids, positions = [], [], []
        for id in self._rows:
            assert id is not None
            tree, start = feeds.get(id, Draft()), self._positions[id]
            # Padding repeats a token that is run anyway, since no mask would stop another's NaN.
            padding = width - len(tree)
            trees.append(tree)
            ids.append(tree.tokens + (tree.tokens[:1] or some) * padding)
            positions.append([start + d for d in tree.depths()] + [start if tree else 0] * padding)
        for store in self._stores.values():
            store.begin(width)
        with linear.packed([len(tree) for tree in trees]):
            mask, last = self.masks(trees), width - skip
            logits = self._model(self._rows, ids, mask, positions, self._cache, last)
        return self._model.result(logits, self._rows, {id: len(f) for id, f in feeds.items()}, skip)

    def masks(self, trees: list[Draft]) -> Tensor | dict[str, Tensor] | None:
        stores, model = self._stores, self._model
        if all(store.is_plain_step for store in stores.values()):
            return None  # a plain step, for which attention has quicker paths
        masks = {
            _SLIDING if window else _FULL: tree_mask(
                trees, store.lengths, window, model.dtype, model.device
            )
            for window, store in stores.items()
        }
        return masks if len(masks) > 1 else next(iter(masks.values()))

    def commit(self, paths: dict[Id, list[int]]) -> None:
        for store in self._stores.values():
            store.keep([[] if id is None else paths.get(id, []) for id in self._rows])
        for id, path in paths.items():
            self._lengths[id] += len(path)
            self._positions[id] += len(path)

    def release(self, id: Id) -> None:
        self._rows[self._rows.index(id)] = None
        del self._lengths[id], self._positions[id]

    def load(self, rows: dict[Id, KV]) -> None:
        self._compact()
        parts = {
            window: [
                [tensor for i, tensor in enumerate(kv.tensors) if self._windows[i // 2] == window]
                for kv in rows.values()
            ]
            for window in self._stores
        }
        for id, kv in rows.items():
            self._rows.append(id)
            self._lengths[id], self._positions[id] = kv.length, kv.position
            kv.tensors.clear()
        for window, store in self._stores.items():
            store.add(parts[window])

    def export(self, id: Id, start: int = 0) -> KV:
        row, length = self._rows.index(id), self._lengths[id]
        held = {
            window: iter(store.read(row, max(store.lengths[row] - length + start, 0)))
            for window, store in self._stores.items()
        }
        tensors = [next(held[window]) for window in self._windows for _ in "kv"]
        return KV(length, tensors, self._positions[id])

    def truncate(self, id: Id, count: int) -> None:
        for store in self._stores.values():
            store.lengths[self._rows.index(id)] -= count
        self._lengths[id] -= count
        self._positions[id] -= count

    def clear(self) -> None:
        self._stores.clear()
        self._cache.layers.clear()

    def _compact(self) -> None:
        if len(self._lengths) < len(self._rows):
            kept = compacted([id is not None for id in self._rows])
            self._rows = [self._rows[row] for row in kept]
            for store in self._stores.values():
                store.select(kept)
