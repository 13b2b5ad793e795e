r"""A text file in pieces or lines of bounded size, whatever its line ending.

`open()` and `readline()` do not serve here. They take \r\r\n, which Python's `csv` can write on
Windows, for two line endings, and a whole JSON array may be one line.
"""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from hf_hybrid_spec.data.files import MAX_ROW_CHARACTERS, read_chunks

MAX_RAW_ROW = 2**24  # characters as they stand in the file, where an escape takes six
MAX_BLANK_CHARACTERS = 2**22  # in succession: more than a spreadsheet's empty rows take
# This is \r+\n, tried only at the first \r of a run so that a long run takes linear time.
_RETURNS_AND_NEWLINE = re.compile(r"\r(?<!\r\r)\r*+\n")


def row_too_long(path: Path, line: int) -> ValueError:
    return ValueError(
        f"{path}, line {line}: a row may have at most {MAX_ROW_CHARACTERS:,} characters."
    )


def read_pieces(
    path: Path,
    most_bytes: float,
    forms: str = "JSON Lines, CSV, .xlsx or .parquet",
    encoding: str | None = None,
    remedy: str = "save it as UTF-8",
) -> Iterator[str]:
    """The file's text in pieces, with every line ending as a newline.

    If it is not text, the error tells the user to save it as `forms`. If it is in another
    encoding, the error ends with `remedy`.
    """
    not_text = f"{path} is not a text file; save it as {forms}."
    line = 1
    blank = 0
    returns = ""  # those that end a piece wait for the next, where a newline may follow
    try:
        for piece in _decoded(read_chunks(path, most_bytes), encoding):
            if "\0" in piece:
                raise ValueError(not_text)
            blank = blank + len(piece) if piece.isspace() else 0
            if blank > MAX_BLANK_CHARACTERS:
                raise ValueError(
                    f"{path} has over {MAX_BLANK_CHARACTERS:,} blank characters in succession."
                )
            piece = returns + piece
            text = piece.rstrip("\r")
            returns = piece[len(text) :]
            text = _RETURNS_AND_NEWLINE.sub("\n", text).replace("\r", "\n")
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        if error.encoding == "utf-8" and b"\0" in error.object:
            raise ValueError(not_text) from None
        line += error.object.count(b"\n", 0, error.start)
        raise ValueError(
            f"{path}, line {line}: this is not {encoding or 'Unicode'} text; {remedy}."
        ) from None


def _decoded(chunks: Iterator[bytes], encoding: str | None) -> Iterator[str]:
    """By default UTF-8, UTF-16 or UTF-32, which are the encodings that JSON allows."""
    first = next(chunks, b"")
    pieces = codecs.iterdecode(chain([first], chunks), encoding or json.detect_encoding(first))
    yield next(pieces, "").removeprefix("\N{BYTE ORDER MARK}")
    yield from pieces


def split_lines(path: Path, pieces: Iterable[str]) -> Iterator[str]:
    """The lines that `pieces` hold, each with its newline."""
    unfinished = ""  # the start of a line whose end is yet to come
    count = 0
    for piece in pieces:
        *lines, unfinished = (unfinished + piece).split("\n")
        count += len(lines)
        yield from (line + "\n" for line in lines)
        if len(unfinished) > MAX_RAW_ROW:
            raise row_too_long(path, count + 1)
    yield unfinished
