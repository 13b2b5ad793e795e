"""The options of OpenAI's API, in the terms of Transformers' generate()."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.engine.sampler import Processor

WARPERS = ("temperature", "top_p", "top_k", "min_p")
_COLDEST = 1e-5  # a lower temperature is greedy


@dataclass
class Arguments:
    """What generate() is told for one answer. The generation config settles the rest."""

    settings: dict[str, Any] = field(default_factory=dict)  # as a GenerationConfig names them
    processors: list[Processor] = field(default_factory=list)  # beside those that the config makes
    criteria: list[Callable[..., Tensor]] = field(default_factory=list)  # likewise
    media: dict[str, Any] = field(default_factory=dict)  # the model's inputs beside the ids

    def add_bias(self, logit_bias: dict[int, float]) -> None:
        if not logit_bias:
            return
        biases = dict(self.settings.get("sequence_bias", {}))
        for token, bias in logit_bias.items():
            biases[token,] = biases.get((token,), 0.0) + bias
        self.settings["sequence_bias"] = biases

    def add_penalties(self, presence: float | None, frequency: float | None) -> None:
        if presence or frequency:
            self.processors.append(Penalties(presence or 0.0, frequency or 0.0))


@dataclass
class Penalties:
    """OpenAI's penalties. They count the answer's tokens, and not the prompt's."""

    presence: float
    frequency: float
    start: float = math.inf  # the prompt's length; the first call shows it, if it is not set

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self.start = int(min(self.start, ids.shape[1]))
        return self.after_answers(ids[:, self.start :], scores)

    def after_answers(self, answers: Tensor, scores: Tensor) -> Tensor:
        """The `answers` are [rows, columns], and may be padded with negative numbers."""
        is_token = (answers >= 0).to(scores.dtype)
        counts = torch.zeros_like(scores).scatter_add_(1, answers.clamp(min=0), is_token)
        return scores - (self.frequency * counts + self.presence * (counts > 0))


def sampling_settings(warpers: dict[str, Any], samples: bool, checkpoint: Any) -> dict[str, Any]:
    """Transformers' settings for a request's `temperature`, `top_p`, `top_k` and `min_p`."""
    if not samples or warpers.get("temperature", 1) < _COLDEST:
        return {"do_sample": False}
    top_k = max(warpers.get("top_k", checkpoint.top_k or 0), 0)  # Transformers would take 50
    return warpers | {"do_sample": True, "top_k": top_k}
