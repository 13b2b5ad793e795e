"""Texts with the names of a row's columns in braces, as `--template` and `--system` give them."""

import json
import re
from typing import Any

from hf_hybrid_spec.data.tables import column_name

# A name holds no quote or colon, so the braces of an example in JSON stay as they are.
_NAME = r"""[^{}"':\s][^{}"':\n]*"""
_PLACES = re.compile(rf"\{{(?P<kept>\{{{_NAME}\}})\}}|\{{(?P<name>{_NAME})\}}")


def columns_in(template: str | None) -> tuple[str, ...]:
    names = (place["name"] for place in _PLACES.finditer(template or ""))
    return tuple(dict.fromkeys(map(column_name, filter(None, names))))


def fill(template: str, cells: dict[str, Any]) -> str:
    """In one go, so braces in a cell mean nothing. `{{name}}` gives `{name}`."""

    def text_of(place: re.Match[str]) -> str:
        return place["kept"] or cell_text(cells.get(column_name(place["name"]), ""))

    return _PLACES.sub(text_of, template)


def cell_text(cell: Any) -> str:
    if isinstance(cell, dict | list | bool):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return str(cell)
