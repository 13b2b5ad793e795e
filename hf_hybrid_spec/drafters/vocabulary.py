"""Between a drafter's vocabulary and its target's, which may be larger or padded otherwise."""

import torch
from torch import Tensor

from hf_hybrid_spec.target.vocabulary import MAX_PADDING


def is_same_vocabulary(draft_size: int, target_size: int) -> bool:
    """Whether the two sizes differ by no more than padding would explain."""
    return abs(target_size - draft_size) <= min(MAX_PADDING, target_size // 50)


def within(ids: Tensor, size: int) -> Tensor:
    """`ids`, with token 0 standing in for those that a table of this size lacks."""
    return ids.masked_fill(ids >= size, 0)


def resized(logits: Tensor, size: int) -> Tensor:
    """`logits` [..., vocabulary] cut to `size` tokens, or filled up with impossible ones."""
    extra = size - logits.shape[-1]
    return torch.nn.functional.pad(logits, (0, extra), value=-torch.inf) if extra else logits


def spread(logits: Tensor, offsets: Tensor, size: int) -> Tensor:
    """`logits` [tokens, draft vocabulary] over `size` tokens. Token i goes to i + offsets[i]."""
    ids = offsets + torch.arange(len(offsets), device=offsets.device)
    return logits.new_full((len(logits), size), -torch.inf).index_copy_(1, ids, logits)


def soft_capped(logits: Tensor, cap: float | None) -> Tensor:
    return torch.tanh(logits / cap) * cap if cap else logits
