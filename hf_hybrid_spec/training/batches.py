"""Prompts into padded batches, and generated rows back into token lists."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from hf_hybrid_spec.training.prompts import Prompt


class Job(NamedTuple):
    prompt: Prompt
    ids: list[int]
    budget: int

    @classmethod
    def of(cls, prompt: Prompt, tokenizer: Any, cap: int | None, limit: int) -> "Job":
        """The prompt's ids, and how many new tokens it may have in a context of `limit`."""
        ids = prompt.encode(tokenizer)
        if not 0 < len(ids) < limit:
            raise ValueError(
                f"{prompt.origin} has {len(ids)} tokens; this model takes 1 to {limit - 1}."
            )
        return cls(prompt, ids, min(prompt.budget(cap), limit - len(ids)))


def batched(jobs: Iterable[Job], size: int, limit: int) -> Iterator[list[Job]]:
    """Every row runs for as long as its batch does, and must stay within the context."""
    batch: list[Job] = []
    for job in jobs:
        grown = [*batch, job]
        end = max(len(each.ids) for each in grown) + max(each.budget for each in grown)
        if batch and (len(grown) > size or end > limit):
            yield batch
            grown = [job]
        batch = grown
    if batch:
        yield batch


def left_padded(prompts: list[list[int]], device: torch.device) -> dict[str, torch.Tensor]:
    width = max(map(len, prompts))
    ids = torch.tensor([[-1] * (width - len(row)) + row for row in prompts], device=device)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}


def decoding(temperature: float) -> dict[str, Any]:
    """The arguments of generate() for a temperature, where 0 is greedy."""
    return {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}


def eos_ids(model: Any) -> list[int | None]:
    eos = model.generation_config.eos_token_id
    return eos if isinstance(eos, list) else [eos]


def until_eos(model: Any, tokens: list[int]) -> list[int]:
    """`tokens` up to and with the model's first EOS."""
    ends = eos_ids(model)
    return tokens[: next((i + 1 for i, token in enumerate(tokens) if token in ends), len(tokens))]
