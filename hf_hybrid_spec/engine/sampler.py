"""Choosing a sequence's next token from the target's logits, as plain decoding does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.policy.request import Request

Processor = Callable[[Tensor, Tensor], Tensor]
NO_TOKEN = -1


def draw_seed() -> int:
    """From the global stream, which users seed."""
    return int(torch.randint(2**62, (), device="cpu"))


class KeyedNoise:
    """Gumbel noise that depends on a seed, the row and the position, but not on how passes fell.

    The draft model sees the same noise, so where it agrees with the target it draws the same token.
    """

    def __init__(self, seed: int, row: int) -> None:
        self._key = seed, row
        self._drawn: dict[int, Tensor] = {}

    def add(self, scores: Tensor, position: int, final: bool) -> Tensor:
        noise = self._drawn.pop(position, None)
        if noise is None:
            (seed,) = np.random.SeedSequence([*self._key, position]).generate_state(1, "u8")
            generator = torch.Generator(scores.device).manual_seed(int(seed))
            uniform = torch.empty_like(scores, dtype=torch.float32).uniform_(generator=generator)
            # The winners come from near zero, where the uniform's steps are finest for `log1p`.
            noise = uniform.clamp_(min=2.0**-25).neg_().log1p_().neg_().log_().neg_()
        if not final:
            self._drawn[position] = noise
        return scores + noise


@dataclass(frozen=True)
class SamplingConfig:
    sample: bool = False
    processors: Sequence[Processor] = ()  # each is called once for each token, in order
    stateless: Sequence[Processor] = ()  # those of them that may be called at any time


@dataclass(frozen=True)
class Sampler:
    """Without `noise`, sampling draws from the global stream just as plain decoding does."""

    request: Request
    prompt: Tensor  # [1, columns], as the processors are to see it: with any padding
    config: SamplingConfig
    noise: KeyedNoise | None = None

    @property
    def is_argmax(self) -> bool:
        return not (self.config.processors or self.config.sample)

    def ids(self, ahead: Sequence[int] = ()) -> Tensor:
        """[1, columns]: the prompt, the tokens so far, and `ahead`."""
        return torch.cat([self.prompt, self.prompt.new_tensor([[*self.request.output, *ahead]])], 1)

    def process(self, logits: Tensor) -> Tensor:
        """The scores [vocab] for the next token."""
        return self._apply(self.config.processors, logits, ())

    def draw(self, scores: Tensor) -> Tensor:
        """A token, or NO_TOKEN where the scores allow none. It does not wait for the device."""
        if not self.config.sample:
            return scores.argmax()
        if self.noise is None:
            return torch.multinomial(scores[None].softmax(1), 1)[0, 0]
        best, token = self.noise.add(scores, self.request.generated, final=True).max(0)
        return token.where(best.isfinite(), NO_TOKEN)

    def preview(self, logits: Tensor, ahead: Sequence[int]) -> Tensor:
        """Scores whose argmax is the token that a target with these logits would emit."""
        scores = self._apply(self.config.stateless, logits, ahead)
        if self.noise is None:
            return scores
        return self.noise.add(scores, self.request.generated + len(ahead), final=False)

    def _apply(
        self, processors: Sequence[Processor], logits: Tensor, ahead: Sequence[int]
    ) -> Tensor:
        scores = logits[None].to(self.prompt.device, torch.float32, copy=True)
        if processors:
            ids = self.ids(ahead)
            for processor in processors:
                scores = processor(ids, scores)
        return scores[0]
