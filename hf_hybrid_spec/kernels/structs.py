"""The structures of csrc/program.h, matrix.h and sequence.h, field for field.

Every field takes eight bytes, so a structure is its fields in order, with no padding.
"""

import ctypes
import struct
from ctypes import c_int64, c_void_p
from enum import IntEnum
from typing import NamedTuple

KEY_TILE = 8  # head sizes, and a store's capacity and first slot, are multiples of it
STEP = 32  # a matmul's input is padded to a multiple of this many columns
LINE = 64  # bytes in a cache line
FLOATS, INT4, TRANSPOSED, SINGLES = range(4)  # the types of matrix
QUANTIZED = range(4, 10)  # and those of other libraries
BNB_4BIT, BNB_4BIT_CPU, BNB_8BIT, QUANTO_INT8, QUANTO_INT4, QUANTO_INT4_CPU = QUANTIZED
IDENTITY, SILU, GELU, SIGMOID = range(4)  # the activations
CHOICE_FLOATS, UPDATE_FLOATS = 5, 4  # the sizes of `Choice` and `Update`
MAX_EXPERTS, MAX_TAPS, MAX_KEY_SIZE = 1024, 8, 256
_MATRIX = "PP5q" + "PP3qPPPd"


class Scheme(NamedTuple):
    scales: int = 0
    shifts: int = 0
    group: int = 0
    block: int = 0
    precision: int = 0
    levels: int = 0
    scale_levels: int = 0
    scale_scales: int = 0
    scale_offset: float = 0.0


class Matrix(NamedTuple):
    """Whoever makes one must keep the memory at its addresses alive."""

    data: int = 0
    bias: int = 0
    type: int = FLOATS
    rows: int = 0
    columns: int = 0
    experts: int = 1
    stride: int = 0
    scheme: Scheme = Scheme()

    @property
    def size(self) -> int:
        return self.experts * self.rows * self.columns

    @property
    def fields(self) -> tuple[float, ...]:
        return *self[:-1], *self.scheme

    def packed(self) -> bytes:
        return struct.pack(_MATRIX, *self.fields)


class Kind(IntEnum):
    """Of an operation. Those before MATMUL work on one token's row at a time."""

    EMBED, SELECT, NORM, PACK, ROPE, STORE, CONVOLVE, GATHER, GATE, SWIGLU, ADD, SCALE = range(12)
    ROUTE, COMBINE, RESCORE, TAP, MATMUL, ATTEND, RECUR, SORT, EXPERTS = range(12, 21)


_SETTINGS = {  # the members of `Op`'s union
    **dict.fromkeys((Kind.EMBED, Kind.ADD, Kind.SCALE), "d"),
    **dict.fromkeys((Kind.NORM, Kind.SWIGLU), "dd"),
    **dict.fromkeys((Kind.GATE, Kind.ROUTE, Kind.TAP), "q"),
    **dict.fromkeys((Kind.PACK, Kind.MATMUL, Kind.EXPERTS), "qq"),
    **dict.fromkeys((Kind.ROPE, Kind.STORE), "qqq"),
    **dict.fromkeys((Kind.CONVOLVE, Kind.GATHER), "qqqq"),
    Kind.ATTEND: "qqqqqqd",
    Kind.RECUR: "qqqqqq",
}
_UNION = max(map(len, _SETTINGS.values()))
OPS = {
    kind: struct.Struct(f"9q{_MATRIX}{own}{8 * (_UNION - len(own))}x")
    for kind, own in (dict.fromkeys(Kind, "") | _SETTINGS).items()
}


class Program(ctypes.Structure):
    _fields_ = (
        ("ops", ctypes.c_char_p),
        ("count", c_int64),
        ("buffer_floats", c_int64),
        ("tap_floats", c_int64),
    )


class Batch(ctypes.Structure):
    _fields_ = (("segments", c_void_p), ("count", c_int64), ("tokens", c_int64))


class Pass(ctypes.Structure):
    _fields_ = (
        ("openmp", c_void_p),
        ("program", c_void_p),
        ("all", Batch),
        ("wanted", Batch),
        ("angles", c_void_p),
        ("angle_floats", c_int64),
        ("threads", c_int64),
        ("logits", c_void_p),
        ("hidden", c_void_p),
        ("workspace", c_void_p),
    )


def shift_of(matrices: list[Matrix], itemsize: int) -> int:
    """The `shift` of an input that these share. Any but their own would read beyond their lines."""
    offset, *others = {matrix.data % LINE for matrix in matrices}
    is_shifted = not (others or matrices[0].columns % STEP or offset % 4)
    return offset // itemsize if is_shifted and matrices[0].type == FLOATS else 0
