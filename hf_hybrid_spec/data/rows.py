"""The rows of a prompt file in any format, each with its line number."""

import re
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path

from hf_hybrid_spec.data.json_rows import json_rows
from hf_hybrid_spec.data.lines import read_pieces, split_lines
from hf_hybrid_spec.data.parquet import parquet_rows
from hf_hybrid_spec.data.tables import Row, delimited_rows
from hf_hybrid_spec.data.workbooks import workbook_rows

_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv")
_REMEDY = "save it as UTF-8, or name its encoding, as in --encoding cp1252"
_FIRST_JSON_KEY = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


def is_table(path: Path) -> bool:
    return _kind(path) in (*_TABLES, ".parquet", ".xlsx")


def _kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(
    path: Path, columns: Collection[str], most_bytes: float, encoding: str | None = None
) -> Iterator[Row]:
    """The file's rows: dicts, or strings if it is plain text.

    A table's header is the row that names one of `columns`.
    """
    if path.suffix.lower() == ".parquet":
        return parquet_rows(path, most_bytes)
    if path.suffix.lower() == ".xlsx":
        return workbook_rows(path, columns)
    pieces = read_pieces(path, most_bytes, encoding=encoding, remedy=_REMEDY)
    opening = next(pieces, "")
    pieces = chain([opening], pieces)
    kind = _kind(path)
    if kind in _TABLES:
        return delimited_rows(path, opening, split_lines(path, pieces), columns)
    if kind in _JSON or _FIRST_JSON_KEY.match(opening):
        return json_rows(path, pieces)
    lines = enumerate(split_lines(path, pieces), 1)
    return ((number, line.strip()) for number, line in lines if line.strip())
