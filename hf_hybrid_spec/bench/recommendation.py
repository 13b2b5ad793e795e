"""Which call to recommend after a benchmark, and whether its timings can tell."""

import math
from statistics import mean, stdev

from hf_hybrid_spec.bench.methods import DEFAULT, PLAIN, Method
from hf_hybrid_spec.bench.results import Measurement
from hf_hybrid_spec.bench.summary import Row, whole_speed

MIN_CASES = 3
MARGIN = 1.03  # by which a call must be faster to be worth more than a simpler one
NOISE = 1.3  # by which one timing can differ from the next, on a shared machine
# Student's t for one-sided 97.5%, from 3 cases on. The last serves for all greater numbers.
_T = (4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13, 2.12)
_MORE = "To find out, time more prompts."


def recommend(rows: list[Row], measurements: list[Measurement], methods: list[Method]) -> str:
    """The quickest whole call that a user can ask for, if it clearly beats the usual one."""
    code = {method.name: method.advice for method in methods if method.advice is not None}
    totals = {r.method: r for r in rows if r.workload == rows[-1].workload and r.method in code}
    usual = DEFAULT if DEFAULT in totals else PLAIN
    ranked = sorted(totals, key=lambda name: -(totals[name].whole or 0))

    def beats(name: str, other: str) -> bool:
        return _is_clearly_faster(_ratios(measurements, name, other))

    chosen = next((name for name in ranked if beats(name, usual)), usual)
    row = totals[chosen]
    quickest = ranked[0]
    if chosen == PLAIN:
        sentences = ["Recommended: plain generate()."]
    else:
        sentences = [f"Recommended: {code[chosen]}, {row.whole:.2f}x plain."]
    if row.equal < row.compared:
        sentences.append(f"{row.compared - row.equal} of its outputs differ from plain decoding's.")
    cases = len(_ratios(measurements, chosen, PLAIN))
    if cases < MIN_CASES:
        sentences.append(
            f"Fewer than {MIN_CASES} timings of each method cannot tell which is fastest, so this "
            f"is only the usual choice. {_MORE}"
        )
    elif chosen != PLAIN and not beats(chosen, PLAIN):
        sentences.append(f"These timings cannot tell whether that is faster than plain. {_MORE}")
    elif (totals[quickest].whole or 0) > MARGIN * (row.whole or 0):
        sentences.append(f"These timings cannot tell whether {quickest!r} is faster still. {_MORE}")
    return " ".join(sentences)


def _ratios(measurements: list[Measurement], name: str, other: str) -> list[float]:
    """For each case, the speed of one method's whole call over the other's."""
    others = {m.case: whole_speed(m) for m in measurements if m.method == other}
    return [
        whole_speed(m) / others[m.case]
        for m in measurements
        if m.method == name and m.case in others
    ]


def _is_clearly_faster(ratios: list[float]) -> bool:
    """Whether it wins every case by more than noise, or on average beyond the cases' scatter."""
    if len(ratios) < MIN_CASES:
        return False
    logarithms = [math.log(ratio) for ratio in ratios]
    t = _T[min(len(ratios) - MIN_CASES, len(_T) - 1)]
    least_mean = mean(logarithms) - t * stdev(logarithms) / math.sqrt(len(ratios))
    return min(ratios) > NOISE or least_mean > math.log(MARGIN)
