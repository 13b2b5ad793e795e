"""Choosing a sequence's next token from the target's logits, as plain decoding does."""

import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from hashlib import blake2b
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.policy.draft import Path
from hf_hybrid_spec.policy.native.library import library
from hf_hybrid_spec.policy.request import Request

Processor = Callable[[Tensor, Tensor], Tensor]
NO_TOKEN = -1
CANNOT_SAMPLE = "Cannot sample: the scores hold `nan` or `inf`, or allow no token."
_ODD = -0x61C88647, 0x21F0AAAD, 0x735A2D97, 0x7FEB352D  # multipliers that mix 32 bits well


def draw_seed() -> int:
    """A seed from PyTorch's global stream, which users seed themselves."""
    return int(torch.randint(2**62, (), device="cpu"))


def hashed_seed(*parts: int | str) -> int:
    """A seed that follows from these parts, and is unrelated to that of any others."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest())


def sample_seed(seed: int, sample: int) -> int:
    """The seed of one of a request's samples. The first has the request's own."""
    return hashed_seed(seed, sample) if sample else seed % 2**64


class KeyedNoise:
    """Gumbel noise that depends on a seed, the row and the position, but not on how passes fell.

    The draft model sees the same noise, so where it agrees with the target it draws the same token.
    """

    def __init__(self, seed: int, row: int) -> None:
        self._prefix = f"{seed} {row} "
        self._drawn: dict[int, Tensor] = {}

    def key(self, position: int) -> tuple[int, ...]:
        """The two signed 32-bit numbers from which a position's noise is made."""
        digest = blake2b(f"{self._prefix}{position}".encode(), digest_size=8).digest()
        return struct.unpack("<2i", digest)

    def at(self, position: int, like: Tensor) -> Tensor:
        """The noise [vocab] for a position. It is kept until that token is drawn."""
        if position not in self._drawn:
            first, second = self.key(position)
            self._drawn[position] = gumbel(first, second, like)
        return self._drawn[position]

    def forget(self, position: int) -> None:
        self._drawn.pop(position, None)


class StreamNoise:
    """The Gumbel noise of plain sampling's coming draws, read ahead on a copy of the global stream.

    On a CPU, `torch.multinomial` divides the probabilities by one exponential number each, and
    takes the largest. If that changes, or other code draws in between, only the drafts suffer.
    """

    def __init__(self, position: int) -> None:
        """The global stream's next draw is that of the token at `position`."""
        self._first, self._drawn = position, list[Tensor]()
        self._stream = torch.default_generator.clone_state()

    def at(self, position: int, like: Tensor) -> Tensor:
        while self._first + len(self._drawn) <= position:
            exponential = torch.empty_like(like).exponential_(generator=self._stream)
            self._drawn.append(exponential.log_().neg_())
        return self._drawn[position - self._first]


def gumbel(first: Tensor | int, second: Tensor | int, like: Tensor) -> Tensor:
    """Gumbel noise: [vocab] for the two halves of one key, or [keys, vocab] for halves [keys, 1].

    It hashes the key with each token, so any number of keys take the same few kernels.
    """
    tokens = torch.arange(like.shape[-1], dtype=torch.int32, device=like.device)
    return gumbel_of(tokens, first, second)


def gumbel_of(tokens: Tensor, first: Tensor | int, second: Tensor | int) -> Tensor:
    """The noise of just these 32-bit `tokens`."""
    bits = tokens.mul(_ODD[0]).bitwise_xor(first).mul_(_ODD[1])
    bits.bitwise_xor_((bits >> 16).bitwise_and_(0xFFFF)).add_(second).mul_(_ODD[2])
    bits.bitwise_xor_((bits >> 15).bitwise_and_(0x1FFFF)).mul_(_ODD[3])
    # The winners come from near zero, where the uniform's steps are finest for `log1p`.
    negative = bits.float().abs_().mul_(-(2.0**-31)).clamp_(2.0**-24 - 1, -(2.0**-32))
    return negative.log1p_().neg_().log_().neg_()


def highest(scores: Tensor) -> Tensor:
    """The token of each [vocab], or NO_TOKEN where the scores allow none."""
    best, token = scores.max(-1)
    return token.masked_fill(~best.isfinite(), NO_TOKEN)


def draw_on_cpu(samplers: Sequence["Sampler"], scores: Tensor) -> list[int]:
    """The next token of rows with keyed noise, from their scores [rows, vocab], or NO_TOKEN."""
    keys = []
    for sampler in samplers:
        assert sampler.noise is not None
        keys.append(sampler.noise.key(sampler.request.generated))
        sampler.noise.forget(sampler.request.generated)
    scores = scores.float().contiguous()
    maxima, halves = scores.amax(1), np.array(keys, np.int32)
    tokens = np.empty(len(keys), np.int32)
    library().draw_tokens(
        scores.data_ptr(), *scores.shape, maxima.data_ptr(), halves.ctypes.data, tokens.ctypes.data
    )
    return tokens.tolist()


