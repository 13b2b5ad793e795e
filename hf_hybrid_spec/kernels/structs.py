"""The structures of model.h, attention.h and matmul.h, field for field.

Every field takes eight bytes, so a structure is its fields in order, with no padding.
"""

import ctypes
import struct
from ctypes import c_int64, c_void_p

_LINEAR, _NORM = "PPqq", "Pd"
LAYER = struct.Struct(7 * _LINEAR + 6 * _NORM + "dqqq")
MODEL = struct.Struct("P" + 2 * _LINEAR + _NORM + "6qdd")
KEY_TILE = 8


class Batch(ctypes.Structure):
    _fields_ = (("segments", c_void_p), ("count", c_int64), ("tokens", c_int64))


class Pass(ctypes.Structure):
    _fields_ = (
        ("openmp", c_void_p),
        ("model", c_void_p),
        ("all", Batch),
        ("wanted", Batch),
        ("angles", c_void_p),
        ("taps", c_void_p),
        ("tap_count", c_int64),
        ("threads", c_int64),
        ("logits", c_void_p),
        ("hidden", c_void_p),
        ("workspace", c_void_p),
    )
