"""Attention over a pool in plain PyTorch: the kernels' oracle, and their stand-in without Triton.

It copies each tile's keys and values out of the pool, as plain decoding copies its cache.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_hybrid_spec.backends.cuda.attention import Attend, Scoring, power_of_two
from hf_hybrid_spec.backends.cuda.packing import (
    TILE_FIELDS,
    Fields,
    PassShape,
    RowPiece,
    Tiling,
    count_tiles,
)
from hf_hybrid_spec.backends.cuda.slots import ZEROS
from hf_hybrid_spec.backends.cuda.survey import Site
from hf_hybrid_spec.backends.eager.attention import grouped_attention

_LEAST_KEYS, _LEAST_TILE_TOKENS, _MOST_TILE_TOKENS = 256, 4, 256
_MOST_COPIED_KEYS, _MOST_SCORES = 2**16, 2**22  # at a time; the scores are those of one head


class TorchAttention:
    name = "torch"

    def divide(self, pieces: Sequence[RowPiece], tokens: int) -> tuple[Tiling, int]:
        """Its sizes are part of a graph, so they are rounded up to few."""
        keys = max(power_of_two(max(len(piece.slots) for piece in pieces)), _LEAST_KEYS)
        widest = power_of_two(max(len(piece.nodes.tokens) for piece in pieces))
        tile_tokens = max(min(widest, _MOST_SCORES // keys, _MOST_TILE_TOKENS), _LEAST_TILE_TOKENS)
        return Tiling(tile_tokens, power_of_two(count_tiles(pieces, tile_tokens)), keys), 0

    def store(self, keys: Tensor, values: Tensor, into: list[Tensor], slots: Tensor) -> None:
        for tensor, states in zip(into, (keys, values), strict=True):
            tensor[slots] = states.to(tensor.dtype)

    def for_pass(self, fields: Fields, shape: PassShape) -> Attend:
        tiling = shape.tiling
        keys_at_once = min(_MOST_COPIED_KEYS, _MOST_SCORES // tiling.tile_tokens)
        tiles = fields.tiles.long().view(-1, TILE_FIELDS)
        batches = [
            _TileBatch(fields, some, tiling)
            for some in tiles.split(max(keys_at_once // tiling.keys, 1))
        ]

        def attend(
            site: Site, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
        ) -> Tensor:
            # The last row takes what the tiles' spare lanes give.
            output = values.new_zeros((shape.tokens + 1, site.heads, values.shape[2]))
            for batch in batches:
                results = batch.attend(site, queries, keys, values, scoring)
                output.index_copy_(0, batch.targets, results.to(output.dtype))
            return output[:-1]

        return attend


class _TileBatch:
    """Some of a pass's tiles, side by side, with what all layers share of them."""

    def __init__(self, fields: Fields, tiles: Tensor, tiling: Tiling) -> None:
        first, count, origin, past, table_start = tiles.split(1, 1)
        first, origin = fields.table[first].long(), fields.table[origin].long()
        lanes = torch.arange(tiling.tile_tokens, device=tiles.device)
        index = torch.arange(tiling.keys, device=tiles.device)
        is_real = lanes < count
        self._tokens = (first + lanes) * is_real  # [tiles, lanes]
        self.targets = self._tokens.masked_fill(~is_real, len(fields.ids)).flatten()
        is_key = index < past + first - origin + count  # [tiles, keys]
        self._slots = (
            fields.table[(table_start + index) * is_key].masked_fill(~is_key, ZEROS).long()
        )
        is_node = is_key & (index >= past)
        nodes = (origin + index - past) * is_node
        steps_up = fields.depths[self._tokens][:, :, None] - fields.depths[nodes][:, None]
        above = fields.table[fields.places[self._tokens][:, :, None] - steps_up.clamp(min=0)]
        is_ancestor = above == nodes[:, None]
        self._is_seen = is_key[:, None] & (is_ancestor | ~is_node[:, None])  # [tiles, lanes, keys]
        self._is_spare = ~is_real[:, :, None]  # such a lane sees all, since no key would give NaN
        self._columns = fields.columns[self._tokens][:, :, None]
        self._key_columns = fields.columns[nodes].where(is_node, index)[:, None]
        self._masks: dict[int | None, Tensor] = {}  # by window

    def attend(
        self, site: Site, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring
    ) -> Tensor:
        """The results [tiles * lanes, heads, size]."""
        operands = queries[self._tokens], keys[self._slots], values[self._slots]
        queries, keys, values = (operand.transpose(1, 2) for operand in operands)
        mask = self._mask(site)
        if scoring.cap or scoring.sinks is not None:
            results = _by_scores(queries, keys, values, mask, scoring)
        else:
            results = grouped_attention(queries, keys, values, mask, scale=scoring.scale)
        return results.transpose(1, 2).flatten(0, 1)

    def _mask(self, site: Site) -> Tensor:
        window = site.window
        if window not in self._masks:
            is_seen, columns = self._is_seen, self._columns
            if window is not None:
                lowest = columns // window * window if site.is_chunked else columns - window + 1
                is_seen = is_seen & (self._key_columns >= lowest)
            self._masks[window] = (is_seen | self._is_spare)[:, None]
        return self._masks[window]


def _by_scores(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scoring: Scoring
) -> Tensor:
    """Attention with what sdpa lacks. The operands are [tiles, heads, lanes or keys, size]."""
    tiles, heads, lanes, _ = queries.shape
    folded = queries.reshape(tiles, keys.shape[1], -1, queries.shape[3])
    scores = (folded @ keys.mT).view(tiles, heads, lanes, -1).float() * scoring.scale
    if scoring.cap:
        scores = scoring.cap * (scores / scoring.cap).tanh()
    scores = scores.masked_fill(~mask, -torch.inf)
    total = scores.logsumexp(3, keepdim=True)
    if scoring.sinks is not None:
        total = total.logaddexp(scoring.sinks.float().view(1, heads, 1, 1))
    shares = (scores - total).exp().to(values.dtype).view(*folded.shape[:3], -1)
    return (shares @ values).view(tiles, heads, lanes, -1)
