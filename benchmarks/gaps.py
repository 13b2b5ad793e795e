"""The host's time between two passes, during which a GPU would stand idle.

The real engine and the default policy decode recorded traces at batch 1, as a greedy generate()
would, against a stand-in for an H100 with an 8B model. A gap runs from the read of one pass's
result to the launch of the next. Neither the runner's time nor the summarizing of logits counts.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoTokenizer, GenerationConfig

from hf_hybrid_spec.data.traces import Trace, read_traces
from hf_hybrid_spec.engine.engine import Engine
from hf_hybrid_spec.engine.logits import Summary
from hf_hybrid_spec.engine.runner import Forward, Target
from hf_hybrid_spec.engine.sampler import Sampler, SamplingConfig
from hf_hybrid_spec.engine.sequence import Sequence, Stopping
from hf_hybrid_spec.hf.columns import Columns
from hf_hybrid_spec.policy.context import PolicyConfig, TargetInfo, TargetState
from hf_hybrid_spec.policy.cost import CostByContext, FixedCost, knee_of
from hf_hybrid_spec.policy.draft import ROOT, Draft, Id
from hf_hybrid_spec.policy.estimation.shapes import shapes_of
from hf_hybrid_spec.policy.speculator import Speculator
from hf_hybrid_spec.policy.tops import pack
from hf_hybrid_spec.session.tally import Record, Tally
from hf_hybrid_spec.target.prompts import Prompts

WIDTH = 32
H100 = FixedCost({1: 0.006, 64: 0.0063, 256: 0.009, 4096: 0.12})  # seconds, by tokens
PARITY = 28_000  # the context at which an 8B model's attention has as much arithmetic as the rest
NO_LOGITS = torch.empty(0, device="meta")


@dataclass
class Pass:
    gap: float  # seconds before its launch
    width: int
    overlap: float = 0.0  # seconds that the host worked between its launch and its read
    tokens: int = 0


class RecordedDevice:
    """A `Target` that answers from a trace, and a clock that runs as if it were a GPU.

    Off the recorded text, a token is followed by what followed its last place in the output.
    """

    lockstep = False

    def __init__(self, trace: Trace) -> None:
        self.passes: list[Pass] = []  # the first is the prefill
        self._output = trace.output_ids
        tops = trace.tops() or [{token: 1.0} for token in self._output]
        self._tops = [pack(top) for top in tops]
        self._last_place: dict[int, int] = {}  # by token, where the output went on after it
        self._generated = 0
        self._skew = 0.0  # of the clock: plus the waits for the device, less this class's own time
        self._launched = self._ready = self._read = self.clock()

    def clock(self) -> float:
        return time.thread_time() + self._skew

    def prefill(self, prompts: dict[Id, list[int]]) -> Forward:
        with self._launch(len(prompts[0])):
            self._summary = Summary(self._output[:1], [True], self._tops[0])
            self._generated = 1
            return Forward(NO_LOGITS, {0: 0})

    def forward(self, feeds: dict[Id, Draft], skip: int = 0) -> Forward:
        with self._launch(len(feeds[0])):
            self._summary = self._answer(feeds[0])
            return Forward(NO_LOGITS, {0: 0})

    def summarize(self, *_: Any) -> Summary:
        """Wait for the pass to end."""
        now = self.clock()
        self.passes[-1].overlap = now - self._launched
        self._read = max(now, self._ready)
        self._skew += self._read - now
        return self._summary

    def commit(self, paths: dict[Id, list[int]]) -> None:
        self.passes[-1].tokens = len(paths[0])

    def room(self, id: Id) -> int:
        return 2**17

    def release(self, id: Id) -> None:
        pass

    @contextmanager
    def _launch(self, width: int) -> Iterator[None]:
        self._launched = self.clock()
        self.passes.append(Pass(self._launched - self._read, width))
        self._ready = self._launched + float(H100.of(np.array(width)))
        yield
        self._skew -= self.clock() - self._launched

    def _answer(self, feed: Draft) -> Summary:
        for _ in range(self.passes[-2].tokens):
            self._last_place[self._output[self._generated - 1]] = self._generated
            self._generated += 1
        ahead = self._output[self._generated - 1 : -1]
        recorded = {node: place for place, node in enumerate(feed.follow(ahead), self._generated)}
        places = [
            recorded.get(node, self._last_place.get(token, ROOT))
            for node, token in enumerate(feed.tokens)
        ]
        tops = b"".join(pack(None) if place == ROOT else self._tops[place] for place in places)
        return Summary([self._output[place] for place in places], [True] * len(places), tops)


def decode(
    trace: Trace, speculator: Speculator, target: TargetInfo, state: TargetState
) -> list[Pass]:
    device = RecordedDevice(trace)
    ids = torch.tensor([trace.prompt_ids])
    request = speculator.request(0, trace.prompt_ids, len(trace.output_ids))
    sequence = Sequence(request, Sampler(request, ids, SamplingConfig()), Stopping())
    config = GenerationConfig()
    config._pad_token_tensor = None  # generate() sets it
    prompts = Prompts(ids, config, {}, cast(Any, None))
    columns = Columns([sequence], prompts, [], [], None, None)
    policy = speculator.policy(PolicyConfig(max_draft_tokens=WIDTH - 1), target, state)
    with (
        patch("time.perf_counter", device.clock),
        patch("hf_hybrid_spec.engine.logits._summarize", device.summarize),
    ):
        engine = Engine(cast(Target, device), policy, Record(Tally(), streamed=False))
        engine.add(sequence)
        while not columns.done:
            engine.step(columns)
        engine.remove(sequence)
    assert sequence.output == trace.output_ids
    return device.passes


def table_row(workload: str, calls: list[list[Pass]]) -> str:
    passes = [one for call in calls for one in call[1:]]
    gaps = [one.gap for one in passes]
    seconds = [
        mean(gaps),
        median(gaps),
        mean([one.gap for one in passes if one.width == WIDTH] or [np.nan]),
        mean(call[1].gap for call in calls),
        mean(one.overlap for one in passes),
        mean(call[0].overlap for call in calls),
    ]
    cells = [workload, *(f"{1000 * value:.3f}" for value in seconds)]
    cells.append(f"{mean(one.width for one in passes):.1f}")
    cells.append(f"{mean(one.tokens for one in passes):.3f}")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_traces = Path(__file__).parent / "gpu_check" / "traces.jsonl.gz"
    parser.add_argument("--traces", type=Path, nargs="+", default=[default_traces])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
    workloads = defaultdict(list)
    for trace in read_traces(arguments.traces):
        if len(trace.output_ids) > 1:
            workloads[trace.workload].append(trace)

    print("Times are in ms. Each workload starts with a new generator.\n")
    print(
        f"| workload | mean gap | median gap | mean gap at width {WIDTH} | gap after the prefill "
        "| overlaps a pass | overlaps the prefill | width | tokens a pass |"
    )
    print("|---" + "|---:" * 8 + "|")
    for workload, traces in workloads.items():
        speculator = Speculator()
        target = TargetInfo(CostByContext({}, knee_of("cuda"), PARITY), len(tokenizer))
        state = TargetState(shapes_of(tokenizer))
        calls = [decode(trace, speculator, target, state) for trace in traces]
        print(table_row(workload, calls))


if __name__ == "__main__":
    main()
