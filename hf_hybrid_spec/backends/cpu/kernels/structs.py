"""The structures of csrc/program.h, matrix.h and sequence.h, field for field.

Every field takes eight bytes, so a structure is its fields in order, with no padding. The build
runs this file without the package, so it imports only the standard library.
"""

import ctypes
import struct
from collections.abc import Sequence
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
MAX_EXPERTS = 1024
MAX_TAPS = 8
MAX_KEY_SIZE = 256
_MATRIX = "PP5q" + "PP3qPPPd"
_OP_OFFSETS = {"waits": 8, "is_wanted": 16, "out": 24, "in": 40, "side": 56, "matrix": 72}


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
    """Where a matrix lies and how it is stored. Whoever makes one must keep that memory alive."""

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


class OpKind(IntEnum):
    """What an operation does. Those before MATMUL work on one token's row at a time."""

    EMBED, SELECT, NORM, PACK, ROPE, STORE, CONVOLVE, GATHER, GATE, SWIGLU, ADD, SCALE = range(12)
    ROUTE, COMBINE, RESCORE, TAP, MATMUL, ATTEND, RECUR, SORT, EXPERTS = range(12, 21)


# The members of the union in `Op`: each one's format, and the kinds that use it.
_UNION: dict[str, tuple[str, *tuple[OpKind, ...]]] = {
    "scaled": ("d", OpKind.EMBED, OpKind.ADD, OpKind.SCALE),
    "norm": ("dd", OpKind.NORM),
    "matmul": ("qq", OpKind.PACK, OpKind.MATMUL),
    "rope": ("qqq", OpKind.ROPE),
    "store": ("qqq", OpKind.STORE),
    "convolve": ("qqqq", OpKind.CONVOLVE),
    "gather": ("qqqq", OpKind.GATHER),
    "gate": ("q", OpKind.GATE),
    "swiglu": ("dd", OpKind.SWIGLU),
    "route": ("q", OpKind.ROUTE),
    "experts": ("qq", OpKind.EXPERTS),
    "tap": ("q", OpKind.TAP),
    "attend": ("qqqqqqd", OpKind.ATTEND),
    "recur": ("qqqqqq", OpKind.RECUR),
}


def _op_struct(kind: OpKind) -> struct.Struct:
    """Packs an `Op` of this kind, padded to the size of the union's widest member."""
    settings = next((member for member, *kinds in _UNION.values() if kind in kinds), "")
    widest = max(len(member) for member, *_ in _UNION.values())
    return struct.Struct(f"9q{_MATRIX}{settings}{8 * (widest - len(settings))}x")


OPS = {kind: _op_struct(kind) for kind in OpKind}


def _in_order(name: str, fields: Sequence[str], size: int = 8) -> dict[str, int]:
    offsets = {f"offsetof({name}, {field})": size * index for index, field in enumerate(fields)}
    return offsets | {f"sizeof({name})": size * len(fields)}


# For `libraries.load` to check: the constants, and the structures that are not filled by ctypes.
LAYOUT = {
    **{name: value for name, value in globals().items() if type(value) is int and name[0] != "_"},
    **{kind.name: kind.value for kind in OpKind},
    **_in_order("Matrix", [*Matrix._fields[:-1], *(f"scheme.{name}" for name in Scheme._fields)]),
    **_in_order("Segment", ["stores", "nodes", "cached", "fork", "first", "count", "row"]),
    **_in_order("Store", ["slots", "capacity", "first", "states"]),
    **_in_order("Node", ["token", "depth", "enter", "leave"], 4),
    **{f"sizeof(((Op *)0)->{name})": 8 * len(member) for name, (member, *_) in _UNION.items()},
    **{f"offsetof(Op, {name})": offset for name, offset in _OP_OFFSETS.items()},
    "offsetof(Op, scaled)": struct.calcsize(f"9q{_MATRIX}"),
    "sizeof(Op)": OPS[OpKind.MATMUL].size,
}


OPENMP = {  # each field of threads.h's `OpenMP`, and the runtime's name for that function
    "thread_num": "omp_get_thread_num",
    "num_threads": "omp_get_num_threads",
    "parallel": "GOMP_parallel",
    "barrier": "GOMP_barrier",
    "kmp_thread": "__kmpc_global_thread_num",
    "kmp_push_threads": "__kmpc_push_num_threads",
    "kmp_fork": "__kmpc_fork_call",
    "kmp_barrier": "__kmpc_barrier",
}


class OpenMP(ctypes.Structure):
    _fields_ = tuple((name, c_void_p) for name in OPENMP)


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
        ("first", c_int64),
        ("stop", c_int64),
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
    """The `shift` with which to pack an input that these matrices share.

    With any shift but their own, the kernel would read beyond the matrices' cache lines.
    """
    offset, *others = {matrix.data % LINE for matrix in matrices}
    is_shifted = not (others or matrices[0].columns % STEP or offset % 4)
    return offset // itemsize if is_shifted and matrices[0].type == FLOATS else 0
