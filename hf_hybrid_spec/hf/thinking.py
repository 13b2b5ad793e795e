"""Ending a model's reasoning when its budget of tokens is spent."""

from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.hf.text import LONGEST_CHARACTER


class ThinkingBudget:
    """A logits processor that forces the closing tag. It keeps no state, and is idle elsewhere."""

    def __init__(
        self, tokenizer: Any, prompt_length: int, budget: int, opening: str, closing: str
    ) -> None:
        """`opening` is empty if the prompt has opened the reasoning."""
        self._tokenizer, self._start = tokenizer, prompt_length
        self._opening, self._closing = opening.strip(), closing.strip()
        self._forced = tokenizer.encode(closing, add_special_tokens=False)
        self._budget = budget + len(tokenizer.encode(opening, add_special_tokens=False))

    def may_act(self, columns: int) -> bool:
        beyond = columns - self._start - self._budget
        return 0 <= beyond < LONGEST_CHARACTER + len(self._forced)

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if not self.may_act(ids.shape[1]):
            return scores
        scores = scores.clone()
        for row, answer in zip(scores, ids[:, self._start :].tolist(), strict=True):
            if (token := self._next_token(answer)) is not None:
                row.fill_(-torch.inf)[token] = 0
        return scores

    def _next_token(self, answer: list[int]) -> int | None:
        """The tag begins at the budget, or after it once a character is whole."""
        for length in range(self._budget, min(len(answer) + 1, self._budget + LONGEST_CHARACTER)):
            text = self._tokenizer.decode(answer[:length])
            if not text.endswith("\N{REPLACEMENT CHARACTER}"):
                is_open = text.lstrip().startswith(self._opening) and self._closing not in text
                written = len(answer) - length
                return self._forced[written] if is_open and written < len(self._forced) else None
        return None
