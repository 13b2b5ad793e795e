"""Rows of cells under a header, and CSV and TSV files as such rows."""

import csv
import io
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from hf_hybrid_spec.data.files import MAX_BLANK_ROWS, MAX_ROW_CHARACTERS
from hf_hybrid_spec.data.lines import row_too_long

MAX_TITLE_ROWS = 20  # the header must come within this many rows
MAX_TABLE_ROW = 2 * MAX_ROW_CHARACTERS  # as it stands in the file, where a quote takes two
_DELIMITERS = "\t,;|"
_ONE_COLUMN = "\x1f"  # a delimiter that text does not hold, so that commas need no quotes

Row = tuple[int, Any]
Cells = tuple[int, list[str]]  # with their line


class Header(NamedTuple):
    last_line: int
    names: list[str]
    source: str  # its delimiter or its sheet


def column_name(text: str) -> str:
    """The form in which names compare: in lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", text.strip().casefold())


def headers(rows: Iterable[Cells], columns: Collection[str], source: str) -> Iterator[Header]:
    """Those of the first rows that name one of `columns`."""
    for line, cells in islice(rows, MAX_TITLE_ROWS):
        names = [column_name(cell) for cell in cells]
        if not set(names).isdisjoint(columns):
            yield Header(line, names, source)


def best_header(path: Path, found: list[Header], columns: Collection[str]) -> Header:
    if not found:
        raise ValueError(
            f"{path} has no column named {' or '.join(map(repr, columns))}. Check the spelling, "
            "add a header row, or name the prompts' column with --field."
        )
    # A title may itself be "Prompt", so a row that names several columns wins over an earlier one.
    wide = [header for header in found if sum(map(bool, header.names)) > 1]
    best = min(wide or found, key=lambda header: (header.last_line, -len(header.names)))
    if used_twice := [name for name in columns if best.names.count(name) > 1]:
        raise ValueError(f"{path}, line {best.last_line}: two columns are named {used_twice[0]!r}.")
    return best


def named_rows(path: Path, header: list[str], rows: Iterable[Cells]) -> Iterator[Row]:
    """Each row as a dict from the names in `header` to its cells.

    Empty cells, empty rows and repeats of the header are left out. Labels lose their padding.
    """
    blank = 0
    for line, cells in rows:
        if not "".join(cells).strip():
            blank += 1
            if blank > MAX_BLANK_ROWS:
                raise ValueError(f"{path} has over {MAX_BLANK_ROWS:,} empty rows in succession.")
            continue
        blank = 0
        row = dict(zip(header, cells, strict=False))
        row |= {name: row[name].strip() for name in row if name.endswith(("id", "workload"))}
        repeats_header = all(name == column_name(cell[:200]) for name, cell in row.items())
        if not repeats_header:
            yield line, {name: cell for name, cell in row.items() if cell.strip()}


def delimited_rows(
    path: Path, opening: str, lines: Iterator[str], columns: Collection[str]
) -> Iterator[Row]:
    """The rows of a CSV or TSV file. Its header and delimiter are sought in its `opening` text."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TABLE_ROW))
    found: list[Header] = []
    for delimiter in _DELIMITERS:
        sample = io.StringIO(opening[:100_000])
        reader = csv.reader(sample, delimiter=delimiter, skipinitialspace=True)
        found += headers(((reader.line_num, cells) for cells in reader), columns, delimiter)
    start, header, delimiter = best_header(path, found, columns)
    rows = _cells(path, islice(lines, start, None), start + 1, delimiter, len(header))
    return named_rows(path, header, rows)


def _cells(
    path: Path, lines: Iterator[str], line: int, delimiter: str, width: int
) -> Iterator[Cells]:
    raw: list[str] = []  # the lines of the row that is being read
    size = 0  # of those lines, in characters
    if width == 1:
        delimiter = _ONE_COLUMN

    def noted(text: str) -> str:
        nonlocal size
        size += len(text)
        if size > MAX_TABLE_ROW:
            raise row_too_long(path, line)
        raw.append(text)
        return text

    reader = csv.reader(map(noted, lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if "".join(cells[width:]).strip():
                raise ValueError(
                    f"{path}, line {line}: more cells than columns; quote any cell that holds "
                    f"{delimiter!r}."
                )
            if len(raw) > 1:
                _check_not_merged(path, line, raw, cells, delimiter)
            yield line, [_unpadded(cell, raw) for cell in cells[:width]]
            line += len(raw)
            size = 0
            raw.clear()
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {line}: a cell's quotes do not pair up ({error})."
        ) from None


def _unpadded(cell: str, raw: list[str]) -> str:
    """The cell without its outer space, unless it is quoted in `raw`: then that is text."""
    bare = cell.strip()
    if bare == cell:
        return cell
    quoted = '"' + cell.replace('"', '""') + '"'
    return cell if quoted in "".join(raw) else bare


def _check_not_merged(
    path: Path, line: int, raw: list[str], cells: list[str], delimiter: str
) -> None:
    """Refuse, or warn of, a row of several lines that may really be several rows.

    Many TSV writers do not quote, so two quotes that are text can look like one long cell.
    """
    if delimiter == _ONE_COLUMN and ".tsv" in path.name.lower():
        warnings.warn(f"{path}: lines between two quotes are read as one cell.", stacklevel=1)
    if (
        delimiter == "\t"
        and any("\t" in cell and "\n" in cell for cell in cells)
        and all("\t" in text and text[0] != "\t" for text in raw if text.strip())
    ):
        raise ValueError(
            f"{path}, line {line}: quotes join this line and the next {len(raw) - 1} into one row, "
            "yet each looks like a row of its own. Save the file as CSV or JSON Lines."
        )
