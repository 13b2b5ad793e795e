"""Compiles the package's C code, for any system, with the Clang in the `ziglang` wheel.

Building a wheel uses it, and so does the package itself in a clone. It imports nothing of the
package, since a build has none of the package's dependencies.

The code is freestanding: it may include the compiler's own headers, such as <stdint.h>, and the
headers in its folder, but nothing of the C library. One build therefore serves glibc and musl.
"""

import hashlib
import importlib.util
import os
import platform
import runpy
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "hf_hybrid_spec"
CACHE = ROOT / "build" / "native"
FLAGS = (
    *("-std=gnu11", "-O2", "-shared", "-fPIC", "-ffreestanding", "-fno-math-errno"),
    *("-fno-stack-protector", "-fno-strict-aliasing"),
    "-ffp-contract=on",  # only within an expression, so that inlining cannot change a result
)
RELEASE = ("-s", "-fno-sanitize=all")
# The kernels do these by hand, and leaving them to the compiler doubles its time.
KERNEL_FLAGS = ("-fno-vectorize", "-fno-slp-vectorize", "-fno-unroll-loops")
KERNELS = PACKAGE / "backends" / "cpu" / "kernels"
DTYPES = ("float32", "bfloat16", "float16")
X86 = ("baseline", "x86_64_v3", "x86_64_v4", "x86_64_v4+avx512vnni")
ARM = ("baseline", "baseline+dotprod")


class Target(NamedTuple):
    triple: str  # always named, since Zig may be unable to link against the host's own macOS SDK
    tag: str  # the platform in a wheel's name
    cpus: tuple[str, ...]  # by Zig's names; backends/cpu/kernels/native.py picks among them
    suffix: str = ".so"


TARGETS = {
    "linux-x86_64": Target("x86_64-linux-none", "manylinux2014_x86_64.musllinux_1_1_x86_64", X86),
    "linux-aarch64": Target(
        "aarch64-linux-none", "manylinux2014_aarch64.musllinux_1_1_aarch64", ARM
    ),
    "darwin-arm64": Target("aarch64-macos.11.0", "macosx_11_0_arm64", ARM, ".dylib"),
    "win32-amd64": Target("x86_64-windows-gnu", "win_amd64", X86, ".dll"),
}


def host() -> Target:
    """The target for this system. One that gets no wheel from us builds its own."""
    tag = sysconfig.get_platform().replace("-", "_").replace(".", "_")
    suffix = {"darwin": ".dylib", "win32": ".dll"}.get(sys.platform, ".so")
    machine = platform.machine().lower()
    # An unknown processor gets the narrowest vectors.
    cpus = {"x86_64": X86, "aarch64": ARM, "arm64": ARM}.get(machine, ("baseline",))
    return TARGETS.get(f"{sys.platform}-{machine}", Target("native", tag, cpus, suffix))


def names(target: Target) -> list[str]:
    """The names of all the libraries in a wheel."""
    return ["drafting", *(f"kernels-{dtype}-{cpu}" for dtype in DTYPES for cpu in target.cpus)]


def built(
    name: str,
    target: Target | None = None,
    options: Sequence[str] = RELEASE,
    compiler: Sequence[str] = (),
) -> Path:
    """The library for the sources as they are now. It is compiled unless the cache has it.

    `compiler` is a command that stands in for Zig. It builds for the host, with `FLAGS` alone.
    """
    target = target or host()
    kind, *variant = name.split("-")
    if kind == "drafting":
        folder = PACKAGE / "policy" / "native"
        structs = folder / "structs.py"
        flags = ["-mcpu=baseline"]
    else:
        folder = KERNELS / "csrc"
        structs = KERNELS / "structs.py"
        flags = [f"-D{variant[0].upper()}", f"-mcpu={variant[1]}", *KERNEL_FLAGS]
    flags += ["-target", target.triple, *options]
    # A DLL must be linked against all that it needs, such as the code that probes the stack.
    if target.suffix != ".dll":
        flags.append("-nostdlib")
    unit = _translation_unit(structs)
    sources = [path.read_bytes() for path in sorted(folder.glob("*.[ch]"))]
    digest = hashlib.sha256(repr((unit, sources, FLAGS, flags)).encode()).hexdigest()[:16]
    path = CACHE / digest / f"{name}{target.suffix}"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE, ignore_cleanup_errors=True) as scratch:
        Path(scratch, "unit.c").write_text(unit)
        command = [*(compiler or [_zig(), "cc", *flags]), *FLAGS, f"-I{folder}", "unit.c"]
        caches = {"ZIG_GLOBAL_CACHE_DIR": str(CACHE / "zig"), "ZIG_LOCAL_CACHE_DIR": scratch}
        done = subprocess.run(
            [*command, "-o", path.name],
            cwd=scratch,
            env=os.environ | caches,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            raise OSError(f"The library {name} does not compile:\n{done.stderr}")
        Path(scratch, path.name).replace(path)  # whole or not at all, since processes may race
    return path


def _translation_unit(structs: Path) -> str:
    """A library's source, and a function that answers the questions of `libraries.layout_of`."""
    layout_of = runpy.run_path(str(PACKAGE / "machine" / "libraries.py"))["layout_of"]
    questions = layout_of(runpy.run_path(str(structs)))
    return f"""
#include <stddef.h>
#include "library.c"

int64_t layout(int index) {{
    static const int64_t answers[] = {{{", ".join(questions)}}};
    return index < {len(questions)} ? answers[index] : -1;
}}
"""


def _zig() -> str:
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise OSError("The C code of this clone must be compiled. Run `pip install ziglang`.")
    return str(Path(package.origin).with_name("zig"))
