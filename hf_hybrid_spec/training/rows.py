"""The rows of a JSON, JSON Lines, CSV, TSV or text file, each with its line number."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from hf_hybrid_spec.training.files import at_line, open_file, reading

MOST_BYTES = 256 * 2**20  # a file is read whole
_JSON, _TABLES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_DELIMITERS = "\t,;|"
_ONE_COLUMN = "\x1f"  # a delimiter that text does not hold, so that commas need no quotes
_TITLE_ROWS = 20  # the header must come within this many rows
_SPACE, _SPACE_OR_COMMA = re.compile(r"\s*"), re.compile(r"[\s,]*")

Row = tuple[int, Any]


def column_name(text: str) -> str:
    """Names compare without regard to case, and spaces or hyphens stand for underscores."""
    return re.sub(r"[\s-]+", "_", text.strip().casefold())


def read_rows(path: Path, columns: Collection[str]) -> Iterator[Row]:
    """Dicts, or strings from plain text. A table's header is the row with one of `columns`."""
    text = _read_text(path)
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if kind in _TABLES:
        return _table_rows(path, text, columns)
    if kind in _JSON or re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', text):
        return _json_rows(path, text)
    return ((n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip())


def _read_text(path: Path) -> str:
    data = b""
    if (size := path.stat().st_size) <= MOST_BYTES:
        with reading(path), open_file(path) as file:
            size = len(data := file.read(MOST_BYTES + 1))
    if size > MOST_BYTES:
        raise ValueError(f"{path} holds more than {MOST_BYTES // 2**20} MiB; split it.")
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8, -16 or -32, with or without a BOM
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: this is not Unicode text; save it as UTF-8."
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} is not a text file; save it as JSON Lines, CSV or plain text.")
    return re.sub(r"\r+\n?", lambda end: "\n" * (end[0][-1] == "\n" or len(end[0])), text)


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    """The values in one array, or one after another on any number of lines."""
    end = len(text.rstrip())
    place, gap = len(text) - len(text.lstrip()), _SPACE
    if text.startswith("[", place):
        if text[end - 1] != "]":
            raise ValueError(f"{path}: its JSON array is not closed; is the file cut short?")
        place, end, gap = place + 1, end - 1, _SPACE_OR_COMMA
    decoder, line, counted = json.JSONDecoder(), 1, 0
    while (skipped := gap.match(text, place)) and (start := skipped.end()) < end:
        line, counted = line + text.count("\n", counted, start), start
        with at_line(path, line):
            value, place = decoder.raw_decode(text, start)
        yield line, value


def _table_rows(path: Path, text: str, columns: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_BYTES))
    start, header, delimiter = _find_header(path, text, columns)
    if used_twice := [name for name in columns if header.count(name) > 1]:
        raise ValueError(f"{path}, line {start}: two columns are named {used_twice[0]!r}.")
    lines = islice(io.StringIO(text), start, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = start + reader.line_num + 1
        with at_line(path, line):
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise ValueError(f"a cell's quotes do not pair up ({error})") from None
            if cells is None:
                return
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(
                    f"more cells than columns; quote any cell that holds {delimiter!r}"
                )
        row = {name: cell.strip() for name, cell in zip(header, cells, strict=False)}
        if any(row.values()) and any(name != column_name(cell) for name, cell in row.items()):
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
