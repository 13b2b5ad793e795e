"""Running every method on every case: by the clock, or by replay under a cost curve."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hf_hybrid_spec.bench.methods import CEILING, PLAIN, Method
from hf_hybrid_spec.bench.peers import OraclePolicy
from hf_hybrid_spec.bench.results import Measurement, Results
from hf_hybrid_spec.bench.timing import Case, measure, tie_gaps
from hf_hybrid_spec.data.traces import Trace
from hf_hybrid_spec.generator.generator import setup_of
from hf_hybrid_spec.policy.context import TargetInfo, TargetState
from hf_hybrid_spec.policy.cost import FixedCost
from hf_hybrid_spec.policy.estimation.shapes import TokenShapes
from hf_hybrid_spec.policy.sources.history import History, store_of
from hf_hybrid_spec.policy.sources.suffix_index import END
from hf_hybrid_spec.training.replay import Recording, copy_of


def timed(
    model: Any,
    methods: list[Method],
    cases: list[Case],
    warm_up: Case,
    history: History,
    results: Results,
) -> Iterator[None]:
    """Yield after each method on each case, skipping what `results` already holds.

    The methods take turns on each case, in rotating order, so that they share the machine's moods.
    Each starts every case from `history`, and with no kept prefix, so none meets a prompt twice.
    """

    def run(method: Method, case: Case) -> Measurement:
        if method.generator is None:
            return measure(model, method, case)
        setup = setup_of(method.generator)
        setup.speculator.history = copy_of(history)
        measurement = measure(model, method, case)
        if setup.prefixes:
            setup.prefixes.clear()
        return measurement

    cold = {method.name for method in methods}
    for case in cases:
        turn = case.index % len(methods)
        for method in methods[turn:] + methods[:turn]:
            if results.find(method.name, case.index) is None:
                if method.name in cold:
                    run(method, replace(warm_up, prompts=warm_up.prompts * len(case.prompts)))
                    cold.remove(method.name)
                results.measurements.append(run(method, case))
                results.save()
            yield
        plain = results.find(PLAIN, case.index)
        for other in results.measurements:
            if plain and other.case == case.index and not other.tie_gaps:
                other.tie_gaps = tie_gaps(model, case, plain, other)


def replayed(
    methods: list[Method],
    traces: list[Trace],
    history: History,
    shapes: TokenShapes,
    cost: FixedCost,
) -> Iterator[Measurement]:
    """Replay each method on each trace. A pass costs what the curve says, and drafting is free."""
    for method in methods:
        state = TargetState(shapes)
        for index, trace in enumerate(traces):
            tokens = len(trace.output_ids)
            widths = [1] * (tokens - 1)
            if method.generator is not None:
                recording = Recording(trace, copy_of(history))
                setup = setup_of(method.generator)
                speculator = setup.speculator
                if method.name == CEILING:
                    speculator = replace(speculator, factory=partial(OraclePolicy, recording))
                policy = speculator.policy(setup.policy, TargetInfo(cost), state)
                widths = recording.decode(policy)
            seconds = float(cost.of(np.array(widths)).sum())
            yield Measurement(
                method=method.name,
                workload=trace.workload,
                case=index,
                tokens=tokens,
                decoded=tokens - 1,
                passes=len(widths) + 1,
                decode_seconds=seconds,
                outputs=[trace.output_ids],
                widths=widths,
                drafted=sum(widths) - len(widths),
            )


def count_known(measurements: list[Measurement], history: History) -> int:
    """How many of plain decoding's outputs `history` already holds.

    A saved history has no prompts, so only this shows a repeat.
    """
    tokens = store_of(history).index.tokens
    starts = np.flatnonzero(tokens == END) + 1
    known = {tuple(text[:-1].tolist()) for text in np.split(tokens, starts)}
    plain = [m for m in measurements if m.method == PLAIN]
    return sum(tuple(output) in known for m in plain for output in m.outputs)
