"""Measurements boiled down to ratios over plain decoding, by workload and method."""

from dataclasses import dataclass
from statistics import geometric_mean, mean

from hf_hybrid_spec.bench.methods import DEFAULT, NO_DRAFT, PLAIN
from hf_hybrid_spec.bench.results import Measurement
from hf_hybrid_spec.bench.timing import first_difference

ALL = "all"
_LOOP = 24  # an output loops if it has already written this many of its last tokens


@dataclass(frozen=True)
class Row:
    workload: str
    method: str
    decode: float | None  # speed without the first pass, over plain decoding's
    spread: tuple[float, float] | None  # the least and most of that over the cases
    whole: float | None  # speed of the whole call, over plain decoding's
    tokens_per_second: float | None
    first_seconds: float | None
    tokens_per_pass: float
    drafted: int
    peak_bytes: int | None
    outputs: int
    compared: int  # outputs that should equal plain decoding's
    equal: int
    tokens_compared: int  # up to each first difference
    widest_tie: float | None
    looping: int
    runners: list[str]
    advice: list[str]


def summarize(measurements: list[Measurement], methods: list[str]) -> list[Row]:
    """A row for each workload and method, and rows for ALL if there are several workloads.

    Speeds are geometric means over cases. Each workload weighs the same in the rows of ALL.
    """
    plain = {m.case: m for m in measurements if m.method == PLAIN}
    workloads = list(dict.fromkeys(m.workload for m in plain.values()))
    if len(workloads) > 1:
        workloads.append(ALL)
    rows = []
    for workload in workloads:
        for method in methods:
            chosen = [
                m for m in measurements if m.method == method and workload in (m.workload, ALL)
            ]
            if chosen:
                rows.append(_row(workload, [(m, plain[m.case]) for m in chosen]))
    return rows


def explain(rows: list[Row]) -> list[str]:
    """Where the default generator's gain comes from, and what held it back."""
    last = {row.method: row for row in rows if row.workload == rows[-1].workload}
    if (ours := last.get(DEFAULT)) is None:
        return []
    lines = [f"Advice: {line}" for line in ours.advice]
    alone = last.get(NO_DRAFT)
    if alone and alone.whole and ours.whole:
        cause = "our CPU decoder" if alone.runners == ["fused"] else "our decoding loop"
        lines.append(
            f"The default generator runs at {ours.whole:.2f}x plain: {cause} gives "
            f"{alone.whole:.2f}x without any draft, and drafting multiplies that by "
            f"{ours.whole / alone.whole:.2f}."
        )
    return lines


def _row(workload: str, pairs: list[tuple[Measurement, Measurement]]) -> Row:
    """Sum up one method. Each pair is its measurement of a case, and plain decoding's."""
    measured = [m for m, _ in pairs]
    decoding = [(m, p) for m, p in pairs if m.decoded > 0 and p.decoded > 0]
    decode = [(m, _decode_speed(m) / _decode_speed(p)) for m, p in decoding]
    whole = [(m, whole_speed(m) / whole_speed(p)) for m, p in pairs if m.first_seconds]
    ratios = [ratio for _, ratio in decode]
    firsts = [m.first_seconds for m in measured if m.first_seconds]
    compared: list[tuple[list[int], list[int]]] = []
    for measurement, plain in pairs:
        if measurement.comparable:
            compared += zip(measurement.outputs, plain.outputs, strict=True)
    return Row(
        workload=workload,
        method=measured[0].method,
        decode=_balanced(decode),
        spread=(min(ratios), max(ratios)) if ratios else None,
        whole=_balanced(whole),
        tokens_per_second=_balanced([(m, _decode_speed(m)) for m, _ in decoding]),
        first_seconds=mean(firsts) if firsts else None,
        tokens_per_pass=_balanced([(m, m.tokens / m.passes) for m in measured]) or 0,
        drafted=sum(m.drafted for m in measured),
        peak_bytes=max((m.peak_bytes for m in measured if m.peak_bytes), default=None),
        outputs=sum(len(m.outputs) for m in measured),
        compared=len(compared),
        equal=sum(a == b for a, b in compared),
        tokens_compared=sum(_tokens_compared(a, b) for a, b in compared),
        widest_tie=max((gap for m in measured for gap in m.tie_gaps), default=None),
        looping=sum(_loops(output) for m in measured for output in m.outputs),
        runners=sorted({m.runner for m in measured if m.runner}),
        advice=list(dict.fromkeys(line for m in measured for line in m.advice)),
    )


def _tokens_compared(output: list[int], expected: list[int]) -> int:
    index = first_difference(output, expected)
    return len(output) if index is None else index + 1


def _decode_speed(m: Measurement) -> float:
    return m.decoded / m.decode_seconds


def whole_speed(m: Measurement) -> float:
    return m.tokens / ((m.first_seconds or 0) + m.decode_seconds)


def _balanced(values: list[tuple[Measurement, float]]) -> float | None:
    """The geometric mean of the values, in which each workload weighs the same."""
    workloads = {m.workload for m, _ in values}
    means = [geometric_mean(v for m, v in values if m.workload == name) for name in workloads]
    return geometric_mean(means) if means else None


def _loops(tokens: list[int]) -> bool:
    tail = tokens[-_LOOP:]
    return any(tokens[start : start + _LOOP] == tail for start in range(len(tokens) - _LOOP))
