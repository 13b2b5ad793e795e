"""Compiles a C file with the Clang in the `ziglang` wheel, and caches the library on disk.

The code is freestanding: it may include the compiler's own headers, such as <stdint.h>, and the
headers in its folder, but nothing of the C library.
"""

import ctypes
import functools
import hashlib
import importlib.util
import logging
import os
import platform
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

MAX_COMPILE_SECONDS = 300
_FLAGS = (
    *("-std=gnu11", "-O2", "-s", "-shared", "-fPIC", "-ffreestanding", "-nostdlib"),
    *("-fno-math-errno", "-fno-sanitize=all", "-fno-stack-protector", "-fno-strict-aliasing"),
    "-ffp-contract=on",  # only within an expression, so that inlining cannot change a result
)
logger = logging.getLogger(__name__)


@functools.cache
def load(source: Path, cpu: str = "baseline", flags: tuple[str, ...] = ()) -> ctypes.CDLL | None:
    """The compiled `source`, or None if it cannot be compiled or loaded here.

    `cpu` is a Zig CPU name, such as "x86_64_v3"; the caller must know that this machine runs it.
    """
    flags = (*_FLAGS, f"-mcpu={cpu}", *flags)
    try:
        name = f"{source.stem}-{_fingerprint(source, flags)}"
        if library := _cached(name):
            return library
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            built = _compile(source, flags, Path(scratch))
            with suppress(OSError, RuntimeError):  # a read-only home, or none
                _store(name, built.read_bytes())
            return _cached(name) or ctypes.CDLL(str(built))
    except (OSError, ImportError, ValueError, subprocess.SubprocessError) as error:
        details = getattr(error, "stderr", None) or ""
        logger.warning("%s is not compiled, so a slower path runs: %s %s", source, error, details)
        return None


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hf_hybrid_spec"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _fingerprint(source: Path, flags: tuple[str, ...]) -> str:
    texts = [path.read_bytes() for path in (source, *sorted(source.parent.glob("*.h")))]
    return _digest(repr((texts, flags, sys.platform, platform.machine())).encode())


def _cached(name: str) -> ctypes.CDLL | None:
    with suppress(OSError, RuntimeError):
        for path in cache_folder().glob(f"{name}-*.so"):
            # Loading a truncated library kills the process, so its name carries a checksum.
            if path.stem == f"{name}-{_digest(path.read_bytes())}":
                return ctypes.CDLL(str(path))
    return None


def _store(name: str, content: bytes) -> None:
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        partial = Path(scratch, name)
        partial.write_bytes(content)
        partial.replace(folder / f"{name}-{_digest(content)}.so")


def _compile(source: Path, flags: tuple[str, ...], scratch: Path) -> Path:
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise ImportError("the ziglang package is not installed")
    built = scratch / f"{source.stem}.so"
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(scratch))
    subprocess.run(
        [Path(package.origin).with_name("zig"), "cc", *flags, source.resolve(), "-o", built],
        cwd=scratch,
        env=os.environ | caches,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=MAX_COMPILE_SECONDS,
        check=True,
    )
    return built
