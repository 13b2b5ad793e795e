"""The rows of a JSON, JSON Lines, CSV, TSV or text file, each with its line number."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from hf_hybrid_spec.training.files import at_line
from hf_hybrid_spec.training.text import MAX_ROW, read_pieces, split_lines

_JSON, _TABLES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_DELIMITERS = "\t,;|"
_ONE_COLUMN = "\x1f"  # a delimiter that text does not hold, so that commas need no quotes
_TITLE_ROWS = 20  # the header must come within this many rows
_SPACE, _SPACE_OR_COMMA = re.compile(r"\s*"), re.compile(r"[\s,]*")

Row = tuple[int, Any]


def column_name(text: str) -> str:
    """Names compare without regard to case, and spaces or hyphens stand for underscores."""
    return re.sub(r"[\s-]+", "_", text.strip().casefold())


def read_rows(path: Path, columns: Collection[str], most_bytes: float) -> Iterator[Row]:
    """Dicts, or strings from plain text. A table's header is the row with one of `columns`."""
    pieces = read_pieces(path, most_bytes)
    opening = next(pieces, "")
    pieces = chain([opening], pieces)
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if kind in _TABLES:
        return _table_rows(path, opening, split_lines(path, pieces), columns)
    if kind in _JSON or re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', opening):
        return _json_rows(path, pieces)
    lines = enumerate(split_lines(path, pieces), 1)
    return ((number, line.strip()) for number, line in lines if line.strip())


def _json_rows(path: Path, pieces: Iterator[str]) -> Iterator[Row]:
    """The values in one array, or one after another on any number of lines."""
    decoder, text, place, line = json.JSONDecoder(), "", 0, 1
    in_array: bool | None = None
    while True:
        gap = (_SPACE_OR_COMMA if in_array else _SPACE).match(text, place)
        assert gap is not None
        line, place = line + text.count("\n", place, gap.end()), gap.end()
        bracket = text[place : place + 1]
        if (in_array, bracket) in ((None, "["), (True, "]")):
            in_array, place = not in_array, place + 1
            continue
        try:
            value, end = decoder.raw_decode(text, place)
        except (ValueError, RecursionError):  # perhaps only because the piece ends here
            if len(text) - place <= MAX_ROW and (piece := next(pieces, None)) is not None:
                text, place = text[place:] + piece, 0
                continue
            if (
                in_array
                and len(text) - place <= MAX_ROW
                and not text[place:].rstrip().endswith("]")
            ):
                raise ValueError(
                    f"{path}: its JSON array is not closed; is the file cut short?"
                ) from None
            if place == len(text):
                return
            with at_line(path, line):
                raise
        yield line, value
        line, place, in_array = line + text.count("\n", place, end), end, bool(in_array)


def _table_rows(
    path: Path, opening: str, lines: Iterator[str], columns: Collection[str]
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    start, header, delimiter = _find_header(path, opening, columns)
    if used_twice := [name for name in columns if header.count(name) > 1]:
        raise ValueError(f"{path}, line {start}: two columns are named {used_twice[0]!r}.")
    lines = islice(lines, start, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = start + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ValueError(
                f"{path}, line {line}: a cell's quotes do not pair up ({error})."
            ) from None
        if cells is None:
            return
        if any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(
                f"{path}, line {line}: more cells than columns; quote any cell that holds "
                f"{delimiter!r}."
            )
        row = {name: cell.strip() for name, cell in zip(header, cells, strict=False)}
        if any(row.values()) and any(name != column_name(c[:200]) for name, c in row.items()):
            yield line, {name: cell for name, cell in row.items() if cell}


def _find_header(path: Path, text: str, columns: Collection[str]) -> tuple[int, list[str], str]:
    """The line on which the header ends, its names, and the delimiter that splits it best."""
    found = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text[:100_000]), delimiter=delimiter, skipinitialspace=True)
        for cells in islice(reader, _TITLE_ROWS):
            header = [column_name(cell) for cell in cells]
            if not set(header).isdisjoint(columns):
                found.append((reader.line_num, header, delimiter if header[1:] else _ONE_COLUMN))
    if not found:
        raise ValueError(
            f"{path} has no column named {' or '.join(map(repr, columns))}. Add a header row, or "
            "name the prompts' column with --field."
        )
    # A title may itself be "Prompt", so a row that names more columns wins over an earlier one.
    return min(found, key=lambda each: (sum(map(bool, each[1])) < 2, each[0], -len(each[1])))
