"""Reading JSON Lines, with errors that name the file and the line."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

T = TypeVar("T")


def open_file(path: Path, mode: str) -> IO[bytes]:
    """Open a file, through gzip if its name ends in .gz."""
    opener: Any = gzip.open if path.suffix == ".gz" else open
    return opener(path, f"{mode}b")


def _as_text(file: Any) -> IO[str]:
    wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig")


def workload_name(path: Path) -> str:
    """A file is a workload, named as the file is up to its first dot."""
    return path.name.split(".")[0]


def read_rows(path: Path, parse: Callable[[dict[str, Any], int], T]) -> Iterator[T]:
    """`parse(object, line number)` for each line that is not blank."""
    number = rows = 0
    try:
        with open_file(path, "r") as file, _as_text(file) as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    row = json.loads(line)
                    if not isinstance(row, dict):
                        raise ValueError("expected one JSON object a line")
                    rows += 1
                    yield parse(row, number)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {number}: expected one JSON object a line ({error.msg})."
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}, line {number}: {error}.") from None
    if not rows:
        raise ValueError(f"{path} has no rows.")
