"""Traces: what a model wrote for a prompt, one JSON object a line."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from hf_hybrid_spec.data.files import MAX_BLANK_ROWS, at_line, open_file, reading, workload_name
from hf_hybrid_spec.storage.files import check_version

FORMAT_VERSION = 1
LINE_START = b'{"format_version"'
MAX_LINE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Trace:
    id: str
    workload: str
    model: str  # the Hub id or folder of the model that wrote it; empty if unknown
    max_new_tokens: int
    prompt_ids: list[int]
    output_ids: list[int]
    top_ids: list[list[int]]  # the likeliest tokens at each output position; empty if unknown
    top_probs: list[list[float]]

    def to_line(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}) + "\n"

    def shortened(self, most: int | None) -> "Trace":
        """What would have been recorded with at most `most` new tokens."""
        return replace(
            self,
            max_new_tokens=min(self.max_new_tokens, most or self.max_new_tokens),
            output_ids=self.output_ids[:most],
            top_ids=self.top_ids[:most],
            top_probs=self.top_probs[:most],
        )

    def tops(self) -> list[dict[int, float]]:
        """The likeliest tokens as decoding keeps them: their probabilities sum to one."""
        tops = []
        for ids, probs in zip(self.top_ids, self.top_probs, strict=True):
            total = sum(probs)
            tops.append({token: p / total for token, p in zip(ids, probs, strict=True)})
        return tops


def top_columns(
    tops: list[dict[int, float]], length: int
) -> tuple[list[list[int]], list[list[float]]]:
    """A trace's `top_ids` and `top_probs`, from the likeliest tokens at its `length` positions.

    Both are empty unless those are known at every position, as a model's logits may be NaN.
    """
    if len(tops) < length or not all(tops):
        return [], []
    return [list(top) for top in tops], [[round(p, 5) for p in top.values()] for top in tops]


def read_traces(paths: Iterable[Path]) -> Iterator[Trace]:
    for path in paths:
        trace = None
        with reading(path), open_file(path) as file:
            for trace in parse_traces(path, bounded_lines(path, file)):
                yield trace
        if trace is None:
            raise ValueError(f"{path} has no traces.")


def bounded_lines(path: Path, file: IO[bytes]) -> Iterator[bytes]:
    blank = 0
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE_BYTES + 1), b""), 1):
        if len(line) > MAX_LINE_BYTES:
            raise ValueError(
                f"{path}, line {number}: a trace may take at most {MAX_LINE_BYTES // 2**20} MiB."
            )
        blank = blank + len(line) if line.isspace() else 0
        if blank > MAX_BLANK_ROWS:
            raise ValueError(f"{path} has over {MAX_BLANK_ROWS:,} blank characters in succession.")
        yield line


def parse_traces(path: Path, lines: Iterable[bytes]) -> Iterator[Trace]:
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        with at_line(path, number):
            text = line.decode("utf-8-sig").strip()
            if not text:
                continue
            trace = _parse(workload_name(path), json.loads(text), number)
        yield trace


def _is_ids(ids: object) -> bool:
    return (
        isinstance(ids, list) and bool(ids) and all(type(t) is int and 0 <= t < 2**31 for t in ids)
    )


def _is_top(ids: Any, probs: object) -> bool:
    return (
        _is_ids(ids)
        and isinstance(probs, list)
        and len(probs) == len(ids)
        and all(isinstance(p, int | float) and 0 <= p <= 1 for p in probs)
        and any(probs)
    )


def _parse(workload: str, row: Any, line: int) -> Trace:
    if not isinstance(row, dict):
        raise ValueError("expected one JSON object a line")
    check_version(row.get("format_version", 1), FORMAT_VERSION)
    for key in ("prompt_ids", "output_ids"):
        if not _is_ids(row.get(key)):
            raise ValueError(f'"{key}" must be a list of token ids, as `record` writes it')
    output = row["output_ids"]
    top_ids, top_probs = row.get("top_ids") or [], row.get("top_probs") or []
    if (top_ids or top_probs) and not (
        all(isinstance(tops, list) and len(tops) == len(output) for tops in (top_ids, top_probs))
        and all(map(_is_top, top_ids, top_probs))
    ):
        raise ValueError('"top_ids" and "top_probs" must hold matching lists for each output token')
    budget = row.get("max_new_tokens", len(output))
    if type(budget) is not int or budget < len(output):
        raise ValueError('"max_new_tokens" must be an integer, at least the output\'s length')
    return Trace(
        str(row.get("id", line)),
        str(row.get("workload", workload)),
        str(row.get("model") or ""),
        budget,
        row["prompt_ids"],
        output,
        top_ids,
        top_probs,
    )
