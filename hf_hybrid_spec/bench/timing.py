"""Timing one method on one batch of prompts."""

import gc
import re
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.backends.eager import linear
from hf_hybrid_spec.bench.methods import PLAIN, Method
from hf_hybrid_spec.bench.results import Measurement
from hf_hybrid_spec.data.batches import decoding
from hf_hybrid_spec.generator.generator import setup_of
from hf_hybrid_spec.hf.plain import eos_ids, until_eos
from hf_hybrid_spec.target.model import left_padded


@dataclass(frozen=True)
class Case:
    index: int
    workload: str
    prompts: list[list[int]]
    budget: int
    temperature: float = 0.0

    def generate(self, model: Any, **extra: Any) -> Any:
        options = {"max_new_tokens": self.budget, **decoding(self.temperature)}
        torch.manual_seed(self.index)
        return model.generate(**left_padded(self.prompts, model.device), **options | extra)


class _FirstToken:
    """A streamer that notes when the first pass's tokens arrive. The prompt comes before them."""

    def __init__(self) -> None:
        self.puts = 0
        self.tokens = 0
        self.time = 0.0

    def put(self, tokens: Tensor) -> None:
        self.puts += 1
        if self.puts == 2:
            self.time = time.perf_counter()
            self.tokens = tokens.numel()

    def end(self) -> None:
        pass


def measure(model: Any, method: Method, case: Case) -> Measurement:
    first = _FirstToken()
    passes = 0

    def count_pass(*_: Any) -> None:
        nonlocal passes
        passes += 1

    arguments = {**method.arguments, "streamer": first}
    if method.generator is not None:
        arguments["candidate_generator"] = method.generator
    gc.collect()
    _reset_peak(model.device)
    with ExitStack() as stack:
        if method.generator is None:  # ours count their own, and a hook would change how they run
            stack.callback(model.register_forward_pre_hook(count_pass).remove)
        if method.fast:
            for context in (torch.no_grad(), linear.attached(model), linear.active()):
                stack.enter_context(context)
        start = time.perf_counter()
        rows = case.generate(model, **arguments)[:, max(map(len, case.prompts)) :].tolist()
        end = time.perf_counter()
    outputs = [until_eos(row, eos_ids(model.generation_config)) for row in rows]
    tokens = sum(map(len, outputs))
    # In these cases ours samples from another random stream than plain decoding.
    keyed = method.generator and (
        len(rows) > 1 or "model" in setup_of(method.generator).policy.sources
    )
    measurement = Measurement(
        method=method.name,
        workload=case.workload,
        case=case.index,
        tokens=tokens,
        decoded=tokens - first.tokens,
        passes=passes,
        decode_seconds=end - first.time,
        first_seconds=first.time - start,
        peak_bytes=_peak(model.device),
        outputs=outputs,
        comparable=not (case.temperature and (keyed or method.arguments)),
    )
    stats = method.generator.last_stats if method.generator else None
    if stats:
        measurement.passes = stats.target_passes or max(map(len, outputs))
        measurement.widths = stats.pass_widths
        measurement.drafted = stats.drafted.total()
        measurement.companion_passes = stats.companion_passes
        measurement.runner = PLAIN if stats.fallback_reason else stats.runner
        measurement.advice = [*filter(None, [stats.fallback_reason]), *stats.advice]
    return measurement


def first_difference(left: list[int], right: list[int]) -> int | None:
    return next((i for i, (a, b) in enumerate(zip(left, right, strict=False)) if a != b), None)


def tie_gaps(model: Any, case: Case, plain: Measurement, other: Measurement) -> list[float]:
    """How far apart plain decoding's logits put the two tokens, where each row first differs."""
    places = []
    for row, (expected, got) in enumerate(zip(plain.outputs, other.outputs, strict=True)):
        index = first_difference(expected, got)
        if index is not None:
            places.append((row, index, expected[index], got[index]))
    if not places or case.temperature:
        return []
    length = max(index for _, index, _, _ in places) + 1
    options = {"max_new_tokens": length, "return_dict_in_generate": True, "output_logits": True}
    logits = case.generate(model, **options).logits
    return [float(logits[index][row, a] - logits[index][row, b]) for row, index, a, b in places]


def _reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _peak(device: torch.device) -> int | None:
    """The GPU's peak, or the process's on Linux; elsewhere it cannot be reset between calls."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError):
        if match := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return int(match[1]) * 1024
    return None
