"""Runs the Arm libraries of our Linux wheel under qemu-user, while Python runs on x86-64.

Each call goes to guest.c in the emulator. When that touches an address, it asks for the page and
maps it at the same place, so pointers mean the same on both sides. It then sends back the pages
that it changed. Calls run on one thread.
"""

import ctypes
import functools
import struct
import subprocess
import sys
import threading

import numpy as np
import pytest

from hf_hybrid_spec.backends.cpu.kernels import native, structs
from hf_hybrid_spec.machine import libraries
from hf_hybrid_spec.policy.native import library as drafting
from tests.backends.cpu.kernels import machine
from tools import toolchain

TARGET, PAGE, SYSROOT = toolchain.TARGETS["linux-aarch64"], 4096, "/usr/aarch64-linux-gnu"
NEEDS_PAGE, CHANGED_PAGE, RETURNED = range(3)
_ON_THREADS = ("linear", "round_to_int4", "keep_updates")  # their second argument is the threads
calls = 0


@functools.cache
def guest():
    path, source = toolchain.CACHE / "guest", toolchain.ROOT / "tests" / "native" / "guest.c"
    command = [sys.executable, "-m", "ziglang", "cc", "-O2", "-w", "-target", "aarch64-linux-gnu"]
    subprocess.run([*command, source, "-o", path], check=True)
    return path


class Library:
    def __init__(self, name):
        # Without randomization its own memory lies at the top, and out of the way of ours.
        emulator = ["setarch", "-R", "qemu-aarch64", "-cpu", "max", "-L", SYSROOT]
        command = [*emulator, guest(), toolchain.built(name, TARGET)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.lock = threading.Lock()

    def __getattr__(self, name):
        return vars(self).setdefault(name, Function(self, name))

    def send(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def call(self, name, words, real):
        global calls
        calls, lent, answers = calls + 1, {}, self.process.stdout
        self.send(struct.pack("32s8qd", name.encode(), *[*words, *[0] * 8][:8], real))
        while True:
            kind, value = struct.unpack("2q", answers.read(16))
            if kind == RETURNED:
                return value
            if kind == NEEDS_PAGE:
                self.send(lent.setdefault(value, ctypes.string_at(value, PAGE)))
            else:  # only the bytes that it changed, since Python's own objects share pages
                new = np.frombuffer(answers.read(PAGE), np.uint8)
                ours = np.frombuffer((ctypes.c_char * PAGE).from_address(value), np.uint8)
                changed = np.flatnonzero(new != np.frombuffer(lent[value], np.uint8))
                ours[changed] = new[changed]


class Function:
    def __init__(self, library, name, restype=None):
        self.library, self.name, self.restype = library, name, restype

    def __call__(self, *arguments):
        reals = [argument for argument in arguments if isinstance(argument, float)]
        words = [word_of(argument) for argument in arguments if not isinstance(argument, float)]
        if self.name in _ON_THREADS:
            words[1] = 1
        elif self.name in ("forward", "workspace_floats"):
            structs.Pass.from_address(words[0]).threads = 1
        with self.library.lock:
            result = self.library.call(self.name, words, sum(reals))
        return self.restype and self.restype.from_buffer_copy(struct.pack("q", result)).value


def word_of(value):
    if isinstance(value, int | np.integer | None):
        return int(value or 0)
    return ctypes.cast(value, ctypes.c_void_p).value


def typed_function(restype, *argtypes):
    def bind(where):
        function = Function(where[1], where[0], restype)
        return lambda *given: function(
            *(float(v) if t is ctypes.c_double else v for t, v in zip(argtypes, given, strict=True))
        )

    return bind


libraries.open_library = Library
drafting.PYFUNCTYPE = typed_function
native.host_cpu = lambda: "baseline+dotprod"
machine.RUNNABLE[:] = TARGET.cpus


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"{calls} calls ran on the emulated Arm processor.")


def pytest_sessionfinish(session):
    session.exitstatus = session.exitstatus if calls else pytest.ExitCode.TESTS_FAILED
