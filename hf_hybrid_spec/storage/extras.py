"""Importing a library that only one of the package's extras installs."""

import importlib
from typing import Any


def import_extra(module: str, extra: str, purpose: str = "This") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ValueError(
            f"{purpose} needs {module}, which the `{extra}` extra has: "
            f'pip install "hf-hybrid-spec[{extra}]"'
        ) from None
