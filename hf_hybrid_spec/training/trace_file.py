"""Appending to a file of traces, so that a kill loses only what was being written."""

import gzip
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from hf_hybrid_spec.integration.generators import HybridCandidateGenerator, is_driven_directly
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.storage.files import PathLike, append_bytes, write_file
from hf_hybrid_spec.training.files import open_file, reading, workload_name
from hf_hybrid_spec.training.traces import LINE_START, Trace, bounded_lines, parse_traces


class TraceFile:
    """Opens a new file, or checks an existing one and mends its end if a kill tore it."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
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
    lines, torn = [], True
    with reading(path), open_file(path) as file, suppress(EOFError):
        try:
            for line in bounded_lines(path, file):
                lines.append(line)
            torn = False
        except gzip.BadGzipFile:
            if not path.read_bytes().endswith(b"\x1f"):  # cut inside gzip's two-byte signature
                raise
    if lines and not lines[-1].endswith(b"\n"):
        last, torn = lines.pop(), True
        if last.endswith(b"]}") or not LINE_START.startswith(last[: len(LINE_START)]):
            lines.append(last + b"\n")  # whole, or not ours: the parser judges it
    return lines, torn


@contextmanager
def capture_traces(generator: HybridCandidateGenerator, path: PathLike) -> Iterator[None]:
    """Append a trace to `path` for each row that `generator` decodes, in any thread.

    Traces hold the prompts and the outputs. Calls that fall back to plain decoding leave none.
    """
    if not is_driven_directly(generator):
        raise TypeError(
            "`generator` must be a HybridCandidateGenerator that keeps its own `get_candidates` "
            "and `update_candidate_strategy`. For any other, use `hf-hybrid-spec record`."
        )
    file = TraceFile(Path(path))
    numbers, workload = count(len(file.existing) + 1), workload_name(file.path)
    file.existing.clear()
    file.append([])  # a path that cannot be written fails here, not after a call

    def listener(model: str, rows: list[tuple[Request, int]]) -> None:
        try:
            file.append(_trace(str(next(numbers)), workload, model, *row) for row in rows)
        except OSError as error:  # the caller must still get the output
            warnings.warn(f"A trace was not captured: {error}", stacklevel=2)

    generator._settings.listeners.append(listener)
    try:
        yield
    finally:
        generator._settings.listeners.remove(listener)


def _trace(name: str, workload: str, model: str, request: Request, length: int) -> Trace:
    prompt, tops = request.tokens[: request.prompt_length], request.tops[:length]
    output = request.tokens[request.prompt_length :][:length]
    if not all(any(top.values()) for top in tops):  # a broken model's logits may be NaN
        tops = []
    return Trace(
        *(name, workload, model, request.budget, prompt, output),
        top_ids=[list(top) for top in tops],
        top_probs=[[round(p, 5) for p in top.values()] for top in tops],
    )
