"""The rows of an Excel workbook, through openpyxl."""

import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from hf_hybrid_spec.data.files import check_size, reading_as
from hf_hybrid_spec.data.tables import Cells, Header, Row, best_header, headers, named_rows
from hf_hybrid_spec.storage.extras import import_extra

MAX_WORKBOOK_BYTES = 256 * 2**20  # unpacked; openpyxl holds all of its text at once


def workbook_rows(path: Path, columns: Collection[str]) -> Iterator[Row]:
    """The rows of the one visible sheet that has one of `columns`."""
    load = import_extra("openpyxl", "xlsx", f"Reading {path}").load_workbook
    with reading_as(path, "an Excel workbook"), zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    check_size(path, size, MAX_WORKBOOK_BYTES)
    with reading_as(path, "an Excel workbook"):
        results = load(path, read_only=True, data_only=True)  # a formula's cell holds its result
        typed = load(path, read_only=True, data_only=False)  # here it holds the formula
    with closing(results), closing(typed):
        names = [sheet.title for sheet in results.worksheets if sheet.sheet_state == "visible"]
        found: list[Header] = []
        for name in names:
            found += headers(_cells(path, results[name], typed[name]), columns, name)
        sheets = sorted({header.source for header in found})
        if len(sheets) > 1:
            raise ValueError(f"{path} has prompts on the sheets {sheets}; save each as a file.")
        start, header, name = best_header(path, found, columns)
        rows = _cells(path, results[name], typed[name])
        yield from named_rows(path, header, (row for row in rows if row[0] > start))


def _cells(path: Path, results: Any, typed: Any) -> Iterator[Cells]:
    for sheet in results, typed:
        sheet.reset_dimensions()  # some writers state too few rows
    with reading_as(path, "an Excel workbook"):
        for line, pair in enumerate(zip(results.rows, typed.values, strict=True), 1):
            yield line, list(map(_text, *pair))


def _text(cell: Any, typed: Any) -> str:
    # Programs store text that starts with = as a formula that has no result. It stays text.
    value = typed if cell.value is None and cell.data_type == "n" else cell.value
    return "" if value is None else str(value).replace("_x000D_\n", "\n").replace("\r\n", "\n")
