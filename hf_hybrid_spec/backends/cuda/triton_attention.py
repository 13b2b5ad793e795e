"""Launching the kernel of kernels/attention.py. Importing this needs Triton."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from hf_hybrid_spec.backends.cuda.attention import Attend, Scoring, power_of_two
from hf_hybrid_spec.backends.cuda.graphs import BUCKETS
from hf_hybrid_spec.backends.cuda.kernels import attention, heads
from hf_hybrid_spec.backends.cuda.kernels.launching import LEAST_LANES, launch
from hf_hybrid_spec.backends.cuda.packing import Fields, PassShape, RowPiece, Tiling
from hf_hybrid_spec.backends.cuda.pool import LayerStore
from hf_hybrid_spec.backends.cuda.survey import Site, Survey

_MOST_LANES = 64  # queries, or keys, that a program takes at a time
# A program's queries take at most this many bytes, and so does a block of keys. With the blocks
# that are loaded ahead, that fits the 99 KB of shared memory which the smallest GPUs allow.
_TILE_BYTES = 2**14
KEYS_OF_A_SPLIT = 256  # fewer are not worth a program of their own
# All of a pass's tokens have about so many parts. More would take longer to write than they save.
_PARTS_OF_A_PASS, _LEAST_PARTS, _MOST_PARTS = 2048, 2, 64
_INTERPRETED_PROGRAMS = 1


class TritonAttention:
    name = "triton"
    store = staticmethod(heads.store)

    def __init__(self, survey: Survey, device: torch.device) -> None:
        self._stores = survey.stores
        self._programs = _INTERPRETED_PROGRAMS  # for each head of keys
        if device.type == "cuda":
            self._programs = torch.cuda.get_device_properties(device).multi_processor_count // 2
        # A tile has as many tokens as fill a program's lanes together with their groups of heads.
        stores = [survey.stores[site.store] for site in survey.sites]
        tokens = (
            _lanes(store) // power_of_two(site.heads // store.heads)
            for site, store in zip(survey.sites, stores, strict=True)
        )
        self._tile_tokens = max(min(tokens), LEAST_LANES)

    def divide(self, pieces: Sequence[RowPiece], tokens: int) -> tuple[Tiling, int]:
        """The count of parts is too high on a long text, whose later splits are larger."""
        longest = max(piece.past for piece in pieces)
        most_parts = min(max(_PARTS_OF_A_PASS // tokens, _LEAST_PARTS), _MOST_PARTS)
        if tokens > BUCKETS[-1] and not longest:  # new prompts need none
            most_parts = 0
        parts = min(-(-longest // KEYS_OF_A_SPLIT), most_parts)
        return Tiling(self._tile_tokens, tokens, parts=most_parts), parts

    def for_pass(self, fields: Fields, shape: PassShape) -> Attend:
        return partial(self._attend, fields, shape.tiling.parts)

    def _attend(
        self,
        fields: Fields,
        most_parts: int,
        site: Site,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scoring: Scoring,
    ) -> Tensor:
        tokens, store = len(queries), self._stores[site.store]
        group, lanes = site.heads // store.heads, _lanes(store)
        tile_heads = min(power_of_two(group), lanes // self._tile_tokens)
        part_rows = max(tokens * most_parts, 1) * site.heads
        parts = queries.new_empty((part_rows, store.value_size), dtype=torch.float32)
        sums = parts.new_empty((part_rows, 2))
        output = queries.new_empty((tokens, site.heads, store.value_size))
        sinks = None if scoring.sinks is None else scoring.sinks.contiguous()
        launches = [(fields.tiles, fields.tile_count, 0)] if most_parts else []
        launches.append((fields.branch_tiles, fields.branch_tile_count, 1))
        for tiles, tile_count, finishes in launches:
            launch(
                attention.attend,
                (self._programs, store.heads * -(-group // tile_heads)),
                *(queries, keys, values, sinks, output, parts, sums, tiles, tile_count),
                *(fields.counts, fields.columns, fields.table),
                *(scoring.scale, tokens, most_parts, finishes),
                CAP=float(scoring.cap or 0),
                WINDOW=site.window or 0,
                IS_CHUNKED=site.is_chunked,
                KEY_HEADS=store.heads,
                GROUP=group,
                KEY_SIZE=store.key_size,
                VALUE_SIZE=store.value_size,
                KEY_LANES=_padded(store.key_size),
                VALUE_LANES=_padded(store.value_size),
                TILE_TOKENS=self._tile_tokens,
                TILE_HEADS=tile_heads,
                BLOCK=lanes,
                SPLIT=KEYS_OF_A_SPLIT,
                # Three products of TF32 come close to float32, and still run on tensor cores.
                PRECISION="tf32x3" if store.dtype == torch.float32 else "tf32",
                num_warps=4,
                num_stages=2,
            )
        return output


def _padded(size: int) -> int:
    return max(power_of_two(size), LEAST_LANES)


def _lanes(store: LayerStore) -> int:
    head_bytes = _padded(max(store.key_size, store.value_size)) * store.dtype.itemsize
    return min(max(_TILE_BYTES // head_bytes, LEAST_LANES), _MOST_LANES)
