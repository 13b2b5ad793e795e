"""Launching the kernels of kernels.py. Importing this needs Triton."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.backends.cuda import imitation, kernels
from hf_hybrid_spec.backends.cuda.attention import Attend, Scoring, power_of_two
from hf_hybrid_spec.backends.cuda.packing import Fields, PassShape, RowPiece, Tiling, count_tiles
from hf_hybrid_spec.backends.cuda.pool import LayerStore
from hf_hybrid_spec.backends.cuda.survey import Site, Survey

_LEAST_LANES = 16  # on each side of a product on tensor cores
_MOST_LANES = 64  # queries, or keys, that a program takes at a time
# A program's queries take at most this many bytes, and so does a block of keys. With the blocks
# that are loaded ahead, that fits the 99 KB of shared memory which the smallest GPUs allow.
_TILE_BYTES = 2**14
_COMPILER_OPTIONS = {"num_warps": 4, "num_stages": 2, "enable_fp_fusion": True}
_MOST_SPLITS = 16
KEYS_OF_A_SPLIT = 128  # fewer are not worth a program of their own
_MERGED_QUERIES = 16
# The interpreter's time goes by the number of programs, so it gets few and large ones.
_INTERPRETED_PROGRAMS, _INTERPRETED_QUERIES = 2, 512


class TritonAttention:
    name = "triton"

    def __init__(self, survey: Survey, device: torch.device) -> None:
        self._stores = survey.stores
        self._programs = _INTERPRETED_PROGRAMS  # for each head of keys
        self._merged_queries = _INTERPRETED_QUERIES
        if device.type == "cuda":
            self._merged_queries = _MERGED_QUERIES
            self._programs = torch.cuda.get_device_properties(device).multi_processor_count // 2
        # A tile has as many tokens as fill a program's lanes together with their groups of heads.
        stores = [survey.stores[site.store] for site in survey.sites]
        tokens = (
            _lanes(store) // power_of_two(site.heads // store.heads)
            for site, store in zip(survey.sites, stores, strict=True)
        )
        self._tile_tokens = max(min(tokens), _LEAST_LANES)

    def divide(self, pieces: Sequence[RowPiece], tokens: int) -> tuple[Tiling, int]:
        """Few tiles would leave most of the GPU idle, so each one's keys are split."""
        longest = max(len(piece.slots) for piece in pieces)
        spare = self._programs // count_tiles(pieces, self._tile_tokens)
        splits = min(spare, longest // KEYS_OF_A_SPLIT, _MOST_SPLITS)
        return Tiling(self._tile_tokens, tokens), max(splits, 1)

    def for_pass(self, fields: Fields, shape: PassShape) -> Attend:
        return partial(self._attend, fields)

    def _attend(
        self,
        fields: Fields,
        site: Site,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scoring: Scoring,
    ) -> Tensor:
        tokens, store = len(queries), self._stores[site.store]
        group, lanes = site.heads // store.heads, _lanes(store)
        tile_heads = min(power_of_two(group), lanes // self._tile_tokens)
        value_lanes = _padded(store.value_size)
        most_parts = max(tokens, min(tokens * _MOST_SPLITS, self._programs * self._tile_tokens))
        parts = queries.new_empty((most_parts, site.heads, store.value_size), dtype=torch.float32)
        weights = parts.new_empty((most_parts, site.heads))
        _launch(
            kernels.attend,
            (self._programs, store.heads * -(-group // tile_heads)),
            *(queries, keys, values, fields.counts, fields.tiles, fields.columns),
            *(fields.numbers, fields.beyond, fields.table, parts, weights, scoring.scale),
            CAP=float(scoring.cap or 0),
            WINDOW=site.window or 0,
            IS_CHUNKED=site.is_chunked,
            KEY_HEADS=store.heads,
            GROUP=group,
            KEY_SIZE=store.key_size,
            VALUE_SIZE=store.value_size,
            KEY_LANES=_padded(store.key_size),
            VALUE_LANES=value_lanes,
            TILE_TOKENS=self._tile_tokens,
            TILE_HEADS=tile_heads,
            BLOCK=lanes,
            # Three products of TF32 come close to float32, and still run on tensor cores.
            PRECISION="tf32x3" if store.dtype == torch.float32 else "tf32",
            **_COMPILER_OPTIONS,
        )
        output = queries.new_empty((tokens, site.heads, store.value_size))
        sinks = weights if scoring.sinks is None else scoring.sinks.contiguous()
        _launch(
            kernels.merge,
            (-(-tokens * site.heads // self._merged_queries),),
            *(parts, weights, fields.counts, sinks, output, tokens * site.heads),
            HAS_SINKS=scoring.sinks is not None,
            HEADS=site.heads,
            VALUE_SIZE=store.value_size,
            VALUE_LANES=value_lanes,
            BLOCK=self._merged_queries,
            **_COMPILER_OPTIONS,
        )
        return output


def _padded(size: int) -> int:
    return max(power_of_two(size), _LEAST_LANES)


def _lanes(store: LayerStore) -> int:
    head_bytes = _padded(max(store.key_size, store.value_size)) * store.dtype.itemsize
    return min(max(_TILE_BYTES // head_bytes, _LEAST_LANES), _MOST_LANES)


def _launch(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    if args[0].is_cuda:
        kernel[grid](*args, **kwargs)
        return
    from hf_hybrid_spec.backends.cuda.interpreter import interpret

    imitation.launch(interpret, kernel, grid, *args, **kwargs)
