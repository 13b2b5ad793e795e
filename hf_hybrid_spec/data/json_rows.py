"""The rows of a JSON or JSON Lines file, parsed one at a time.

ijson does not serve here: it reports no line numbers, which are the ids of rows that have none, and
it refuses the NaN that Python's `json` writes.
"""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from hf_hybrid_spec.data.files import CHUNK_BYTES, MAX_ROW_CHARACTERS, at_line
from hf_hybrid_spec.data.lines import MAX_RAW_ROW, row_too_long
from hf_hybrid_spec.data.tables import Row

_NOT_SPACE = re.compile(r"\S")
_NOT_SPACE_OR_COMMA = re.compile(r"[^\s,]")
_DECODER = json.JSONDecoder()


def json_rows(path: Path, pieces: Iterator[str]) -> Iterator[Row]:
    """The values in one array, or values that follow one another on any number of lines."""
    cursor = _Cursor(path, pieces)
    if cursor.skip_to(_NOT_SPACE) == "[":
        cursor.skip_character()
        while cursor.skip_to(_NOT_SPACE_OR_COMMA) != "]":
            yield cursor.take_row(in_array=True)
        cursor.skip_character()
    while cursor.skip_to(_NOT_SPACE):
        yield cursor.take_row(in_array=False)


class _Cursor:
    """A place in a text that arrives in pieces. What lies before it is not kept."""

    def __init__(self, path: Path, pieces: Iterator[str]) -> None:
        self._path = path
        self._pieces = pieces
        self._text = ""
        self._place = 0
        self._line = 1

    def skip_to(self, pattern: re.Pattern[str]) -> str:
        """Move to the next character that matches, and return it. At the end, return ""."""
        while not (match := pattern.search(self._text, self._place)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(match.start())
        return match[0]

    def skip_character(self) -> None:
        self._move_to(self._place + 1)

    def take_row(self, in_array: bool) -> Row:
        """Move past the JSON value that starts here, and return it with its first line."""
        line = self._line
        value, end = self._parse(in_array)
        self._move_to(end)
        return line, value

    def _parse(self, in_array: bool) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._place)
            except (ValueError, RecursionError) as error:
                rest = self._text[self._place :]
                if _is_too_long(rest):
                    if _ran_out(error):
                        raise row_too_long(self._path, self._line) from None
                elif self._read_more():  # the value may only have been cut off by a piece's end
                    continue
                elif in_array and not rest.rstrip().endswith("]"):
                    raise ValueError(
                        f"{self._path}: its JSON array is not closed; is the file cut short?"
                    ) from None
                with at_line(self._path, self._line):
                    raise

    def _move_to(self, place: int) -> None:
        self._line += self._text.count("\n", self._place, place)
        self._place = place

    def _read_more(self) -> bool:
        """Add pieces to the text. Returns whether the file had any left."""
        rest = self._text[self._place :]
        count = 1 + len(rest) // CHUNK_BYTES // 2  # so that a long row takes few attempts
        pieces = list(islice(self._pieces, count))
        self._text = "".join([rest, *pieces])
        self._place = 0
        return bool(pieces)


def _is_too_long(text: str) -> bool:
    # Each of these marks costs an object when it is parsed, so they have a limit too.
    marks = sum(text.count(mark) for mark in ",:[{")
    return len(text) > MAX_RAW_ROW or marks > MAX_ROW_CHARACTERS


def _ran_out(error: Exception) -> bool:
    """Whether the parser reached the end of the text, give or take one escape."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or error.pos >= len(error.doc) - 12
    )
