"""Keeping the distribution of each new token, for a caller who wants it back.

It is taken once a pass, for all rows together, so no row waits for another or for a read.
"""

from collections import deque
from dataclasses import dataclass, field

import torch
from torch import Tensor

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for a log probability of minus infinity, which JSON lacks
# A token with its log probability, and then the likeliest tokens in its place with theirs.
TokenLogprobs = list[tuple[int, float]]


@dataclass
class Report:
    """What one sequence keeps. Its tensors are [vocab], and are filed by the token's place."""

    alternatives: int | None = None  # how many go with each log probability; None asks for none
    wants_logits: bool = False
    wants_scores: bool = False
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # of the model's own logits
    logits: dict[int, Tensor] = field(default_factory=dict)
    scores: dict[int, Tensor] = field(default_factory=dict)  # as far as choosing has left them

    @property
    def wants_tensors(self) -> bool:
        return self.wants_logits or self.wants_scores

    def keep_logits(self, start: int, logits: Tensor) -> None:
        """Those [tokens, vocab] from the place `start` on, as far as they will be needed."""
        for place, row in enumerate(logits, start):
            if self.wants_logits or (self.wants_scores and place not in self.scores):
                self.logits[place] = row


def logprobs_of(logits: Tensor, tokens: list[int], alternatives: int) -> list[TokenLogprobs]:
    """For each of `logits` [places, vocab], the report on the token that stands there."""
    distributions = logits.float().log_softmax(1)
    chosen = torch.tensor(tokens, device=logits.device)[:, None]
    listed = torch.cat([chosen, distributions.topk(alternatives).indices], 1).int()
    values = distributions.gather(1, listed.long()).view(torch.int32)
    listed, values = torch.stack([listed, values]).cpu()  # in one read
    rows = zip(listed.tolist(), values.view(torch.float32).tolist(), strict=True)
    return [list(zip(*row, strict=True)) for row in rows]


class LogprobRecorder:
    """A logits processor that does the same for one row which generate() runs alone."""

    def __init__(self, alternatives: int | None) -> None:
        self._alternatives = alternatives
        self._untaken = deque[Tensor]()

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self._untaken.append(scores[0].clone())
        return scores

    def take(self, tokens: list[int]) -> list[TokenLogprobs]:
        """The reports on the next tokens that have been chosen, if any are asked for."""
        if self._alternatives is None or not tokens:
            return []
        logits = torch.stack([self._untaken.popleft() for _ in tokens])
        return logprobs_of(logits, tokens, self._alternatives)
