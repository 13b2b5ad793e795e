"""Opening input files, with errors that name the file and the line."""

import gzip
import json
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

CHUNK_BYTES = 2**19
MAX_ROW_CHARACTERS = 2_000_000  # more than most contexts hold, and slow to tokenize
MAX_BLANK_ROWS = 2**20  # in succession: as many as a spreadsheet has


def open_file(path: Path) -> IO[bytes]:
    """Open a file, through gzip if its name ends in .gz."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name a file.")
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rb")


def read_chunks(path: Path, most_bytes: float) -> Iterator[bytes]:
    """The file's bytes in chunks. It is refused if it holds more than `most_bytes`, unpacked."""
    with reading(path), open_file(path) as file:
        # A file is measured before any row is parsed. A pipe can only be counted as it is read.
        if path.is_file() and most_bytes < math.inf:
            reached = file.seek(int(most_bytes))
            check_size(path, reached + len(file.read(1)), most_bytes)
            file.seek(0)
        size = 0
        while chunk := file.read(CHUNK_BYTES):
            size += len(chunk)
            check_size(path, size, most_bytes)
            yield chunk


def check_size(path: Path, size: float, most_bytes: float) -> None:
    if size > most_bytes:
        raise ValueError(f"{path} holds more than {most_bytes / 2**20:.0f} MiB; split it.")


def workload_name(path: Path) -> str:
    """A file is a workload, named as the file is up to its first dot."""
    return path.name.split(".")[0]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the errors of a damaged gzip file into a ValueError that names it."""
    try:
        yield
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}") from None


@contextmanager
def reading_as(path: Path, kind: str) -> Iterator[None]:
    """Turn any error into a ValueError that says the file cannot be read as `kind`."""
    try:
        yield
    except Exception as error:  # a parser's errors share no base class
        raise ValueError(f"{path} cannot be read as {kind}: {error}") from None


@contextmanager
def at_line(path: Path, number: int) -> Iterator[None]:
    """Put the file and the line before the message of an error in a row."""
    try:
        yield
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {number}: not valid JSON ({error.msg}).") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}, line {number}: {error}.") from None
