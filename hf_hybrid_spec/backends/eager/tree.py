"""Running trees, with rows that advance independently, on a model that only has attention."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor

from hf_hybrid_spec.backends.contract import HandBack
from hf_hybrid_spec.backends.eager import linear
from hf_hybrid_spec.backends.eager.attention import masks_through_sdpa
from hf_hybrid_spec.backends.eager.kv_cache import RaggedKVCache, compacted
from hf_hybrid_spec.backends.eager.masks import TreeMask, first_visible, visible_slots
from hf_hybrid_spec.backends.passes import FEED_TOKENS, feed, in_sequence, joined
from hf_hybrid_spec.backends.ragged import RaggedHandBack, RaggedRunner, copy_of_row
from hf_hybrid_spec.backends.windows import CHUNKED, FULL, local_layer_type, uniform_columns
from hf_hybrid_spec.engine.runner import Forward
from hf_hybrid_spec.engine.transfer import Upload
from hf_hybrid_spec.policy.draft import Draft, Id
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.kv import KV
from hf_hybrid_spec.target.model import CausalLM, Prefilled

_MAX_MASK_ENTRIES = 2**26  # in a pass over the rest of a prompt


class _StoredLayer(compat.DynamicLayer):
    """Shows the model one layer of a RaggedKVCache."""

    def __init__(
        self, store: RaggedKVCache, index: int, window: int | None, lengths: dict[Id, int]
    ) -> None:
        super().__init__()
        self.is_initialized, self.is_sliding = True, window is not None
        self._store, self._index, self._window, self._lengths = store, index, window, lengths
        self.shift: Tensor | None = None  # see TreeRunner._shifts

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        store, index = self._store, 2 * self._index
        start = first_visible(store.lengths, self._window)
        return store.write(index, keys, start), store.write(index + 1, values, start)

    def get_seq_length(self) -> Any:
        return max(self._lengths.values()) if self.shift is None else self.shift

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        visible = max(self._store.lengths) - first_visible(self._store.lengths, self._window)
        return visible + query_length, self.get_seq_length() - visible


class TreeRunner(RaggedRunner):
    """With `pads`, prompts of different lengths share a prefill, and otherwise none is padded."""

    def __init__(self, model: CausalLM, windows: list[int | None], pads: bool = True) -> None:
        self._model, self._windows, self._pads = model, windows, pads
        self._rows: list[Id | None] = []  # None: released, and yet to be taken out of the stores
        self._lengths: dict[Id, int] = {}
        self._positions: dict[Id, int] = {}
        # Sliding layers may hold fewer of a row's columns, so they have a store of their own.
        self._stores = {window: RaggedKVCache() for window in dict.fromkeys(windows)}
        self._cache = model.new_cache()
        self._layers = [
            _StoredLayer(self._stores[window], windows[:index].count(window), window, self._lengths)
            for index, window in enumerate(windows)
        ]
        self._cache.layers[: len(windows)] = self._layers
        self._local = local_layer_type(model.config)
        self._scales_by_column = uniform_columns(model.config) < math.inf
        self._packs = model.tuning is not None and model.device.type == "cpu"
        self._width = 0  # of the pass
        self._visible: dict[int | None, range] = {}  # by window, in a pass that needs masks

    def room(self, id: Id) -> int:
        return self._model.position_limit - self._positions[id]

    def prefill(self, prompts: dict[Id, list[int]], past: dict[Id, KV] | None = None) -> Forward:
        past = dict(past or {})
        if prompts.keys() == self._lengths.keys():
            return self._go_on({id: text[self._lengths[id] :] for id, text in prompts.items()})
        past |= self._take_out(prompts)
        # A group shares a pass. Its key says whether its rows resume, and their length if unpadded.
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
        """The new rows run apart from any others, which would go along as padding."""
        side = TreeRunner(self._model, self._windows) if self._lengths else self
        side.load({id: past[id] for id in tokens})
        forward = side._go_on(tokens)
        if side is not self:
            self.load({id: side.snapshot(id) for id in tokens})
        return forward

    @contextmanager
    def aside(self, id: Id) -> Iterator["TreeRunner"]:
        """The running rows would go along as padding, so the prompt gets a runner of its own."""
        side = TreeRunner(self._model, self._windows)
        yield side
        self.load({id: side.snapshot(id)})

    def _go_on(self, tokens: dict[Id, list[int]]) -> Forward:
        """Run `tokens` in as few passes as the mask's memory allows. The last ends all rows."""
        slots = max(self._lengths.values()) + max(map(len, tokens.values()))
        size = max(_MAX_MASK_ENTRIES // (len(tokens) * slots), FEED_TOKENS)
        width = min(*map(len, tokens.values()), size)
        passes = feed(self, {id: new[:-width] for id, new in tokens.items()}, size)
        passes += feed(self, {id: new[-width:] for id, new in tokens.items()}, size)
        return in_sequence(passes)

    def _take_out(self, prompts: dict[Id, list[int]]) -> dict[Id, KV]:
        """Release those of these rows that it has, and return copies of them."""
        rows = {id: copy_of_row(self, id) for id in prompts if id in self._lengths}
        for id in rows:
            self.release(id)
        return rows

    def forward(self, feeds: dict[Id, Draft], skip: int = 0) -> Forward:
        self._compact()
        model, blank = self._model, Draft()
        trees = [blank if id is None else feeds.get(id, blank) for id in self._rows]
        width = self._begin(trees)
        # Whatever is made before the first `get` shares one upload.
        inputs = Upload(self._ids_and_positions(trees, width), model.device)
        shift = (
            Upload(self._shifts(trees[0], width), model.device) if self._scales_by_column else None
        )
        masks = self.masks(trees)
        sent = inputs.get()
        if shift is not None:
            for layer in self._layers:
                layer.shift = shift.get()
        packs = self._packs and len(trees) > 1
        packing = linear.packed([len(tree) for tree in trees]) if packs else nullcontext()
        with masks_through_sdpa(compat.attention(model.config)), packing:
            logits = model(self._rows, sent[0], masks, sent[1], self._cache, width - skip)
        return model.result(logits, self._rows, {id: len(tree) for id, tree in feeds.items()}, skip)

    def _ids_and_positions(self, trees: list[Draft], width: int) -> list[list[list[int]]]:
        """Padding repeats a token that is run anyway, since no mask would stop another's NaN."""
        any_token = max(trees, key=len).tokens[0]
        ids, positions = [], []
        for tree, start in zip(trees, self._each(self._positions), strict=True):
            padding = width - len(tree)
            pad_token, pad_position = (tree.tokens[0], start) if tree else (any_token, 0)
            ids.append(tree.tokens + [pad_token] * padding)
            positions.append([start + depth for depth in tree.depths()] + [pad_position] * padding)
        return [ids, positions]

    def _shifts(self, first_tree: Draft, width: int) -> list[int]:
        """What Llama 4 must add to each node's index to get its column, as in the first row."""
        depths = first_tree.depths() + [0] * (width - len(first_tree))
        length = self._each(self._lengths)[0]
        return [length + depth - node for node, depth in enumerate(depths)]

    def masks(self, trees: list[Draft]) -> Tensor | dict[str, Tensor] | None:
        """The pass's attention mask, or one for each type of layer, or None if it needs none."""
        if not self._visible:
            return None
        model = self._model
        columns = self._each(self._lengths) if self._local == CHUNKED else None
        planned = {}
        for window, store in self._stores.items():  # all go in one upload
            planned[window] = TreeMask(
                trees, self._width, store.lengths, window, model.device, columns
            )
        masks = {
            self._local if window else FULL: mask.build(self._visible[window], model.dtype)
            for window, mask in planned.items()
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

    def snapshot(self, id: Id) -> KV:
        row = self._rows.index(id)
        windows = [window for window in self._windows for _ in ("keys", "values")]
        held = {window: iter(store.read(row, 0)) for window, store in self._stores.items()}
        tensors = [next(held[window]) for window in windows]
        return KV(self._lengths[id], tensors, self._positions[id], windows=windows)

    def truncate(self, id: Id, count: int) -> None:
        for store in self._stores.values():
            store.lengths[self._rows.index(id)] -= count
        self._lengths[id] -= count
        self._positions[id] -= count

    def clear(self) -> None:
        self._stores.clear()
        self._cache.layers.clear()
        self._layers.clear()

    def hand_back(self, given: Prefilled) -> HandBack:
        return RaggedHandBack(self, given, self._model.dtype, checkpoints={})

    def _begin(self, trees: list[Draft]) -> int:
        """Make room for a pass, and return its width."""
        width = self._width = max(map(len, trees))
        stores, self._visible = self._stores, {}
        # Attention has quicker paths for a step without a mask, but those count by slots.
        if (
            width > 1
            or self._local == CHUNKED
            or self._scales_by_column
            or any(min(store.lengths) < max(store.lengths) for store in stores.values())
        ):
            self._visible = {
                window: visible_slots(store.lengths, width, window, self._model.device)
                for window, store in stores.items()
            }
        for window, store in stores.items():
            store.begin(width, self._visible[window].stop if self._visible else 0)
        return width

    def _each(self, values: dict[Id, int]) -> list[int]:
        """The values in the order of the rows."""
        return [values[id] for id in self._rows if id is not None]

    def _compact(self) -> None:
        """Take the released rows out of the stores."""
        if len(self._lengths) < len(self._rows):
            kept = compacted([id is not None for id in self._rows])
            self._rows = [self._rows[row] for row in kept]
            for store in self._stores.values():
                store.select(kept)
