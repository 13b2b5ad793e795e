"""What the measuring process does, on a model of its own."""

import functools
import gc
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import CompileConfig, StaticCache

from benchmarks.gpu_check import kinds, rollouts
from benchmarks.gpu_check.scripted import EIGHT_B, ROWS, TINY, Scripted
from hf_hybrid_spec import attach, detach
from hf_hybrid_spec.backends.needs import Needs
from hf_hybrid_spec.backends.table import choose_backend
from hf_hybrid_spec.data.traces import Trace, read_traces
from hf_hybrid_spec.engine.logits import top_k
from hf_hybrid_spec.hf.plain import until_eos
from hf_hybrid_spec.policy.draft import Draft
from hf_hybrid_spec.target.model import CausalLM, left_padded

EAGER, COMPILED, LOOKUP, OURS = "eager plain", "compiled plain", "prompt lookup", "ours"
_PROMPTS_ALONE = 16  # that are run at batch 1
_WIDTHS, _MOST_TOKENS = (1, 4, 16, 32, 64), 512


@dataclass(frozen=True)
class Settings:
    tiny: bool
    files: tuple[Path, ...]
    is_nf4: bool = False

    @functools.cached_property
    def traces(self) -> list[Trace]:
        """The workloads take turns."""
        seen, turns = Counter[str](), []
        for trace in read_traces(self.files):
            seen[trace.workload] += 1
            turns.append((seen[trace.workload], trace.shortened(self.tokens)))
        traces = [trace for _, trace in sorted(turns, key=lambda turn: turn[0])][:ROWS]
        if self.tiny:  # the interpreter is slow on long prompts
            return [replace(trace, prompt_ids=trace.prompt_ids[-40:]) for trace in traces[::8]]
        return traces

    @property
    def tokens(self) -> int:
        return 12 if self.tiny else 128


@dataclass
class Result:
    tokens: int = 0
    seconds: Counter[str] = field(default_factory=Counter)  # of whole calls, by first workload
    calls: int = 0
    first_setup: float = 0.0  # this and the rest are known only of ours
    passes: int = 0
    phases: Counter[str] = field(default_factory=Counter)
    curve: dict[int, float] = field(default_factory=dict)  # seconds of a pass, by its width
    advice: list[str] = field(default_factory=list)


def compile_kernels(settings: Settings) -> float:
    """Fill Triton's cache on disk, with kernels and their times. Returns the set-up's seconds."""
    return _bench(settings).measure(OURS, 1, prompts=1).first_setup


def warm_up(settings: Settings, method: str, rows: int) -> float:
    """One call, in which a peer compiles. Returns its seconds."""
    return _bench(settings).measure(method, rows, prompts=rows, tokens=4).seconds.total()


def measure(settings: Settings, method: str, rows: int) -> Result:
    bench, count = _bench(settings), len(settings.traces)
    alone = min(_PROMPTS_ALONE, count) // (4 if settings.is_nf4 else 1)
    result = bench.measure(method, rows, alone if rows == 1 else count)
    if method == OURS:
        result.curve = bench.curve(rows)
    return result


def examine(settings: Settings, kind: str) -> kinds.Finding:
    _free_memory()
    return kinds.examine(kind, settings.tiny)


def measure_rollouts(settings: Settings) -> dict[str, float]:
    _free_memory()
    return rollouts.tokens_a_second(settings.tiny)


_benches: dict[Settings, "_Bench"] = {}  # at most one, which is all that a GPU may have room for


def _bench(settings: Settings) -> "_Bench":
    if settings not in _benches:
        _free_memory()
        _benches[settings] = _Bench(settings)
    return _benches[settings]


def _free_memory() -> None:
    _benches.clear()
    gc.collect()
    torch.cuda.empty_cache()


class _Bench:
    def __init__(self, settings: Settings) -> None:
        self._traces, self._tokens, self._tiny = settings.traces, settings.tokens, settings.tiny
        if settings.tiny:
            torch.set_num_threads(1)
            self._model = Scripted.build(TINY, self._traces, "cpu", torch.float32)
            self._config = CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
            self._config._compile_all_devices = True
        else:
            self._model = Scripted.build(EIGHT_B, self._traces, "cuda", torch.bfloat16)
            self._config = CompileConfig(fullgraph=True)
        if settings.is_nf4:
            kinds.quantize(self._model)
        # Compiled plain decoding at its best: one cache, whose addresses its CUDA graphs know.
        length = max(len(trace.prompt_ids) for trace in self._traces) + self._tokens
        slots = -(-length // 64) * 64
        self._cache = functools.cache(lambda rows: StaticCache(self._model.config, slots))

    def measure(self, method: str, rows: int, prompts: int, tokens: int | None = None) -> Result:
        """Ours starts with no history, prefix, pool or graph, and its first call counts."""
        result, model, tokens = Result(), self._model, tokens or self._tokens
        detach(model)
        generator = attach(model) if method == OURS else None
        for first in range(0, prompts, rows):
            traces = self._traces[first : first + rows]
            inputs = left_padded([trace.prompt_ids for trace in traces], model.device)
            options = self._options(method, rows)
            inputs["input_ids"].cpu()  # waits for the device
            start = time.perf_counter()
            ids = model.generate(**inputs, **options, max_new_tokens=tokens).cpu()
            result.seconds[traces[0].workload] += time.perf_counter() - start
            new = ids[:, inputs["input_ids"].shape[1] :].tolist()
            expected = [model.output_of(trace)[:tokens] for trace in traces]
            if [until_eos(row, {model.config.eos_token_id}) for row in new] != expected:
                raise RuntimeError(f"{method} strayed from the recorded outputs.")
            result.tokens += sum(map(len, expected))
            result.calls += 1
            if generator is not None:
                _add_stats(result, generator.last_stats)
        return result

    def _options(self, method: str, rows: int) -> dict[str, Any]:
        if method == COMPILED:
            self._cache(rows).reset()
            keyword = CausalLM(self._model).cache_keyword
            return {keyword: self._cache(rows), "compile_config": self._config}
        return {"prompt_lookup_num_tokens": 10} if method == LOOKUP else {}

    @torch.no_grad()
    def curve(self, rows: int) -> dict[int, float]:
        """From a pass's tokens on the host to its top tokens there, straight after the prompts."""
        curve = {}
        with ExitStack() as stack:
            runner = choose_backend(
                self._model, Needs(fast=True, batch=rows > 1), stack
            ).new_runner()
            runner.prefill({id: trace.prompt_ids for id, trace in enumerate(self._traces[:rows])})
            for width in (width for width in _WIDTHS if rows * width <= _MOST_TOKENS):
                feeds, times = dict.fromkeys(range(rows), Draft.chain([100] * width)), []
                for _ in range(1 if self._tiny else 9):
                    start = time.perf_counter()
                    top_k(runner.forward(feeds).logits)
                    times.append(time.perf_counter() - start)
                    runner.commit({})
                curve[width] = median(times)
        return curve


def _add_stats(result: Result, stats: Any) -> None:
    if stats.runner != "graphs":
        raise RuntimeError(f"Our passes were no graphs: {stats.fallback_reason or stats.advice}")
    if result.calls == 1:
        result.first_setup, result.advice = stats.seconds["setup"], stats.advice
    result.passes += len(stats.pass_widths)
    result.phases.update(stats.seconds)
