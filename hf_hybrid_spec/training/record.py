"""Making traces: from a model's greedy outputs, or from logged responses."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch

from hf_hybrid_spec.kernels import linear as fast_linear
from hf_hybrid_spec.training.batches import Job, batched, left_padded, until_eos
from hf_hybrid_spec.training.prompts import Prompt
from hf_hybrid_spec.training.traces import Trace

TOP = 8


class _TopTokens:
    """A logits processor that changes nothing and notes the likeliest tokens."""

    def __init__(self) -> None:
        self.ids: list[list[list[int]]] = []  # [position][row][rank]
        self.probs: list[list[list[float]]] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        top = scores.softmax(-1).topk(min(TOP, scores.shape[-1]))
        self.ids.append(top.indices.tolist())
        self.probs.append(top.values.tolist())
        return scores


def record_batches(jobs: list[Job], size: int, limit: int) -> Iterator[list[Job]]:
    """Prompts of a workload are sorted by length to spare padding."""
    ordered = sorted(jobs, key=lambda job: (job.prompt.workload, len(job.ids)))
    for _, own in groupby(ordered, key=lambda job: job.prompt.workload):
        yield from batched(own, size, limit)


def from_log(prompt: Prompt, model: str, tokenizer: Any, cap: int | None) -> Trace:
    """A logged response as a trace. It lacks the likeliest tokens, which only the model knows."""
    text = prompt.response_text(tokenizer)
    output = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if tokenizer.eos_token_id is not None:
        output = [*output, tokenizer.eos_token_id]
    ids, budget = prompt.encode(tokenizer), max(prompt.budget(None), len(output))
    if not (ids and output):
        raise ValueError(f"{prompt.origin}: the prompt or the response has no tokens.")
    return Trace(prompt.id, prompt.workload, model, budget, ids, output, [], []).shortened(cap)


def record(model: Any, batch: list[Job]) -> list[Trace]:
    inputs, top = left_padded([job.ids for job in batch], model.device), _TopTokens()
    budget = max(job.budget for job in batch)
    with torch.no_grad(), fast_linear.attached(model), fast_linear.active():
        rows = model.generate(
            **inputs, max_new_tokens=budget, do_sample=False, num_beams=1, logits_processor=[top]
        )
    traces = []
    for row, tokens in enumerate(rows[:, inputs["input_ids"].shape[1] :].tolist()):
        prompt, ids, budget = batch[row]
        output = until_eos(model, tokens[:budget])
        trace = Trace(
            *(prompt.id, prompt.workload, model.name_or_path, budget, ids, output),
            top_ids=[step[row] for step in top.ids[: len(output)]],
            top_probs=[[round(p, 5) for p in step[row]] for step in top.probs[: len(output)]],
        )
        traces.append(trace)
    return traces
