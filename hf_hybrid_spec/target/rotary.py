"""Turning heads by their positions in plain PyTorch, as Llama does."""

import torch
from torch import Tensor

Angles = tuple[Tensor, Tensor]  # cosines and sines, each [rows, tokens, the part that turns]


def rotated(heads: Tensor, angles: Angles, head_axis: int = 1) -> Tensor:
    """The first half of the part that turns is turned with its second half."""
    cos, sin = (table.unsqueeze(head_axis) for table in angles)
    turning, rest = heads[..., : cos.shape[-1]], heads[..., cos.shape[-1] :]
    first, second = turning.chunk(2, -1)
    turned = turning * cos + torch.cat([-second, first], -1) * sin
    return torch.cat([turned, rest], -1) if rest.shape[-1] else turned
