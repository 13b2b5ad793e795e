"""Rows that advance independently, and their way from and to a padded Transformers cache."""

from typing import Protocol

import torch
from torch import Tensor

from hf_hybrid_spec.backends.contract import Runner
from hf_hybrid_spec.backends.passes import feed
from hf_hybrid_spec.policy.draft import Id
from hf_hybrid_spec.prefixes.prefix import common_length
from hf_hybrid_spec.target.caches import (
    PLAIN_LAYERS,
    fill_layer,
    fill_recurrence,
    recurrence_of,
    stored_layers,
)
from hf_hybrid_spec.target.kv import KV
from hf_hybrid_spec.target.model import Prefilled


class RaggedRunner(Runner, Protocol):
    """A runner whose rows go in and out as tensors, each of its own length."""

    def snapshot(self, id: Id) -> KV:
        """The tensors may be views, good until the next pass."""

    def load(self, rows: dict[Id, KV]) -> None:
        """Add rows. This uses up their tensors."""

    def truncate(self, id: Id, count: int) -> None:
        """Forget a row's last `count` tokens. It may refuse if a layer has moved on for good."""

    def clear(self) -> None:
        """Let go of all memory. The runner is not used again."""

    def adopt(self, prefilled: Prefilled) -> None:
        self.load(take_rows(prefilled))


class RaggedHandBack:
    """A `HandBack` that pads a ragged runner's rows into the call's cache."""

    def __init__(
        self, runner: RaggedRunner, given: Prefilled, dtype: torch.dtype, checkpoints: dict[Id, KV]
    ) -> None:
        """`checkpoints` were made at the ends of the prompts, for rows that cannot be cut back."""
        self._runner, self._given = runner, given
        self._dtype, self._checkpoints = dtype, checkpoints
        self._released: dict[Id, KV] = {}

    def set_aside(self, id: Id) -> None:
        self._released[id] = copy_of_row(self._runner, id)

    def finish(self, fed: list[list[int]], wanted: list[list[int]]) -> None:
        """A row that stopped early lacks its padding, and one that ran ahead has too much."""
        runner, given = self._runner, self._given
        if self._released:
            runner.load(self._released)
        missing = {}
        for id, row_fed, row_wanted in zip(given.rows, fed, wanted, strict=True):
            kept = self._cut_back(id, len(row_fed), common_length(row_fed, row_wanted))
            missing[id] = row_wanted[kept:]
        feed(runner, missing)
        rows = [runner.snapshot(id) for id in given.rows]
        runner.clear()
        fill_cache(given, rows, len(wanted[0]), self._dtype)

    def _cut_back(self, id: Id, fed: int, right: int) -> int:
        """Keep at most the `right` ones of a row's new tokens. Returns how many it keeps."""
        runner = self._runner
        if right == fed:
            return right
        if id not in self._checkpoints:
            runner.truncate(id, fed - right)
            return right
        prompt = self._checkpoints[id].completed(runner.snapshot(id).tensors)
        runner.release(id)
        runner.load({id: prompt})
        return 0


def copy_of_row(runner: RaggedRunner, id: Id) -> KV:
    """A snapshot that outlasts the row's release."""
    kv = runner.snapshot(id)
    kv.tensors = [tensor.clone() for tensor in kv.tensors]
    return kv


def take_rows(prefilled: Prefilled) -> dict[Id, KV]:
    """Take the rows out of a Transformers cache, which then no longer holds their memory."""
    layers = stored_layers(prefilled.cache)
    attention = [layer for layer in layers if type(layer) in PLAIN_LAYERS]
    recurrent = {index: layer for index, layer in enumerate(layers) if layer not in attention}
    batches = [tensor for layer in attention for tensor in (layer.keys, layer.values)]
    columns = int(prefilled.cache.get_seq_length())
    masks = _real_columns(prefilled.mask, len(prefilled.rows), columns)
    rows = {}
    for row, id in enumerate(prefilled.rows):
        tensors = _unpadded([batch[row] for batch in batches], masks[row])
        states = {index: recurrence_of(layer, row) for index, layer in recurrent.items()}
        rows[id] = KV(int(masks[row].sum()), tensors, prefilled.positions[row], states)
    for layer in attention:
        layer.keys, layer.values, layer.is_initialized = None, None, False
    return rows


def fill_cache(given: Prefilled, rows: list[KV], new_tokens: int, dtype: torch.dtype) -> None:
    """Each layer leaves the `rows` as it enters the cache, so only one is ever held twice."""
    cache, first = given.cache, rows[0]
    prompt_columns = first.length - new_tokens if given.mask is None else given.mask.shape[1]
    masks = _real_columns(given.mask, len(rows), prompt_columns)
    masks = torch.nn.functional.pad(masks, (0, new_tokens), value=True)
    columns = masks.shape[1]
    for index in range(len(first.tensors) // 2 + len(first.states)):
        if index in first.states:
            fill_recurrence(cache, index, [row.states[index] for row in rows], columns, dtype)
            continue
        layer = cache.layers[index] if index < len(cache.layers) else None
        window = getattr(layer, "sliding_window", None)
        visible = masks[:, 1 - window :] if window else masks
        keys = _padded([row.tensors.pop(0) for row in rows], visible, dtype)
        values = _padded([row.tensors.pop(0) for row in rows], visible, dtype)
        fill_layer(cache, index, keys, values, columns)


def _real_columns(mask: Tensor | None, rows: int, columns: int) -> Tensor:
    return torch.ones((rows, columns), dtype=torch.bool) if mask is None else mask.cpu() != 0


def _unpadded(tensors: list[Tensor], mask: Tensor) -> list[Tensor]:
    real = int(mask.sum())
    if mask[len(mask) - real :].all():  # padded on the left only, so views will do
        return [tensor[:, max(tensor.shape[1] - real, 0) :] for tensor in tensors]
    return [tensor[:, mask[len(mask) - tensor.shape[1] :]] for tensor in tensors]


def _padded(rows: list[Tensor], masks: Tensor, dtype: torch.dtype) -> Tensor:
    heads, _, size = rows[0].shape
    batch = rows[0].new_zeros((len(rows), heads, masks.shape[1], size), dtype=dtype)
    for padded, row, mask in zip(batch, rows, masks, strict=True):
        columns = mask.nonzero()[:, 0]
        count = min(len(columns), row.shape[1])
        padded[:, columns[len(columns) - count :]] = row[:, row.shape[1] - count :].to(dtype)
    return batch
