"""The rows of a prompt file in any format, each with its line number."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path

from hf_hybrid_spec.data.files import CHUNK_BYTES, MAX_ROW_CHARACTERS, at_line
from hf_hybrid_spec.data.lines import MAX_RAW_ROW, read_pieces, row_too_long, split_lines
from hf_hybrid_spec.data.parquet import parquet_rows
from hf_hybrid_spec.data.tables import Row, delimited_rows
from hf_hybrid_spec.data.workbooks import workbook_rows

_JSON, _TABLES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_SPACE, _SPACE_OR_COMMA = re.compile(r"\s*"), re.compile(r"[\s,]*")


def is_table(path: Path) -> bool:
    return _kind(path) in (*_TABLES, ".parquet", ".xlsx")


def _kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: Path, columns: Collection[str], most_bytes: float) -> Iterator[Row]:
    """Dicts, or strings from plain text. A table's header is the row with one of `columns`."""
    if path.suffix.lower() == ".parquet":
        return parquet_rows(path, most_bytes)
    if path.suffix.lower() == ".xlsx":
        return workbook_rows(path, columns)
    pieces = read_pieces(path, most_bytes)
    opening = next(pieces, "")
    pieces = chain([opening], pieces)
    kind = _kind(path)
    if kind in _TABLES:
        return delimited_rows(path, opening, split_lines(path, pieces), columns)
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
        except (ValueError, RecursionError) as error:  # perhaps only because the piece ends here
            too_long = _is_too_long(text, place)
            if too_long and _ran_out(error):
                raise row_too_long(path, line) from None
            wanted = 1 + (len(text) - place) // CHUNK_BYTES // 2  # a long row takes few attempts
            if not too_long and (more := list(islice(pieces, wanted))):
                text, place = "".join([text[place:], *more]), 0
                continue
            if in_array and not too_long and not text[place:].rstrip().endswith("]"):
                raise ValueError(
                    f"{path}: its JSON array is not closed; is the file cut short?"
                ) from None
            if place == len(text):
                return
            with at_line(path, line):
                raise
        yield line, value
        line, place, in_array = line + text.count("\n", place, end), end, bool(in_array)


def _is_too_long(text: str, start: int) -> bool:
    """Each of these marks costs an object when it is parsed, so they are counted too."""
    marks = sum(text.count(mark, start) for mark in ",:[{")
    return len(text) - start > MAX_RAW_ROW or marks > MAX_ROW_CHARACTERS


def _ran_out(error: Exception) -> bool:
    """Whether the parser reached the end of the text, give or take one escape."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or error.pos >= len(error.doc) - 12
    )
