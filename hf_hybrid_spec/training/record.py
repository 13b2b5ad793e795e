"""Making traces: from a model's greedy outputs, or from logged responses."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from hf_hybrid_spec.decoding import fast_linear
from hf_hybrid_spec.integration.language_model import position_limit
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
        top = scores.softmax(-1).topk(min(TOP, scores.shape[-1]))
        self.ids.append(top.indices.tolist())
        self.probs.append(top.values.tolist())
        return scores


class Job(NamedTuple):
    prompt: Prompt
    ids: list[int]
    budget: int


def record(model: Any, jobs: list[Job], batch_size: int) -> Iterator[list[Trace]]:
    """Traces, batch by batch. Prompts of a workload are sorted by length to spare padding."""
    limit, batch = position_limit(model.config), list[Job]()
    for job in sorted(jobs, key=lambda job: (job.prompt.workload, len(job.ids))):
        # Every row runs for as long as the batch does, and must stay within the context.
        grown = [*batch, job]
        end = max(len(each.ids) for each in grown) + max(each.budget for each in grown)
        if batch and (
            len(grown) > batch_size
            or end > limit
            or job.prompt.workload != batch[0].prompt.workload
        ):
            yield list(_record_batch(model, batch))
            grown = [job]
        batch = grown
    if batch:
        yield list(_record_batch(model, batch))


def from_log(prompt: Prompt, model: str, tokenizer: Any, cap: int | None) -> Trace:
    """A logged response as a trace. It lacks the likeliest tokens, which only the model knows."""
    output = tokenizer(prompt.response, add_special_tokens=False, verbose=False)["input_ids"]
    if tokenizer.eos_token_id is not None:
        output = [*output, tokenizer.eos_token_id]
    ids, budget = prompt.encode(tokenizer), max(prompt.budget(None), len(output))
    if not (ids and output):
        raise ValueError(f"{prompt.origin}: the prompt or the response has no tokens.")
    return Trace(prompt.id, prompt.workload, model, budget, ids, output, [], []).shortened(cap)


def _record_batch(model: Any, batch: list[Job]) -> Iterator[Trace]:
    inputs, top = left_padded([job.ids for job in batch], model.device), _TopTokens()
    budget = max(job.budget for job in batch)
    with torch.no_grad(), fast_linear.attached(model), fast_linear.active():
        rows = model.generate(
            **inputs, max_new_tokens=budget, do_sample=False, num_beams=1, logits_processor=[top]
        )
    for row, tokens in enumerate(rows[:, inputs["input_ids"].shape[1] :].tolist()):
        prompt, ids, budget = batch[row]
        output = until_eos(model, tokens[:budget])
        yield Trace(
            *(prompt.id, prompt.workload, model.name_or_path, budget, ids, output),
            top_ids=[step[row] for step in top.ids[: len(output)]],
            top_probs=[[round(p, 5) for p in step[row]] for step in top.probs[: len(output)]],
        )
