"""Traces: what a model wrote for a prompt, one JSON object a line."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from hf_hybrid_spec.training.files import read_rows, workload_name

FORMAT_VERSION = 1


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
        return [
            {token: p / total for token, p in zip(ids, probs, strict=True)}
            for ids, probs, total in zip(
                self.top_ids, self.top_probs, map(sum, self.top_probs), strict=True
            )
        ]


def read_traces(paths: Iterable[Path]) -> Iterator[Trace]:
    for path in paths:
        yield from read_rows(path, partial(_parse, workload_name(path)))


def _parse(workload: str, row: dict[str, Any], line: int) -> Trace:
    if row.get("format_version", 1) != FORMAT_VERSION:
        raise ValueError(
            f"trace format {row['format_version']!r} is not one this release reads; "
            "upgrade hf-hybrid-spec"
        )
    for key in ("prompt_ids", "output_ids"):
        ids = row.get(key)
        if not (isinstance(ids, list) and ids and all(type(t) is int and t >= 0 for t in ids)):
            raise ValueError(f'"{key}" must be a non-empty list of token ids')
    output = row["output_ids"]
    top_ids, top_probs = row.get("top_ids") or [], row.get("top_probs") or []
    if len(top_ids) != len(top_probs) or len(top_ids) not in (0, len(output)):
        raise ValueError('"top_ids" and "top_probs" must have one entry for each output token')
    return Trace(
        str(row.get("id", line)),
        row.get("workload", workload),
        row.get("model", ""),
        row.get("max_new_tokens", len(output)),
        row["prompt_ids"],
        output,
        top_ids,
        top_probs,
    )
