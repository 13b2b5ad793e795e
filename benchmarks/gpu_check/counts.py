"""What a pass asks of a device and of the host, beside plain decoding. It needs no GPU.

    python -m benchmarks.gpu_check.counts

The counts come from a simulated device, and it fails if one is over its limit. The times are those
of this processor on a model whose tensors are too small to matter, and are only printed.
"""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median
from typing import Any
from unittest import mock

import torch
from transformers import RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper, TopPLogitsWarper

from benchmarks.gpu_check import simulated, tiny
from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.backends.cuda.graphs import Graphs
from hf_hybrid_spec.backends.eager.tree import TreeRunner
from hf_hybrid_spec.backends.needs import Needs
from hf_hybrid_spec.backends.table import choose_backend
from hf_hybrid_spec.engine.draws import Draws
from hf_hybrid_spec.engine.sampler import KeyedNoise, Sampler, SamplingConfig
from hf_hybrid_spec.hf.processors import stage_of
from hf_hybrid_spec.machine.interpreting import SWITCH
from hf_hybrid_spec.policy.draft import Draft
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.target.model import CausalLM

LAYERS, TOKENS, WIDTH, ROUNDS = 32, 24, 32, 60
LENGTHS = (40, 25, 33, 50, 29, 44)  # of the prompts; the first half only warms cuDNN's plans
LIMITS = {"cuDNN plans": 0.03, "launches": 170, "uploads": 1, "reads": 1}  # for a pass of ours


def count(model: Any, generator: Any = None) -> dict[str, float]:
    """For each pass after the prefill: the difference to a call that ends with its first token."""
    total = Counter[str]()
    simulated.plans.clear()
    for index, length in enumerate(LENGTHS):
        inputs = {
            name: tensor.to(simulated.DEVICE) for name, tensor in tiny.prompts(length).items()
        }
        for sign, tokens in (0, 1), (-1, 1), (1, TOKENS):
            simulated.counts.clear()
            model.generate(**inputs, max_new_tokens=tokens, candidate_generator=generator)
            simulated.counts["passes"] = generator.last_stats.target_passes if generator else tokens
            if 2 * index >= len(LENGTHS):
                total.update({name: sign * number for name, number in simulated.counts.items()})
    return {name: total[name] / total["passes"] for name in LIMITS}


def milliseconds(work: dict[str, Callable[[], object]]) -> dict[str, float]:
    def timed(run: Callable[[], object]) -> float:
        start = time.thread_time()
        run()
        return 1e3 * (time.thread_time() - start)

    rounds = [[timed(run) for run in work.values()] for _ in range(ROUNDS)]
    return dict(zip(work, map(median, zip(*rounds, strict=True)), strict=True))


@torch.no_grad()
def time_passes() -> None:
    model, prompt = tiny.build(num_hidden_layers=LAYERS), list(range(2, 22))
    runner, cache = TreeRunner(CausalLM(model), [None] * LAYERS), CausalLM(model).new_cache()
    runner.prefill({0: prompt})
    inputs = {"input_ids": torch.tensor([[5]]), tiny.CACHE: cache}
    model(**inputs | {"input_ids": torch.tensor([prompt])})
    tree = Draft.tree([(5,), (5, 6), (5, 7), (5, 6, 8)])
    work = {"plain": lambda: model(**inputs), "ours": lambda: runner.forward({0: tree})}
    plain, ours = milliseconds(work).values()
    print(f"At {LAYERS} layers a plain step takes the host {plain:.1f} ms, and a tree of 4", end="")
    print(f" {ours:.1f} ms, or {ours / plain:.2f} times as long.")


@torch.no_grad()
def time_around_a_replay() -> None:
    """What the graph runner and the draws add to the gap between passes, with a free replay."""
    model, tree = tiny.build(vocab_size=2048), Draft.chain(range(2, 2 + WIDTH))
    ids = tiny.prompts(1000)["input_ids"]
    request = Request(0, ids[0].tolist(), TOKENS, None)
    warpers = [
        RepetitionPenaltyLogitsProcessor(1.1),
        TemperatureLogitsWarper(0.7),
        TopPLogitsWarper(0.9),
    ]
    sampler = Sampler(
        request, ids, SamplingConfig(True, warpers, warpers, stage_of), KeyedNoise(0, 0)
    )
    with mock.patch.dict(os.environ, {SWITCH: "1"}), ExitStack() as stack:
        runner = choose_backend(model, Needs(), stack).new_runner()
        runner.adopt(CausalLM(model).prefill({0: request.tokens})[1])

        def run_pass() -> None:
            runner.forward({0: tree})
            runner.commit({})

        outputs = [torch.zeros(WIDTH, 1)], False
        with mock.patch.object(Graphs, "run", lambda *_: outputs):
            work = {"pass": run_pass, "draws": lambda: Draws({0: sampler}, {0: tree})}
            packing, draws = milliseconds(work).values()
    print(f"Around a replay of {WIDTH} tokens the runner takes {packing:.2f} ms. Planning", end="")
    print(f" their draws, with a penalty, a temperature and top-p, takes {draws:.2f} ms.")


def main() -> None:
    torch.set_num_threads(1)
    model = simulated.place(tiny.build())
    generator = HybridCandidateGenerator(prefix_cache=False, cost={1: 1, 200: 2})
    with simulated.Simulation(), simulated.Kernels():
        results = {"plain": count(model), "ours": count(model, generator)}
    print(f"\n| in a pass of 2 layers, simulated | {' | '.join(LIMITS)} |\n|---|" + "---:|" * 4)
    for name, counts in results.items():
        print(f"| {name} |", " | ".join(f"{number:.2f}" for number in counts.values()), "|")
    print()
    time_passes()
    time_around_a_replay()
    if over := [name for name, limit in LIMITS.items() if results["ours"][name] > limit]:
        sys.exit(f"Over the limit: {', '.join(over)}.")


if __name__ == "__main__":
    main()
