"""All that varies from pass to pass, in one array of integers.

A pass is one row of tokens: those of the first piece, then those of the next, and then padding.
The array ends with a table of three parts: the slots of each row, then paths, which are lists of
the pass's tokens, and then the slots of those same tokens. The first path is the whole pass.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hf_hybrid_spec.backends.cuda.slots import SCRATCH
from hf_hybrid_spec.policy.draft import ROOT, Draft

_ALIGNMENT = 4  # integers; Triton would compile a kernel anew for a field that lay otherwise
TILE_FIELDS = 5
_BRANCH_FIELDS, _ROW_FIELDS = 3, 5


class Branch(NamedTuple):
    """The nodes on the way to one leaf that no earlier branch has."""

    path: list[int]  # from the root to the leaf, numbered as in the pass
    fork: int  # the depth of its first own node


class Nodes(NamedTuple):
    """A row's new tokens. Each sees the row's text and its own ancestors."""

    tokens: Sequence[int]
    parents: Sequence[int] | None  # None: they are a chain that the row is sure to keep
    skip: int  # how many of the first need no logits

    @classmethod
    def of_tree(cls, tree: Draft, skip: int) -> "Nodes":
        return cls(tree.tokens, tree.parents, skip)

    def branches(self, origin: int) -> list[Branch]:
        """`origin` is the number of the first node in the pass."""
        if self.parents is None:
            return [Branch(list(range(origin, origin + len(self.tokens))), 0)]
        branches = list[Branch]()
        stems = list[tuple[list[int], int]]()  # each node's path, and how far it leads to that node
        for node, parent in enumerate(self.parents, origin):
            path, depth = ([], 0) if parent == ROOT else stems[parent]
            if parent == ROOT or len(path) > depth:
                path = path[:depth]
                branches.append(Branch(path, depth))
            path.append(node)
            stems.append((path, depth + 1))
        return branches


class RowPiece(NamedTuple):
    nodes: Nodes
    slots: np.ndarray  # of the row's text so far, and then of the nodes
    positions: list[int]  # of the first node, on each axis that the model counts
    addresses: tuple[int, ...] = ()  # for recurrent layers, those of its `Step`

    @property
    def past(self) -> int:
        return len(self.slots) - len(self.nodes.tokens)


class Tiling(NamedTuple):
    """How attention divides a pass. A tile is consecutive tokens of one path, and of one piece."""

    tile_tokens: int  # the most in a tile
    tiles: int  # the most in the pass
    keys: int = 0  # the most that a tile may see, if attention must know that in advance
    parts: int = 0  # the most that a token's keys are summed in, apart from its ancestors


class PassShape(NamedTuple):
    """All that a graph takes for granted about its passes."""

    tokens: int
    logits: int
    axes: int  # of the positions
    tiling: Tiling
    rows: int = 0  # the most pieces, if the model has recurrent layers


class Fields(NamedTuple):
    """Views of the array, on the host or on the device."""

    counts: Any  # the real tokens, the most parts that a tile has, and the length of all paths
    ids: Any
    positions: Any  # [axes, tokens]
    slots: Any  # where each token's keys and values go
    wanted: Any  # the tokens that need logits
    columns: Any  # how many tokens of its own text come before each
    places: Any  # where the table has each token, straight after its ancestors
    depths: Any  # how many ancestors each has
    pieces: Any  # the piece that each is in
    # For each tile: where the table has its first token, how many tokens it has, where the table
    # has its piece's first token, the length of its row's text, and where the table has that text.
    tile_count: Any
    tiles: Any  # along the first path
    branch_tile_count: Any
    branch_tiles: Any  # along the branches
    # The rest is for recurrent layers. A branch has the first three numbers of a tile. A row has
    # five of 64 bits: its piece's addresses, its first token, and its last.
    branch_count: Any
    branches: Any
    rows: Any
    table: Any


@functools.lru_cache(256)
def _sections(shape: PassShape) -> list[slice]:
    tokens = shape.tokens
    sizes = [3, tokens, shape.axes * tokens, tokens, shape.logits, *[tokens] * 4]
    sizes += 1, TILE_FIELDS * shape.tiling.tiles, 1, TILE_FIELDS * tokens
    sizes += 1, _BRANCH_FIELDS * tokens if shape.rows else 0, 2 * _ROW_FIELDS * shape.rows
    sections, start = [], 0
    for size in sizes:
        sections.append(slice(start, start + size))
        start += size + -size % _ALIGNMENT
    return [*sections, slice(start, None)]


def fields_of(array: Any, shape: PassShape) -> Fields:
    return Fields(*[array[section] for section in _sections(shape)])


def count_tiles(pieces: Sequence[RowPiece], tile_tokens: int) -> int:
    return sum(-(-len(piece.nodes.tokens) // tile_tokens) for piece in pieces)


class _Paths:
    """A pass's pieces as lists, which are quicker to build than arrays."""

    def __init__(self, pieces: Sequence[RowPiece], tile_tokens: int) -> None:
        self._tile_tokens = tile_tokens
        self.start = sum(len(piece.slots) for piece in pieces)  # of the paths in the table
        self.tokens = list(range(sum(len(piece.nodes.tokens) for piece in pieces)))
        self.places, self.depths = self.tokens.copy(), self.tokens.copy()
        self.tiles, self.branch_tiles, self.branches = list[int](), list[int](), list[int]()
        origin = text = 0
        for piece in pieces:
            count, row = len(piece.nodes.tokens), (piece.past, text)
            self._cut(self.tiles, self.start + origin, 0, count, row)
            for branch in piece.nodes.branches(origin):
                self._add(branch, row)
            origin += count
            text += len(piece.slots)

    def _add(self, branch: Branch, row: tuple[int, int]) -> None:
        path, fork = branch
        root = self.start + len(self.tokens)
        self.tokens += path
        for depth, token in enumerate(path[fork:], fork):
            self.places[token], self.depths[token] = root + depth, depth
        self._cut(self.branch_tiles, root, fork, len(path), row)
        self.branches += root + fork, len(path) - fork, root

    def _cut(self, tiles: list[int], root: int, begin: int, end: int, row: tuple[int, int]) -> None:
        """Add the tiles of a path's tokens from `begin` to `end`."""
        for first in range(begin, end, self._tile_tokens):
            tiles += root + first, min(self._tile_tokens, end - first), root, *row


