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
    """Speeds are geometric means over cases; each workload weighs the same in the rows of ALL."""
    plain = {m.case: m for m in measurements if m.method == PLAIN}
    workloads = list(dict.fromkeys(m.workload for m in plain.values()))
    return [
        _row(workload, [(m, plain[m.case]) for m in chosen])
        for workload in workloads + [ALL] * (len(workloads) > 1)
        for method in methods
        if (
            chosen := [
                m for m in measurements if m.method == method and workload in (m.workload, ALL)
            ]
        )
    ]


def explain(rows: list[Row]) -> list[str]:
    """Where the default generator's gain comes from, and what held it back."""
    last = {row.method: row for row in rows if row.workload == rows[-1].workload}
    if (ours := last.get(DEFAULT)) is None:
        return []
    lines = [f"Advice: {line}" for line in ours.advice]
    if (alone := last.get(NO_DRAFT)) and alone.whole and ours.whole:
        cause = "our CPU decoder" if alone.runners == ["fused"] else "our decoding loop"
        lines.append(
            f"The default generator runs at {ours.whole:.2f}x plain: {cause} gives "
            f"{alone.whole:.2f}x without any draft, and drafting multiplies that by "
            f"{ours.whole / alone.whole:.2f}."
        )
    return lines


def _row(workload: str, pairs: list[tuple[Measurement, Measurement]]) -> Row:
    own = [m for m, _ in pairs]
    decoding = [(m, p) for m, p in pairs if m.decoded > 0 and p.decoded > 0]
    decode = [(m, _decode_speed(m) / _decode_speed(p)) for m, p in decoding]
    whole = [(m, whole_speed(m) / whole_speed(p)) for m, p in pairs if m.first_seconds]
    ratios, firsts = [r for _, r in decode], [m.first_seconds for m in own if m.first_seconds]
    compared = [
        both for m, p in pairs if m.comparable for both in zip(m.outputs, p.outputs, strict=True)
    ]
    return Row(
        workload=workload,
        method=own[0].method,
        decode=_balanced(decode),
        spread=(min(ratios), max(ratios)) if ratios else None,
        whole=_balanced(whole),
        tokens_per_second=_balanced([(m, _decode_speed(m)) for m, _ in decoding]),
        first_seconds=mean(firsts) if firsts else None,
        tokens_per_pass=_balanced([(m, m.tokens / m.passes) for m in own]) or 0,
        drafted=sum(m.drafted for m in own),
        peak_bytes=max((m.peak_bytes for m in own if m.peak_bytes), default=None),
        outputs=sum(len(m.outputs) for m in own),
        compared=len(compared),
        equal=sum(a == b for a, b in compared),
        tokens_compared=sum(
            len(a) if (index := first_difference(a, b)) is None else index + 1 for a, b in compared
        ),
        widest_tie=max((gap for m in own for gap in m.tie_gaps), default=None),
        looping=sum(_loops(output) for m in own for output in m.outputs),
        runners=sorted({m.runner for m in own if m.runner}),
        advice=list(dict.fromkeys(line for m in own for line in m.advice)),
    )


def _decode_speed(m: Measurement) -> float:
    return m.decoded / m.decode_seconds


def whole_speed(m: Measurement) -> float:
    return m.tokens / ((m.first_seconds or 0) + m.decode_seconds)


def _balanced(values: list[tuple[Measurement, float]]) -> float | None:
    workloads = {m.workload for m, _ in values}
    means = [geometric_mean(v for m, v in values if m.workload == name) for name in workloads]
    return geometric_mean(means) if means else None


def _loops(tokens: list[int]) -> bool:
    tail = tokens[-_LOOP:]
    return any(tokens[start : start + _LOOP] == tail for start in range(len(tokens) - _LOOP))
