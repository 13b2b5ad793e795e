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
        self.puts = self.tokens = 0
        self.time = 0.0

    def put(self, tokens: Tensor) -> None:
        self.puts += 1
        if self.puts == 2:
            self.time, self.tokens = time.perf_counter(), tokens.numel()

    def end(self) -> None:
        pass


def measure(model: Any, method: Method, case: Case) -> Measurement:
    first, passes = _FirstToken(), list[None]()
    arguments = {**method.arguments, "streamer": first}
    if method.generator is not None:
        arguments["candidate_generator"] = method.generator
    gc.collect()
    _reset_peak(model.device)
    with ExitStack() as stack:
        if method.generator is None:  # ours count their own, and a hook would change how they run
            stack.callback(model.register_forward_pre_hook(lambda *_: passes.append(None)).remove)
        if method.fast:
            for context in (torch.no_grad(), linear.attached(model), linear.active()):
                stack.enter_context(context)
        start = time.perf_counter()
        rows = case.generate(model, **arguments)[:, max(map(len, case.prompts)) :].tolist()
        end = time.perf_counter()
    outputs = [until_eos(row, eos_ids(model.generation_config)) for row in rows]
    tokens = sum(map(len, outputs))
    stats = method.generator.last_stats if method.generator else None
    keyed = method.generator and (
        len(rows) > 1 or "model" in setup_of(method.generator).policy.sources
    )
    return Measurement(
        method=method.name,
        workload=case.workload,
        case=case.index,
        tokens=tokens,
        decoded=tokens - first.tokens,
        passes=(stats.target_passes or max(map(len, outputs))) if stats else len(passes),
        decode_seconds=end - first.time,
        first_seconds=first.time - start,
        peak_bytes=_peak(model.device),
        outputs=outputs,
        comparable=not (case.temperature and (keyed or method.arguments)),
        widths=stats.pass_widths if stats else [],
        drafted=stats.drafted.total() if stats else 0,
        companion_passes=stats.companion_passes if stats else 0,
        runner=(PLAIN if stats.fallback_reason else stats.runner) if stats else None,
        advice=[*filter(None, [stats.fallback_reason]), *stats.advice] if stats else [],
    )


def first_difference(left: list[int], right: list[int]) -> int | None:
    return next((i for i, (a, b) in enumerate(zip(left, right, strict=False)) if a != b), None)


def tie_gaps(model: Any, case: Case, plain: Measurement, other: Measurement) -> list[float]:
    """How far apart plain decoding's logits put the two tokens, where each row first differs."""
    places = [
        (row, index, expected[index], got[index])
        for row, (expected, got) in enumerate(zip(plain.outputs, other.outputs, strict=True))
        if (index := first_difference(expected, got)) is not None
    ]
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