def pack(pieces: Sequence[RowPiece], shape: PassShape, parts: int) -> np.ndarray:
    """Padding repeats a token that is run anyway, and belongs to no tile."""
    paths = _Paths(pieces, shape.tiling.tile_tokens)
    size = _sections(shape)[-1].start + paths.start + 2 * len(paths.tokens)
    array = np.zeros(size + -size % _ALIGNMENT, np.int32)
    fields = fields_of(array, shape)
    _write_paths(fields, paths)
    _write_tokens(fields, pieces)
    fields.counts[:] = len(paths.depths), parts, len(paths.tokens)
    tokens = np.array(paths.tokens)
    table = [*(piece.slots for piece in pieces), tokens, fields.slots[tokens]]
    np.concatenate(table, out=fields.table[: paths.start + 2 * len(tokens)], casting="same_kind")
    if shape.rows:
        _write_rows(fields, pieces, paths)
    return array


def _write_paths(fields: Fields, paths: _Paths) -> None:
    fields.places[: len(paths.places)] = paths.places
    fields.depths[: len(paths.depths)] = paths.depths
    fields.tile_count[0] = len(paths.tiles) // TILE_FIELDS
    fields.tiles[: len(paths.tiles)] = paths.tiles
    fields.branch_tile_count[0] = len(paths.branch_tiles) // TILE_FIELDS
    fields.branch_tiles[: len(paths.branch_tiles)] = paths.branch_tiles


def _write_tokens(fields: Fields, pieces: Sequence[RowPiece]) -> None:
    """The depths must have been written."""
    ids, wanted, numbers = list[int](), list[int](), list[int]()
    for number, piece in enumerate(pieces):
        wanted += range(len(ids) + piece.nodes.skip, len(ids) + len(piece.nodes.tokens))
        ids += piece.nodes.tokens
        numbers += [number] * len(piece.nodes.tokens)
    real = slice(len(ids))
    fields.ids[:], fields.slots[:] = ids[0], SCRATCH
    fields.ids[real], fields.pieces[real] = ids, numbers
    fields.wanted[: len(wanted)] = wanted
    fields.slots[real] = np.concatenate([piece.slots[piece.past :] for piece in pieces])
    firsts = np.array([(piece.past, *piece.positions) for piece in pieces])
    counted = firsts[fields.pieces[real]].T + fields.depths[real]
    fields.columns[real] = counted[0]
    fields.positions.reshape(len(counted) - 1, -1)[:, real] = counted[1:]


def _write_rows(fields: Fields, pieces: Sequence[RowPiece], paths: _Paths) -> None:
    fields.branch_count[0] = len(paths.branches) // _BRANCH_FIELDS
    fields.branches[: len(paths.branches)] = paths.branches
    rows, origin = list[int](), 0
    for piece in pieces:
        rows += *piece.addresses, origin, origin + len(piece.nodes.tokens) - 1
        origin += len(piece.nodes.tokens)
    fields.rows.view(np.int64)[: len(rows)] = rows
