"""Rows that advance independently, and their way from and to a padded Transformers cache."""

from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from hf_hybrid_spec.engine.runner import Forward, Verifier
from hf_hybrid_spec.policy.draft import Draft, Id
from hf_hybrid_spec.prefixes.cache import common_length
from hf_hybrid_spec.target.caches import (
    KV,
    PLAIN_LAYERS,
    fill_layer,
    fill_recurrence,
    recurrence_of,
    stored_layers,
)
from hf_hybrid_spec.target.model import Prefilled

FEED_TOKENS = 256  # that a pass over known tokens takes of a row, by default


class RaggedRunner(Verifier, Protocol):
    """What the runners of trees have in common."""

    name: str
    lockstep: bool = False

    def prefill(self, prompts: dict[Id, list[int]], past: dict[Id, KV] | None = None) -> Forward:
        """Add rows, or go on with the prompts of rows that it has.

        `past` holds the keys and values of the first tokens of some new ones.
        """

    def load(self, rows: dict[Id, KV]) -> None:
        """Add rows. This uses up their tensors."""

    def export(self, id: Id) -> KV:
        """The tensors may be views, good until the next pass."""

    def truncate(self, id: Id, count: int) -> None:
        """Forget a row's last `count` tokens. It may refuse if a layer has moved on for good."""

    def clear(self) -> None:
        """Let go of all memory. The runner is not used again."""

    def adopt(self, prefilled: Prefilled) -> None:
        """Take the rows out of a Transformers cache."""
        length, layers = int(prefilled.cache.get_seq_length()), stored_layers(prefilled.cache)
        plain = [own for own in layers if type(own) in PLAIN_LAYERS]
        batches = [tensor for own in plain for tensor in (own.keys, own.values)]
        masks, rows = _real_columns(prefilled.mask, len(prefilled.rows), length), {}
        for row, (id, position) in enumerate(zip(prefilled.rows, prefilled.positions, strict=True)):
            tensors = _unpadded([batch[row] for batch in batches], masks[row])
            states = {
                i: recurrence_of(own, row) for i, own in enumerate(layers) if own not in plain
            }
            rows[id] = KV(int(masks[row].sum()), tensors, position, states)
        batches.clear()
        for layer in plain:
            layer.keys, layer.values, layer.is_initialized = None, None, False
        self.load(rows)

    def restore(
        self,
        given: Prefilled,
        fed: list[list[int]],
        wanted: list[list[int]],
        dtype: torch.dtype,
        origins: dict[Id, KV],
    ) -> None:
        """Fill the cache as plain decoding would have: with each prompt, and then `wanted`.

        `fed` is what each row has run after its prompt. A row that stopped early lacks its
        padding, and one that ran ahead has too much. If that cannot be cut off, the row starts
        again from the checkpoint at its prompt's end, which is in `origins`.
        """
        missing = {}
        for id, have, want in zip(given.rows, fed, wanted, strict=True):
            same = common_length(have, want)
            if same < len(have) and id in origins:
                same, kv = 0, origins[id].completed(self.export(id).tensors)
                self.release(id)
                self.load({id: kv})
            elif same < len(have):
                self.truncate(id, len(have) - same)
            missing[id] = want[same:]
        feed(self, missing)
        rows = [self.export(id) for id in given.rows]
        self.clear()
        prompt = rows[0].length - len(wanted[0]) if given.mask is None else given.mask.shape[1]
        masks = _real_columns(given.mask, len(rows), prompt)
        masks = torch.nn.functional.pad(masks, (0, len(wanted[0])), value=True)
        layers = given.cache.layers
        for index in range(len(rows[0].tensors) // 2 + len(rows[0].states)):
            if index in rows[0].states:
                states = [row.states[index] for row in rows]
                fill_recurrence(given.cache, index, states, masks.shape[1], dtype)
                continue
            window = getattr(layers[index], "sliding_window", None) if index < len(layers) else None
            seen = masks[:, 1 - window :] if window else masks
            # Our copy is freed as the caller's grows.
            keys, values = (
                _padded([row.tensors.pop(0) for row in rows], seen, dtype) for _ in "kv"
            )
            fill_layer(given.cache, index, keys, values, masks.shape[1])


def joined(passes: list[Forward]) -> Forward:
    """Prefills of different rows, as one."""
    if len(passes) == 1:
        return passes[0]
    result, places = Forward(torch.cat([each.logits for each in passes]), {}), 0
    for each in passes:
        result.starts |= {id: places + start for id, start in each.starts.items()}
        result.hidden |= each.hidden
        places += len(each.logits)
    return result


def in_sequence(passes: list[Forward]) -> Forward:
    """Passes over successive parts of the same prompts, as one prefill."""
    last = passes[-1]
    hidden = {id: torch.cat([p.hidden[id] for p in passes if id in p.hidden]) for id in last.hidden}
    return replace(last, hidden=hidden)


def feed(runner: Verifier, tokens: dict[Id, list[int]], size: int = FEED_TOKENS) -> list[Forward]:
    """Put known tokens into the cache. In each pass, node 0 is the widest piece's last token."""
    passes = []
    for start in range(0, max(map(len, tokens.values()), default=0), size):
        pieces = {id: own[start : start + size] for id, own in tokens.items()}
        chains = {id: Draft.chain(piece) for id, piece in pieces.items() if piece}
        forward = runner.forward(chains, skip := max(map(len, chains.values())) - 1)
        passes.append(replace(forward, starts={id: at + skip for id, at in forward.starts.items()}))
        runner.commit({id: list(range(len(chain))) for id, chain in chains.items()})
    return passes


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
