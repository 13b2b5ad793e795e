"""Finding out, from a short pass, what a model's layers keep and attend to, and if it records."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.backends.cuda.forward import packed_forward, with_kernels
from hf_hybrid_spec.backends.cuda.memories import MemoryLayout
from hf_hybrid_spec.backends.cuda.packing import Nodes, PassShape, RowPiece, Tiling, fields_of, pack
from hf_hybrid_spec.backends.cuda.plan import Cover, KernelPlan
from hf_hybrid_spec.backends.cuda.pool import LayerStore
from hf_hybrid_spec.backends.cuda.waits import Unrecordable, forbidding_waits
from hf_hybrid_spec.backends.windows import CHUNKED, cache_windows, local_layer_type
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.model import CausalLM

_TOKENS = 4
_KNOWN_TENSORS = {"s_aux", "position_ids", "cache_position", "logits_to_keep"}  # as options


class Site(NamedTuple):
    """One call of attention in a pass."""

    store: int
    writes: bool  # otherwise it shares the keys and values of an earlier one
    heads: int  # of its queries
    window: int | None
    is_chunked: bool  # whether its window is a fixed chunk of the text, and does not slide


@dataclass(frozen=True)
class Survey:
    blank_cache: Any  # the model's own, without tokens
    windows: list[int | None]  # of its layers of attention
    stores: tuple[LayerStore, ...]
    sites: list[Site]
    # Whether the stores hold just what those layers do. DeepSeek's, for one, are compressed.
    mirrors_cache: bool
    takes_extras: bool  # whether the model's own attention applies soft caps and sinks
    memory: MemoryLayout | None = None  # of its recurrent layers


def survey(model: CausalLM, axes: int, has_kernels: bool) -> Survey:
    """Raises `Unrecordable` with the reason. A first pass may set things up, so two are run."""
    memory = _memory_of(model) if has_kernels else None
    recurrent = () if memory is None else memory.layers
    if (windows := cache_windows(model, recurrent)) is None:
        kinds = "attention, numbered by position, or recurrent layers that our kernels can run"
        raise Unrecordable(f"not all of its layers are plain {kinds}")
    step = None if memory is None else memory.step(memory.blank(model.device), None)
    shape = PassShape(_TOKENS, _TOKENS, axes, Tiling(_TOKENS, 1), rows=len(recurrent[:1]))
    nodes = Nodes([token % model.vocab_size for token in range(101, 101 + _TOKENS)], None, 0)
    piece = RowPiece(nodes, np.zeros(_TOKENS, np.int32), [1] * axes, step.addresses if step else ())
    fields = fields_of(torch.from_numpy(pack([piece], shape, 0)).to(model.device), shape)
    is_chunked = local_layer_type(model.config) == CHUNKED
    cache = model.new_cache()
    first, second = _Surveyor(windows, is_chunked), _Surveyor(windows, is_chunked)
    plan = KernelPlan.always(Cover.EXPERTS) if has_kernels else None
    with with_kernels(model, plan, memory, fields):
        packed_forward(model, cache, fields, first)
        if not first.sites or first.unread is not None:
            raise Unrecordable("it has an attention of its own, outside Transformers' interface")
        with forbidding_waits(model.device):
            packed_forward(model, cache, fields, second)
    attending = [index for index in range(len(windows)) if index not in recurrent]
    return Survey(
        cache,
        [windows[index] for index in attending],
        tuple(second.stores),
        second.sites,
        mirrors_cache=second.mirrored == attending and len(second.stores) == len(attending),
        takes_extras=compat.attention(model.config) != "sdpa",
        memory=memory,
    )


def _memory_of(model: CausalLM) -> MemoryLayout | None:
    from hf_hybrid_spec.backends.cuda.stand_ins.recurrent import layout_of

    return layout_of(model.module)


class _Cached(NamedTuple):
    layer: int
    keys: Tensor
    values: Tensor


class _Surveyor:
    """The `Layers` of such a pass. They attend to nothing."""

    def __init__(self, windows: list[int | None], is_chunked: bool) -> None:
        self._windows, self._is_chunked = windows, is_chunked
        self.stores: list[LayerStore] = []
        self.sites: list[Site] = []
        self.mirrored: list[int] = []  # the layers whose very tensors attention was given
        self.unread: _Cached | None = None  # what the cache has got since attention last ran
        self._stored: list[_Cached] = []  # for each store, what attention was given

    def update(self, layer: int, keys: Tensor, values: Tensor) -> None:
        if self.unread is not None or any(stored.layer == layer for stored in self._stored):
            raise Unrecordable("it uses its cache for more than attention")
        self.unread = _Cached(layer, keys, values)

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, has_mask: bool, options: dict[str, Any]
    ) -> Tensor:
        _check_attention(queries, keys, values, has_mask, options)
        layer = self._layer_of(keys, values)
        same = (stored.keys is keys and stored.values is values for stored in self._stored)
        store = next((index for index, is_same in enumerate(same) if is_same), len(self.stores))
        writes = store == len(self.stores)
        if writes:
            self.stores.append(
                LayerStore(keys.shape[1], keys.shape[3], values.shape[3], values.dtype)
            )
            self._stored.append(_Cached(layer, keys, values))
        heads, window = queries.shape[1], self._windows[layer]
        self.sites.append(Site(store, writes, heads, window, self._is_chunked and bool(window)))
        return values.new_zeros((_TOKENS, heads, values.shape[3]))

    def _layer_of(self, keys: Tensor, values: Tensor) -> int:
        """The layer of the model's cache that these come from, which tells their window."""
        cached, self.unread = self.unread, None
        if cached is None:
            cached = next((stored for stored in self._stored if stored.keys is keys), None)
        elif cached.keys is keys and cached.values is values:
            self.mirrored.append(cached.layer)
        if cached is None:
            raise Unrecordable("it attends to keys that are not in its cache")
        return cached.layer


def _check_attention(
    queries: Tensor, keys: Tensor, values: Tensor, has_mask: bool, options: dict[str, Any]
) -> None:
    if has_mask or options.get("is_causal") is False:
        raise Unrecordable("its attention has a mask of its own")
    if options.get("dropout"):
        raise Unrecordable("its attention has dropout; call its eval()")
    for name, value in options.items():
        if isinstance(value, Tensor) and name not in _KNOWN_TENSORS:
            raise Unrecordable(f"its attention takes `{name}`")
    is_packed = all(part.shape[::2] == (1, _TOKENS) for part in (queries, keys, values))
    if not is_packed or queries.shape[1] % keys.shape[1] or keys.shape[1] != values.shape[1]:
        raise Unrecordable("its attention has other axes than tokens and grouped heads")
