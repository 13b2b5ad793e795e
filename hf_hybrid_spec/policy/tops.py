"""The target's likeliest tokens, in the layout that native code reads."""

import struct
from collections.abc import Iterator, Mapping
from itertools import islice

import numpy as np

from hf_hybrid_spec.policy.draft import ROOT, TopK
from hf_hybrid_spec.policy.native.library import library

TOP = 8
PAD = -2
LAYOUT = struct.Struct(f"{TOP}i{TOP}f")  # tokens, filled up with PAD, then their probabilities
_EMPTY = LAYOUT.pack(*[PAD] * TOP, *[0.0] * TOP)


def pack(top: TopK | None) -> bytes:
    if not top:
        return _EMPTY
    if len(top) == TOP:
        return LAYOUT.pack(*top, *top.values())
    spare = TOP - len(top)
    return LAYOUT.pack(*islice(top, TOP), *[PAD] * spare, *islice(top.values(), TOP), *[0] * spare)


def unpack(data: bytes, offset: int = 0) -> TopK:
    values = LAYOUT.unpack_from(data, offset)
    top = dict(zip(values, values[TOP:], strict=False))
    top.pop(PAD, None)
    return top


def top_tokens(logits: np.ndarray, maxima: np.ndarray, block: int, count: int) -> bytes:
    """The `count` likeliest tokens of each row of `logits` [rows, vocab], packed by `LAYOUT`.

    `maxima` has each row's largest logit in every run of `block` tokens.
    """
    rows, vocab = logits.shape
    assert 0 < count <= TOP and maxima.shape == (rows, -(-vocab // block))
    logits, maxima = np.ascontiguousarray(logits, "f4"), np.ascontiguousarray(maxima, "f4")
    tops = np.empty(rows * LAYOUT.size, np.uint8)
    library().top_tokens(
        logits.ctypes.data, rows, vocab, maxima.ctypes.data, block, count, tops.ctypes.data
    )
    return tops.tobytes()


class PackedTops(Mapping[int, TopK]):
    """The likeliest tokens after each node, from ROOT on.

    They stay packed, as most are only recycled and never become dictionaries.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data

    @classmethod
    def of(cls, tops: Mapping[int, TopK], nodes: int) -> "PackedTops":
        """Pack an entry for ROOT and for each of `nodes` nodes, empty where `tops` has none."""
        if isinstance(tops, PackedTops) and len(tops) == nodes - ROOT:
            return tops
        return cls(b"".join([pack(tops.get(node)) for node in range(ROOT, nodes)]))

    def __len__(self) -> int:
        return len(self.data) // LAYOUT.size

    def __iter__(self) -> Iterator[int]:
        return iter(range(ROOT, ROOT + len(self)))

    def __getitem__(self, node: int) -> TopK:
        offset = (node - ROOT) * LAYOUT.size
        if not 0 <= offset < len(self.data):
            raise KeyError(node)
        return unpack(self.data, offset)
