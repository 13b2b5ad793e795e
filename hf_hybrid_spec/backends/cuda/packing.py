"""All that varies from pass to pass, in one array of integers.

A pass is one row of tokens: those of the first piece, then those of the next, and then padding.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hf_hybrid_spec.backends.cuda.slots import SCRATCH
from hf_hybrid_spec.policy.draft import Draft

_ALIGNMENT = 4  # integers; Triton would compile a kernel anew for a field that lay otherwise
TILE_FIELDS = 5


class Nodes(NamedTuple):
    """A row's new tokens. Each sees those whose range in depth-first order holds its number."""

    tokens: Sequence[int]
    depths: Sequence[int]
    numbers: Sequence[int]
    beyond: Sequence[int]  # the first number past its subtree
    skip: int  # how many of the first need no logits

    @classmethod
    def of_tree(cls, tree: Draft, skip: int) -> "Nodes":
        return cls(tree.tokens, tree.depths(), *tree.ranges(), skip)

    @classmethod
    def of_chain(cls, tokens: Sequence[int], skip: int) -> "Nodes":
        order = range(len(tokens))
        return cls(tokens, order, order, [len(tokens)] * len(tokens), skip)


class RowPiece(NamedTuple):
    nodes: Nodes
    slots: np.ndarray  # of the row's text so far, and then of the nodes
    positions: list[int]  # of the first node, on each axis that the model counts


class Tiling(NamedTuple):
    """How attention divides a pass. A tile is consecutive tokens of one piece."""

    tile_tokens: int  # the most in a tile
    tiles: int  # the most in the pass
    keys: int = 0  # the most that a tile may see, if attention must know that in advance


class PassShape(NamedTuple):
    """All that a graph takes for granted about its passes."""

    tokens: int
    logits: int
    axes: int  # of the positions
    tiling: Tiling


class Fields(NamedTuple):
    """Views of the array, on the host or on the device."""

    counts: Any  # the real tokens, the real tiles, and the splits of each tile's keys
    ids: Any
    positions: Any  # [axes, tokens]
    slots: Any  # where each token's keys and values go
    wanted: Any  # the tokens that need logits
    columns: Any  # how many tokens of its own text come before each
    numbers: Any
    beyond: Any
    # For each tile: its first token, its tokens, its piece's first token, how many tokens its row
    # had before the pass, and where its piece's slots start in the `table`.
    tiles: Any
    table: Any


@functools.lru_cache(256)
def _sections(shape: PassShape) -> list[slice]:
    tokens, tiles = shape.tokens, shape.tiling.tiles
    sizes = [3, tokens, shape.axes * tokens, tokens, shape.logits, *[tokens] * 3]
    sections, start = [], 0
    for size in *sizes, TILE_FIELDS * tiles:
        sections.append(slice(start, start + size))
        start += size + -size % _ALIGNMENT
    return [*sections, slice(start, None)]


def fields_of(array: Any, shape: PassShape) -> Fields:
    return Fields(*(array[section] for section in _sections(shape)))


def count_tiles(pieces: Sequence[RowPiece], tile_tokens: int) -> int:
    return sum(-(-len(piece.nodes.tokens) // tile_tokens) for piece in pieces)


def pack(pieces: Sequence[RowPiece], shape: PassShape, splits: int) -> np.ndarray:
    """Padding repeats a token that is run anyway, and belongs to no tile."""
    size = _sections(shape)[-1].start + sum(len(piece.slots) for piece in pieces)
    array = np.zeros(size + -size % _ALIGNMENT, np.int32)
    fields = fields_of(array, shape)
    fields.ids[:] = pieces[0].nodes.tokens[0]
    fields.slots[:] = SCRATCH
    positions = fields.positions.reshape(shape.axes, -1)
    tile_tokens = shape.tiling.tile_tokens
    tiles, wanted = list[int](), list[int]()
    origin = table_start = 0
    for nodes, slots, first_positions in pieces:
        end = origin + len(nodes.tokens)
        past = len(slots) - len(nodes.tokens)
        depths = np.array(nodes.depths)
        fields.ids[origin:end] = nodes.tokens
        fields.slots[origin:end] = slots[past:]
        fields.columns[origin:end] = past + depths
        fields.numbers[origin:end] = nodes.numbers
        fields.beyond[origin:end] = nodes.beyond
        fields.table[table_start : table_start + len(slots)] = slots
        for axis, first_position in enumerate(first_positions):
            positions[axis, origin:end] = first_position + depths
        for first in range(origin, end, tile_tokens):
            tiles += first, min(tile_tokens, end - first), origin, past, table_start
        wanted += range(origin + nodes.skip, end)
        origin, table_start = end, table_start + len(slots)
    fields.counts[:] = origin, len(tiles) // TILE_FIELDS, splits
    fields.tiles[: len(tiles)] = tiles
    fields.wanted[: len(wanted)] = wanted
    return array
