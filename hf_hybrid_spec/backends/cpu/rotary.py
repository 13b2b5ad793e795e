"""The angles by which queries and keys are turned to their positions."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.backends.modules import Unsupported
from hf_hybrid_spec.target import compat

STATIC_ROPES = ("default", "linear", "llama3", "yarn", "proportional")


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Tensor  # one for each pair of a head's floats that turns
    scale: float
    # LongRoPE has other frequencies for a pass that reaches this position.
    long: tuple[int, Tensor] | None = None
    # Ministral 3 scales a query by 1 + beta * log(1 + position // period). These are the two.
    growth: tuple[float, int] | None = None

    @classmethod
    def of(cls, module: Any, kind: str | None = None) -> "Rotary":
        """Reads a rotary embedding, which may have a table for each `kind` of layer."""
        rope = module.rope_type[kind] if kind else module.rope_type
        prefix = f"{kind}_" if kind else ""
        frequencies = getattr(module, f"{prefix}inv_freq")
        if not frequencies.is_cpu:
            raise Unsupported("the model is not on the CPU")
        table = cls(frequencies.float().flatten(), getattr(module, f"{prefix}attention_scaling"))
        if rope in STATIC_ROPES:
            return table
        if rope != "longrope" or kind:
            raise Unsupported(f"the frequencies of {rope} rope are not known to be static")
        switch = module.config.rope_parameters["original_max_position_embeddings"]
        long = getattr(module, "long_inv_freq", None)  # left by a pass that needed them
        if long is None:
            long = compat.rope_frequencies(module.config, rope, switch + 1)
        short = module.original_inv_freq.float().view_as(frequencies)
        return replace(table, frequencies=short, long=(switch, long.float().view_as(short)))

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)

    def angles(self, positions: Tensor, last_positions: list[int]) -> Tensor:
        """The cosines and then the sines, [tokens, width], rounded as Transformers rounds them.

        `positions` is [tokens, 1], and `last_positions` has the last position of each token's pass.
        """
        frequencies = self.frequencies
        if self.long is not None:
            switch, long_frequencies = self.long
            is_long = positions.new_tensor(last_positions)[:, None] >= switch
            frequencies = long_frequencies.where(is_long, frequencies)
        radians = positions * frequencies
        angles = torch.cat([radians.cos(), radians.sin()], 1).mul_(self.scale)
        if self.growth is not None:
            beta, period = self.growth
            angles *= 1 + beta * (1 + (positions / period).floor()).log()
        return angles
