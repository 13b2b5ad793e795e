"""Recording a model's greedy outputs as traces."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import torch

from hf_hybrid_spec.decoding import fast_linear
from hf_hybrid_spec.training.batches import left_padded, until_eos
from hf_hybrid_spec.training.prompts import Prompt
from hf_hybrid_spec.training.traces import Trace

TOP = 8


class _TopTokens:
    """A logits processor that changes nothing and notes the likeliest tokens."""

    def __init__(self) -> None:
        self.ids: list[list[list[int]]] = []  # [position][row][rank]
        self.probs: list[list[list[float]]] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        top = scores.softmax(-1).topk(TOP)
        self.ids.append(top.indices.tolist())
        self.probs.append(top.values.tolist())
        return scores


class Job(NamedTuple):
    prompt: Prompt
    ids: list[int]
    budget: int


def record(model: Any, jobs: list[Job], batch_size: int) -> Iterator[Trace]:
    """Traces, batch by batch. Prompts of a workload are sorted by length to spare padding."""
    for _, group in groupby(jobs, key=lambda job: job.prompt.workload):
        ordered = sorted(group, key=lambda job: len(job.ids))
        for start in range(0, len(ordered), batch_size):
            yield from _record_batch(model, ordered[start : start + batch_size])


def _record_batch(model: Any, batch: list[Job]) -> Iterator[Trace]:
    inputs, top = left_padded([job.ids for job in batch], model.device), _TopTokens()
    budget = max(job.budget for job in batch)
    with torch.no_grad(), fast_linear.attached(model), fast_linear.active():
        rows = model.generate(
            **inputs, max_new_tokens=budget, do_sample=False, logits_processor=[top]
        )
    for row, tokens in enumerate(rows[:, inputs["input_ids"].shape[1] :].tolist()):
        prompt, ids, budget = batch[row]
        output = until_eos(model, tokens[:budget])
        yield Trace(
            *(prompt.id, prompt.workload, model.name_or_path, budget, ids, output),
            top_ids=[step[row] for step in top.ids[: len(output)]],
            top_probs=[[round(p, 5) for p in step[row]] for step in top.probs[: len(output)]],
        )
