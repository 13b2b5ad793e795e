"""Builds every library with the address and the undefined-behaviour sanitizers."""

import ctypes

from hf_hybrid_spec.machine import libraries
from tools import toolchain

# Undefined behaviour traps, which needs no runtime. That of addresses is preloaded.
OPTIONS = "-Xclang", "-fsanitize=address", "-fsanitize=undefined", "-fsanitize-trap=undefined"


def open_library(name):
    path = toolchain.built(name, options=OPTIONS)
    assert b"__asan_report" in path.read_bytes()
    return ctypes.CDLL(str(path))


libraries.open_library = open_library
