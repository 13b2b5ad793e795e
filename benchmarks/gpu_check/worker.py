"""What one process measures, on a model of its own."""

import functools
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import CompileConfig, StaticCache

from benchmarks.gpu_check.scripted import EIGHT_B, ROWS, TINY, Scripted
from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.backends.needs import Needs
from hf_hybrid_spec.backends.table import choose_backend
from hf_hybrid_spec.data.traces import Trace, read_traces
from hf_hybrid_spec.engine.logits import top_k
from hf_hybrid_spec.hf.plain import until_eos
from hf_hybrid_spec.policy.draft import Draft
from hf_hybrid_spec.target.model import CausalLM, left_padded

EAGER, COMPILED, LOOKUP = "eager plain", "compiled plain", "prompt lookup"
OURS_EAGER, OURS = "ours, eager", "ours, compiled"
PROMPTS = {1: 14, 8: 16, ROWS: ROWS}  # by batch size
WIDTHS, _MOST_TOKENS = (1, 2, 4, 8, 16, 32, 64), 512


@dataclass(frozen=True)
class Settings:
    tiny: bool
    files: tuple[Path, ...]

    @functools.cached_property
    def traces(self) -> list[Trace]:
        """The workloads take turns."""
        seen, turns = Counter[str](), []
        for trace in read_traces(self.files):
            seen[trace.workload] += 1
            turns.append((seen[trace.workload], trace.shortened(self.tokens)))
        return [trace for _, trace in sorted(turns, key=lambda turn: turn[0])][:ROWS]

    @property
    def tokens(self) -> int:
        return 12 if self.tiny else 128


@dataclass
class Result:
    tokens: int = 0
    seconds: Counter[str] = field(default_factory=Counter)  # of whole calls, by first workload
    calls: int = 0
    passes: int = 0  # this and the rest are known only of ours
    phases: Counter[str] = field(default_factory=Counter)
    curve: dict[int, float] = field(default_factory=dict)  # seconds of a pass, by its width


def measure(
    settings: Settings, methods: list[str], rows: int, rehearses: bool = False
) -> dict[str, Result]:
    bench = _bench(settings)
    with torch.no_grad():
        return {method: bench.measure(method, rows, rehearses) for method in methods}


@functools.cache
def _bench(settings: Settings) -> "_Bench":
    return _Bench(settings)


class _Bench:
    def __init__(self, settings: Settings) -> None:
        self._traces, self._tokens, self._tiny = settings.traces, settings.tokens, settings.tiny
        length = max(len(trace.prompt_ids) for trace in self._traces) + self._tokens
        if settings.tiny:
            torch.set_num_threads(1)
            self._model = Scripted.build(TINY, length, "cpu", torch.float32)
            self._config = CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
            self._config._compile_all_devices = True
        else:
            self._model = Scripted.build(EIGHT_B, length, "cuda", torch.bfloat16)
            self._config = CompileConfig(fullgraph=True)
        # Compiled plain decoding at its best: one cache, whose addresses its CUDA graphs know.
        slots = -(-length // 64) * 64
        self._cache = functools.cache(lambda rows: StaticCache(self._model.config, slots))

    def measure(self, method: str, rows: int, rehearses: bool) -> Result:
        """A rehearsal has other prompts of other lengths, so it prepares only what real use would.

        The generator is new, so it cannot draft from a rehearsal either.
        """
        every = self._traces
        if rehearses:
            every = [replace(trace, prompt_ids=trace.prompt_ids[5:]) for trace in reversed(every)]
        result, model = Result(), self._model
        generator = HybridCandidateGenerator(fast_linear=not self._tiny, prefix_cache=False)
        options = self._options(method, rows, generator)
        for first in range(0, PROMPTS[rows], rows):
            traces = every[first : first + rows]
            expected = model.script(traces)
            inputs = left_padded([trace.prompt_ids for trace in traces], model.device)
            if method == COMPILED:
                self._cache(rows).reset()
            inputs["input_ids"].cpu()  # waits for the device
            start = time.perf_counter()
            ids = model.generate(**inputs, **options, max_new_tokens=self._tokens).cpu()
            result.seconds[traces[0].workload] += time.perf_counter() - start
            new = ids[:, inputs["input_ids"].shape[1] :].tolist()
            if [until_eos(row, {model.config.eos_token_id}) for row in new] != expected:
                raise RuntimeError(f"{method} strayed from the recorded outputs.")
            result.tokens += sum(map(len, expected))
            result.calls += 1
            if stats := generator.last_stats:
                if stats.runner != ("static" if method == OURS else "trees"):
                    raise RuntimeError(f"{method} ran in another way than it should: {stats}")
                result.passes += len(stats.pass_widths)
                result.phases.update(stats.seconds)
        if result.passes:
            result.curve = self._curve(method == OURS, rows)
        return result

    def _options(self, method: str, rows: int, generator: Any) -> dict[str, Any]:
        compiled = {"compile_config": self._config}
        return {
            EAGER: {},
            COMPILED: {CausalLM(self._model).cache_keyword: self._cache(rows), **compiled},
            LOOKUP: {"prompt_lookup_num_tokens": 10},
            OURS_EAGER: {"candidate_generator": generator},
            OURS: {"candidate_generator": generator, "cache_implementation": "static", **compiled},
        }[method]

    def _curve(self, compiled: bool, rows: int) -> dict[int, float]:
        """From a pass's tokens on the host to its top tokens there, straight after the prompts."""
        traces, curve = self._traces[:rows], {}
        self._model.script(traces)
        call = self._model.get_compiled_call(self._config) if compiled else None
        with ExitStack() as stack:
            backend = choose_backend(self._model, Needs(batch=rows > 1, compiled=call), stack)
            runner = backend.new_runner()
            runner.prefill({id: trace.prompt_ids for id, trace in enumerate(traces)})
            for width in (width for width in WIDTHS if rows * width <= _MOST_TOKENS):
                feeds, times = dict.fromkeys(range(rows), Draft.chain([100] * width)), []
                for _ in range(1 if self._tiny else 7):
                    start = time.perf_counter()
                    top_k(runner.forward(feeds).logits)
                    times.append(time.perf_counter() - start)
                    runner.commit({})
                curve[width] = median(times)
        return curve
