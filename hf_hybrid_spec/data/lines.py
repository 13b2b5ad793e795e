"""A text file in pieces or lines of bounded size, whatever its line ending."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from hf_hybrid_spec.data.files import MAX_ROW_CHARACTERS, read_chunks
from hf_hybrid_spec.data.text import decoded

MAX_RAW_ROW = 2**24  # characters as they stand in the file, where an escape takes six
MAX_BLANK_CHARACTERS = 2**22  # in succession: more than a spreadsheet's empty rows take


def row_too_long(path: Path, line: int) -> ValueError:
    return ValueError(
        f"{path}, line {line}: a row may have at most {MAX_ROW_CHARACTERS:,} characters."
    )


def read_pieces(
    path: Path, most_bytes: float, forms: str = "JSON Lines, CSV, .xlsx or .parquet"
) -> Iterator[str]:
    """Its text, with every line ending as a newline."""
    not_text = f"{path} is not a text file; save it as {forms}."
    line, held, blank = 1, "", 0
    try:
        for piece in decoded(read_chunks(path, most_bytes)):
            if "\0" in piece:
                raise ValueError(not_text)
            blank = blank + len(piece) if piece.isspace() else 0
            if blank > MAX_BLANK_CHARACTERS:
                raise ValueError(
                    f"{path} has over {MAX_BLANK_CHARACTERS:,} blank characters in succession."
                )
            text = (whole := held + piece).rstrip("\r")  # a newline may follow
            held = whole[len(text) :]
            text = re.sub(r"\r(?<!\r\r)\r*+\n", "\n", text).replace("\r", "\n")
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        if error.encoding == "utf-8" and b"\0" in error.object:
            raise ValueError(not_text) from None
        line += error.object.count(b"\n", 0, error.start)
        raise ValueError(
            f"{path}, line {line}: this is not Unicode text; save it as UTF-8."
        ) from None


def split_lines(path: Path, pieces: Iterable[str]) -> Iterator[str]:
    """Lines with their newlines."""
    begun: list[str] = []  # the parts of a line whose end is yet to come
    count = 0
    for piece in pieces:
        *lines, rest = piece.split("\n")
        if lines:
            lines[0], begun = "".join([*begun, lines[0]]), []
        begun.append(rest)
        count += len(lines)
        yield from (line + "\n" for line in lines)
        if sum(map(len, begun)) > MAX_RAW_ROW:
            raise row_too_long(path, count + 1)
    yield "".join(begun)
