"""Loading a compiled library, and checking that it lays out its structures as Python does.

tools/toolchain.py runs this file without the package, so it imports only the standard library.
"""

import ctypes
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent
_SUFFIX = {"darwin": ".dylib", "win32": ".dll"}.get(sys.platform, ".so")


def load(name: str, structs: Mapping[str, Any]) -> ctypes.CDLL:
    """Opens a library, and raises OSError unless it lays out its structures as Python does.

    `structs` are the globals of the module that declares those structures.
    """
    library = open_library(name)
    library.layout.restype = ctypes.c_int64
    for index, (question, expected) in enumerate(layout_of(structs).items()):
        found = library.layout(index)
        if found != expected:
            raise OSError(
                f"In the compiled library {name}, {question} is {found}, but Python expects "
                f"{expected}. Install hf-hybrid-spec again."
            )
    return library


def open_library(name: str) -> ctypes.CDLL:
    """Opens a wheel's library. A clone has the sources instead, and compiles those that changed."""
    if (_HERE.parent / "policy" / "native" / "library.c").exists():
        toolchain = runpy.run_path(str(_HERE.parents[1] / "tools" / "toolchain.py"))
        return ctypes.CDLL(str(toolchain["built"](name)))
    return ctypes.CDLL(str(_HERE / "lib" / f"{name}{_SUFFIX}"))


def layout_of(structs: Mapping[str, Any]) -> dict[str, int]:
    """Expressions in C, each with the value that Python relies on.

    They cover every ctypes structure, and what the module lists in its `LAYOUT`.
    """
    layout = dict(structs.get("LAYOUT", {}))
    for name, kind in structs.items():
        if isinstance(kind, type) and getattr(kind, "_fields_", None):
            layout[f"sizeof({name})"] = ctypes.sizeof(kind)
            for field, *_ in kind._fields_:  # type: ignore[attr-defined]
                layout[f"offsetof({name}, {field})"] = getattr(kind, field).offset
                layout[f"sizeof((({name} *)0)->{field})"] = getattr(kind, field).size
    return layout
