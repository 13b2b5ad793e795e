"""A text file as people save it, in pieces: any Unicode encoding or line ending, or gzipped."""

import codecs
import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from hf_hybrid_spec.training.files import open_file, reading

PIECE_BYTES = 2**19
MAX_ROW = 2**24  # characters as they stand in the file, where an escape takes six


def read_pieces(path: Path, most_bytes: float) -> Iterator[str]:
    """Its text, with every line ending as a newline."""
    too_large = f"{path} holds more than {most_bytes / 2**20:.0f} MiB; split it."
    with reading(path), open_file(path) as file:
        if path.is_file() and most_bytes < math.inf:  # before any row is parsed; a pipe is counted
            file.seek(int(most_bytes))
            if file.read(1):
                raise ValueError(too_large)
            file.seek(0)
        data, size, line, held = file.read(PIECE_BYTES), 0, 1, ""
        decoder = codecs.getincrementaldecoder(json.detect_encoding(data))()
        while data:
            if (size := size + len(data)) > most_bytes:
                raise ValueError(too_large)
            following = file.read(PIECE_BYTES)
            try:
                text = held + decoder.decode(data, final=not following)
            except UnicodeDecodeError as error:
                line += data.count(b"\n", 0, error.start)
                raise ValueError(
                    f"{path}, line {line}: this is not Unicode text; save it as UTF-8."
                ) from None
            if "\0" in text:
                raise ValueError(
                    f"{path} is not a text file; save it as JSON Lines, CSV or plain text."
                )
            cut = len(text.rstrip("\r")) if following else len(text)  # a newline may follow
            text, held, data = re.sub(r"\r+\n?", _newlines, text[:cut]), text[cut:], following
            line += text.count("\n")
            yield text


def _newlines(ending: re.Match[str]) -> str:
    return "\n" if ending[0].endswith("\n") else "\n" * len(ending[0])


def split_lines(path: Path, pieces: Iterable[str]) -> Iterator[str]:
    """Lines with their newlines."""
    rest, count = "", 0
    for piece in pieces:
        *lines, rest = (rest + piece).split("\n")
        count += len(lines)
        yield from (line + "\n" for line in lines)
        if len(rest) > MAX_ROW:
            raise ValueError(f"{path}, line {count + 1}: it has over {MAX_ROW:,} characters.")
    yield rest