@dataclass(frozen=True)
class Stage:
    """A stateless processor, and the places that one call of it can serve.

    Those have equal `key`s of their numbers of columns; the key None means that it does nothing.
    The call's ids are as long as the longest. A shorter text repeats its last token, and the first
    `skip` columns repeat the one after them.
    """

    processor: Processor
    key: Callable[[int], Hashable]
    reads_tokens: bool = True  # otherwise only the shape of the ids matters
    skip: int = 0
    treats_tokens_alike: bool = False  # so that it may be given only some of their scores
    reads_only_answer: bool = False  # its ids then have NO_TOKEN for the prompt and the padding

    @classmethod
    def by_length(cls, processor: Processor) -> "Stage":
        return cls(processor, lambda columns: (id(processor), columns))


class Masker(Protocol):
    """A processor that only forbids tokens, and can tell in advance which."""

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor: ...

    def masks(self, output: list[int], paths: list[Path]) -> np.ndarray | None:
        """What it would allow after the output and each path, or None if it cannot tell.

        A mask is a row of 64-bit words, with a bit for each token, lowest first.
        """


def only_allowed(masks: Tensor, scores: Tensor) -> Tensor:
    """Apply a `Masker`'s masks, given as bytes."""
    shifts = torch.arange(8, dtype=torch.uint8, device=masks.device)
    bits = (masks[:, :, None] >> shifts).bitwise_and_(1).flatten(1)
    return scores.masked_fill(bits[:, : scores.shape[1]] == 0, -torch.inf)


MASK_STAGE = Stage(only_allowed, lambda _: only_allowed, reads_tokens=False)


@dataclass(frozen=True)
class SamplingConfig:
    sample: bool = False
    processors: Sequence[Processor] = ()  # each is called once for each token, in order
    stateless: Sequence[Processor] = ()  # those of them that may be called at any time
    stage_of: Callable[[Processor], Stage | None] = Stage.by_length
    masker: Masker | None = None  # one of the processors that are not stateless

    @cached_property
    def stages(self) -> list[Stage] | None:
        """None if one of the stateless processors is slow on many places."""
        stages = [stage for stage in map(self.stage_of, self.stateless) if stage is not None]
        return stages if len(stages) == len(self.stateless) else None

    @cached_property
    def all_stages(self) -> list[Stage] | None:
        """A stage for every processor, the masker too. None if one of them has none."""
        others = [processor for processor in self.processors if processor is not self.masker]
        if self.stages is None or len(self.stages) != len(others):
            return None
        stages = iter(self.stages)
        return [MASK_STAGE if each is self.masker else next(stages) for each in self.processors]

    @cached_property
    def split_at_shortlist(self) -> tuple[Sequence[Processor], Sequence[Processor]]:
        """The stateless processors that need the whole vocabulary, and the last few that do not."""
        end = 0
        for count, stage in enumerate(map(self.stage_of, self.stateless), 1):
            if stage is None or not stage.treats_tokens_alike:
                end = count
        return self.stateless[:end], self.stateless[end:]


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

    @property
    def uses_global_stream(self) -> bool:
        return self.config.sample and self.noise is None

    def ids(self, ahead: Sequence[int] = ()) -> Tensor:
        """The ids [1, columns] of the prompt, the tokens so far, and `ahead`."""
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
        if scores.is_cpu:
            return torch.tensor(draw_on_cpu([self], scores[None])[0], device="cpu")
        noise = self.noise.at(self.request.generated, scores)
        self.noise.forget(self.request.generated)
        return highest(scores + noise)

    def preview(self, logits: Tensor, ahead: Sequence[int]) -> Tensor:
        """Scores whose argmax is the token that a target with these logits would emit."""
        scores = self._apply(self.config.stateless, logits, ahead)
        if self.noise is None:
            return scores
        return scores + self.noise.at(self.request.generated + len(ahead), scores)

    def coming_noise(self) -> KeyedNoise | StreamNoise:
        """What `draw` will add to the scores, from the next token on."""
        return self.noise or StreamNoise(self.request.generated)

    def shortlist(self, logits: Tensor, paths: list[Path], count: int) -> tuple[Tensor, Tensor]:
        """As `preview` without its noise, for the `count` likeliest tokens after each path.

        Returns their scores and the tokens, both [paths, count]. Top-p would otherwise sort the
        whole vocabulary for every node.
        """
        early, late = self.config.split_at_shortlist
        if early:
            logits = torch.stack([*map(partial(self._apply, early), logits, paths)])
        scores, tokens = logits.topk(min(count, logits.shape[1]))
        scores.nan_to_num_(0.0, 0.0, -torch.inf)  # some processors raise on NaN
        for processor in late:
            scores = processor(self.prompt.expand(len(paths), -1), scores)
        return scores, tokens

    def _apply(
        self, processors: Sequence[Processor], logits: Tensor, ahead: Sequence[int]
    ) -> Tensor:
        scores = logits[None].to(self.prompt.device, torch.float32, copy=True)
        if processors:
            ids = self.ids(ahead)
            for processor in processors:
                scores = processor(ids, scores)
        return scores[0]
