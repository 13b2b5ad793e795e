"""The prompts of a call, and the tokens chosen after them."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Transcript:
    def __init__(self, prompt: Tensor, mask: Tensor | None) -> None:
        self.prompt = prompt  # [rows, columns], padding included
        # A mask is longer than the ids where a cache holds text that the ids leave out.
        self.mask = torch.ones_like(prompt) if mask is None else mask[:, -prompt.shape[1] :]
        self.tokens: list[list[int]] = [[] for _ in prompt]

    def prompts(self) -> list[list[int]]:
        """Each row's prompt without its padding."""
        masks = self.mask.to(self.prompt.device) != 0
        return [ids[mask].tolist() for ids, mask in zip(self.prompt, masks, strict=True)]

    def batch_ids(self, tokens: Sequence[Sequence[int]]) -> Tensor:
        """The prompts followed by equally many tokens each."""
        return torch.cat([self.prompt, self._tensor(tokens)], 1)

    def row_ids(self, row: int, ahead: Sequence[int] = ()) -> Tensor:
        """[1, columns]: one row's prompt, its tokens so far, and `ahead`."""
        new = self._tensor([[*self.tokens[row], *ahead]])
        return torch.cat([self.prompt[row : row + 1], new], 1)

    def _tensor(self, tokens: Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(tokens, dtype=torch.long, device=self.prompt.device)
