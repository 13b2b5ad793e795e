"""Appending to a file of traces, so that a kill loses only what was being written."""

import gzip
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hf_hybrid_spec.data.files import open_file, reading
from hf_hybrid_spec.data.traces import LINE_START, Trace, bounded_lines, parse_traces
from hf_hybrid_spec.storage.files import append_bytes, write_file


class TraceFile:
    """Opens a new file, or checks an existing one and mends its end if a kill tore it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self.existing: list[Trace] = []
        if path.exists():
            lines, torn = _whole_lines(path)
            self.existing = list(parse_traces(path, lines))
            if torn:
                write_file(path, self._encoded(b"".join(lines)))
        path.parent.mkdir(parents=True, exist_ok=True)

    def append(self, traces: Iterable[Trace]) -> None:
        data = self._encoded("".join(trace.to_line() for trace in traces).encode())
        with self._lock:
            append_bytes(self.path, data)

    def _encoded(self, data: bytes) -> bytes:
        return gzip.compress(data) if self.path.suffix.lower() == ".gz" else data


def _whole_lines(path: Path) -> tuple[list[bytes], bool]:
    """The file's lines without a trace that is cut short, and whether its end needs mending."""
    lines = []
    torn = True  # until the file has been read to its end
    with reading(path), open_file(path) as file, suppress(EOFError):
        try:
            for line in bounded_lines(path, file):
                lines.append(line)
            torn = False
        except gzip.BadGzipFile:
            if not path.read_bytes().endswith(b"\x1f"):  # cut inside gzip's two-byte signature
                raise
    if lines and not lines[-1].endswith(b"\n"):
        torn = True
        last = lines.pop()
        if last.endswith(b"]}") or not LINE_START.startswith(last[: len(LINE_START)]):
            lines.append(last + b"\n")  # whole, or not ours: the parser judges it
    return lines, torn
