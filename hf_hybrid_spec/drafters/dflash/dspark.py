"""DSpark's two heads: a bias on the logits from the tokens before, and a chance of acceptance."""

import torch
from torch import Tensor, nn

from hf_hybrid_spec.drafters.dflash.config import DSparkParts


class MarkovHead(nn.Module):
    """A low-rank table of which token follows which, perhaps gated, or with a memory."""

    def __init__(self, parts: DSparkParts, width: int, vocab_size: int, outputs: int) -> None:
        super().__init__()
        rank = parts.markov_rank
        self.kind = parts.markov_kind
        self.markov_w1 = nn.Embedding(vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, outputs, bias=False)
        if self.kind == "gated":
            self.gate_proj = nn.Linear(width + rank, rank)
        if self.kind == "rnn":
            self.joint_proj = nn.Linear(2 * rank + width, 3 * rank)

    def codes(self, states: Tensor, previous: Tensor) -> Tensor:
        """The inputs of `markov_w2` [paths, depth, rank], from the block's `states` on each path.

        `previous` [paths, depth] has the token before each place.
        """
        embedded = self.markov_w1(previous)
        if self.kind == "vanilla":
            return embedded
        if self.kind == "gated":
            return embedded * self.gate_proj(torch.cat([states, embedded], 2)).sigmoid()
        memory = torch.zeros_like(embedded[:, 0])
        codes = []
        for token, state in zip(embedded.unbind(1), states.unbind(1), strict=True):
            keep, update, code = self.joint_proj(torch.cat([memory, token, state], 1)).chunk(3, 1)
            memory = torch.lerp(update.tanh(), memory, keep.sigmoid())
            codes.append(code.tanh())
        return torch.stack(codes, 1)


class ConfidenceHead(nn.Module):
    def __init__(self, parts: DSparkParts, width: int) -> None:
        super().__init__()
        self.reads_token = parts.confidence_reads_token
        self.proj = nn.Linear(width + parts.markov_rank if self.reads_token else width, 1)

    def forward(self, states: Tensor, previous: Tensor, markov_head: MarkovHead) -> Tensor:
        """The chance [places] that the target accepts the token that is drafted at each place."""
        if self.reads_token:
            states = torch.cat([states, markov_head.markov_w1(previous)], 1)
        return self.proj(states)[:, 0].float().sigmoid()
