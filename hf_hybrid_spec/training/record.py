"""Recording a model's greedy outputs as traces."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch

from hf_hybrid_spec.decoding import fast_linear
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


def record(
    model: Any, tokenizer: Any, prompts: list[Prompt], max_new_tokens: int | None, batch_size: int
) -> Iterator[Trace]:
    """Traces, batch by batch. Prompts of a workload are sorted by length to spare padding."""
    for _, group in groupby(prompts, key=lambda prompt: prompt.workload):
        encoded = sorted(((p, p.encode(tokenizer)) for p in group), key=lambda pair: len(pair[1]))
        for start in range(0, len(encoded), batch_size):
            yield from _record_batch(model, encoded[start : start + batch_size], max_new_tokens)


def _record_batch(
    model: Any, batch: list[tuple[Prompt, list[int]]], cap: int | None
) -> Iterator[Trace]:
    width = max(len(ids) for _, ids in batch)
    padded = torch.tensor([[-1] * (width - len(ids)) + ids for _, ids in batch]).to(model.device)
    top = _TopTokens()
    with torch.no_grad(), fast_linear.attached(model), fast_linear.active():
        sequences = model.generate(
            padded.clamp(min=0),
            attention_mask=(padded >= 0).long(),
            max_new_tokens=max(prompt.budget(cap) for prompt, _ in batch),
            do_sample=False,
            logits_processor=[top],
        )
    eos = model.generation_config.eos_token_id
    ends = eos if isinstance(eos, list) else [eos]
    for row, (prompt, ids) in enumerate(batch):
        output = sequences[row, width : width + prompt.budget(cap)].tolist()
        length = next((i + 1 for i, token in enumerate(output) if token in ends), len(output))
        yield Trace(
            prompt.id,
            prompt.workload,
            prompt.budget(cap),
            ids,
            output[:length],
            [step[row] for step in top.ids[:length]],
            [[round(p, 5) for p in step[row]] for step in top.probs[:length]],
        )
