"""Running a head on its own outputs for several steps, from every row of a text at once."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from hf_hybrid_spec.drafters.eagle3.head import Eagle3Head

STEPS = 3
DECAY = 0.8  # what each step's loss weighs, against the step before


def unrolled(
    head: Eagle3Head, features: Tensor, embedded: Tensor, steps: int, first: int = 0
) -> Iterator[Tensor]:
    """Each step's logits, with teacher-forced tokens, for the drafts from row `first` on.

    Row t of the inputs has the features at t and the embedding of token t + 1. At step j, the draft
    from row t sees the real rows up to t and its own j nodes. Each step has one draft fewer.
    """
    states, embedded = head.project(features)[None], embedded[None]
    rows = torch.arange(len(features), device=features.device)
    keys, values = head.keys_and_values(states, embedded, rows[None])
    states, roots = states[:, first:], rows[first:]
    sees = rows <= roots[:, None]
    for step in range(min(steps, len(roots))):
        count = len(roots) - step
        inputs = states[:, :count], embedded[:, first + step :], rows[None, first + step :]
        if step:
            new_keys, new_values = head.keys_and_values(*inputs)
            keys, values = torch.cat([keys, new_keys], 2), torch.cat([values, new_values], 2)
            sees = torch.cat([sees[:count], roots[:count] == roots[:count, None]], 1)
        states = head(*inputs, keys, values, sees)
        yield head.logits(states[0])


class Student(nn.Module):
    def __init__(self, head: Eagle3Head) -> None:
        super().__init__()
        self.head = head

    def forward(
        self, features: Tensor, embedded: Tensor, tokens: Tensor, shares: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The summed soft cross-entropy, and each step's counts: rows that agree, and all rows."""
        loss, counts = features.new_zeros(()), features.new_zeros(STEPS, 2)
        steps = unrolled(self.head, features, embedded, STEPS, len(features) - len(tokens))
        for step, logits in enumerate(steps):
            wanted = logits.float().log_softmax(1).gather(1, tokens[step:])
            loss = loss - DECAY**step * (shares[step:] * wanted).sum()
            counts[step, 0] = (logits.argmax(1) == tokens[step:, 0]).sum()
            counts[step, 1] = len(logits)
        return loss, counts
