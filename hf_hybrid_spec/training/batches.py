"""Token lists into a padded batch, and generated rows back into token lists."""

from typing import Any

import torch


def left_padded(prompts: list[list[int]], device: torch.device) -> dict[str, torch.Tensor]:
    width = max(map(len, prompts))
    ids = torch.tensor([[-1] * (width - len(row)) + row for row in prompts], device=device)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}


def until_eos(model: Any, tokens: list[int]) -> list[int]:
    """`tokens` up to and with the model's first EOS."""
    eos = model.generation_config.eos_token_id
    ends = eos if isinstance(eos, list) else [eos]
    return tokens[: next((i + 1 for i, token in enumerate(tokens) if token in ends), len(tokens))]
