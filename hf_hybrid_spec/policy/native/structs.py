"""The C structs, field for field. The headers say what the fields mean.

The build runs this file without the package, so it imports only the standard library.
"""

from ctypes import Structure, c_bool, c_double, c_float, c_int32, c_int64, c_uint64, c_void_p
from typing import Any

# What other modules assume of the structs that they fill as plain bytes or arrays.
LAYOUT = {"sizeof(Top)": 64, "sizeof(Key)": 12, "sizeof(Entry)": 88, "sizeof(Match)": 12}
LAYOUT |= {"sizeof(Logistic)": 14 * 12 * 8, "offsetof(Top, probabilities)": 32}


def _by_type(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class Struct(Structure):
    def point(self, **arrays: Any) -> None:
        """Set pointer fields to contiguous NumPy arrays, and keep those alive."""
        vars(self).setdefault("arrays", {}).update(arrays)
        for name, array in arrays.items():
            setattr(self, name, array.ctypes.data)


class Index(Struct):
    _fields_ = _by_type((c_void_p, "tokens order scratch"), (c_int32, "start settled sorted size"))


class Recycled(Struct):
    _fields_ = _by_type((c_void_p, "entries buckets"), (c_int32, "capacity mask count"))


class Node(Structure):
    _fields_ = _by_type(
        (c_double, "conditional_probability path_probability drafter_probability hint"),
        (c_uint64, "occurrences"),
        (c_int32, "index parent first_child next_sibling"),
        (c_int32 * 2, "before"),
        (c_int32, "token depth source hinter turn evaluated lookup lookup_depth"),
        (c_float, "logit"),
        (c_bool, "expanded chosen"),
        (c_float * 22, "numbers"),
    )


class Occurrence(Structure):
    _fields_ = _by_type((c_void_p, "following"), (c_int32, "length age"), (c_bool, "own"))


class Tree(Structure):
    _fields_ = _by_type(
        (c_void_p, "recycled own earlier"),
        (c_double, "copy_rate_fast copy_rate_slow hit_rate"),
        (c_int32, "generated max_depth lookups"),
        (Occurrence * 48 * 32, "occurrences"),
    )


class Ranked(Structure):
    _fields_ = _by_type((c_double, "probability"), (c_int32, "node depth"))


class Network(Struct):
    _fields_ = _by_type(
        (c_void_p, "parameters widths values packed places"), (c_int32, "hidden_layers")
    )


class Plan(Struct):
    _fields_ = _by_type(
        (c_void_p, "ranked available taken times reach order scratch"),
        (c_double, "padding tokens time"),
        (c_int32, "rows width"),
        (c_bool, "lockstep"),
    )


class Forest(Struct):
    _fields_ = _by_type(
        (c_void_p, "nodes trees scratch shapes calibration network plan"),
        (c_int64, "vocab_size"),
        (c_int32, "shape_count capacity count scored"),
        (c_bool, "branches"),
    )
