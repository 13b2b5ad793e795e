"""Opening input files, with errors that name the file and the line."""

import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any


def open_file(path: Path) -> IO[bytes]:
    """Open a file, through gzip if its name ends in .gz."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rb")


def workload_name(path: Path) -> str:
    """A file is a workload, named as the file is up to its first dot."""
    return path.name.split(".")[0]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}") from None


@contextmanager
def at_line(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {number}: not valid JSON ({error.msg}).") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}, line {number}: {error}.") from None
