"""DFlash2's two additions: convolutions along the block, and a selector among its likely tokens."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from hf_hybrid_spec.drafters.dflash.config import DFlash2Parts


class BlockConvolution(nn.Module):
    """Two causal convolutions, one before a step of a layer and one after it.

    A kernel is the sum of a fixed part for each channel, and a part for each group of channels
    that is computed from the step's input.
    """

    def __init__(self, parts: DFlash2Parts, width: int) -> None:
        super().__init__()
        self.taps, self.group_size = parts.taps, parts.group_size
        groups = width // parts.group_size
        self.base_kernel = nn.Parameter(torch.zeros(2, parts.taps, width))
        self.kernel_projection = nn.Linear(width, 2 * parts.taps * groups, bias=False)

    def forward(self, step: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        by_group = self.kernel_projection(inputs).unflatten(2, (2, self.taps, -1))
        kernels = self.base_kernel + by_group.repeat_interleave(self.group_size, 4)
        before, after = kernels.unbind(2)  # each [rows, block, taps, width]
        return self._convolve(step(self._convolve(inputs, before)), after)

    def _convolve(self, states: Tensor, kernels: Tensor) -> Tensor:
        mixed = states * kernels[:, :, 0]
        for tap in range(1, self.taps):
            mixed[:, tap:] += states[:, :-tap] * kernels[:, tap:, tap]
        return mixed


class CandidateSelector(nn.Module):
    """Rescores a place's likeliest tokens by the token before them, and rules out all others."""

    def __init__(self, parts: DFlash2Parts, width: int, vocab_size: int) -> None:
        super().__init__()
        self.candidates = parts.candidates
        self.predecessor_codebook = nn.Parameter(torch.zeros(vocab_size, parts.selector_rank))
        self.successor_codebook = nn.Parameter(torch.zeros(vocab_size, parts.selector_rank))
        self.hidden_projection = nn.Linear(width, parts.selector_rank, bias=False)

    def forward(self, logits: Tensor, states: Tensor, previous: Tensor) -> Tensor:
        """The new `logits` [places, vocabulary]."""
        scores, tokens = logits.topk(self.candidates)
        query = self.predecessor_codebook[previous] * self.hidden_projection(states)
        fit = (self.successor_codebook[tokens] * query[:, None]).sum(2)
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens, (scores + fit).to(logits))
