"""Choosing the next token from the target's logits, as plain decoding does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.engine.logits import Verdict
from hf_hybrid_spec.engine.sequence import Transcript

Processor = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Choice:
    """How a call turns logits into a token."""

    processors: Processor | None = None
    stateless: Sequence[Sequence[Processor]] = ()  # by row: those that may be called at any time
    sample: bool = False
    keep_scores: bool = False
    keep_logits: bool = False


class KeyedNoise:
    """Gumbel noise that depends on a seed, the row and the position, but not on how passes fell.

    The draft model sees the same noise, so where it agrees with the target it draws the same token.
    """

    def __init__(self) -> None:
        self._seed = int(torch.randint(2**62, ()))  # from the global stream, which users seed
        self._drawn: dict[tuple[int, int], Tensor] = {}

    def add(self, scores: Tensor, row: int, position: int, final: bool) -> Tensor:
        noise = self._drawn.pop((row, position), None)
        if noise is None:
            (seed,) = np.random.SeedSequence([self._seed, row, position]).generate_state(1, "u8")
            generator = torch.Generator(scores.device).manual_seed(int(seed))
            uniform = torch.empty_like(scores).uniform_(generator=generator)
            # The winners come from near zero, where the uniform's steps are finest for `log1p`.
            noise = -(-(-uniform.clamp_(min=2.0**-25)).log1p_()).log_()
        if not final:
            self._drawn[row, position] = noise
        return scores + noise


class Chooser:
    def __init__(self, choice: Choice, transcript: Transcript, lockstep: bool, keyed: bool) -> None:
        """Without `keyed`, sampling draws from the global stream just as plain decoding does."""
        self._choice, self._transcript, self._in_step = choice, transcript, lockstep
        self._noise = KeyedNoise() if choice.sample and keyed else None
        self.scores: tuple[Tensor, ...] | None = () if choice.keep_scores else None
        self.logits: tuple[Tensor, ...] | None = () if choice.keep_logits else None
        self.samples = choice.sample
        self.is_argmax = not (
            choice.processors or choice.sample or choice.keep_scores or choice.keep_logits
        )

    def choose(self, verdict: Verdict, nodes: dict[int, int]) -> list[int]:
        """The token after each row's node. In step, `nodes` has every row, in order."""
        if self.is_argmax:
            return [verdict.best(row, node) for row, node in nodes.items()]
        groups = [list(nodes)] if self._in_step else [[row] for row in nodes]
        tokens = [self._choose(rows, [verdict.at(r, nodes[r]) for r in rows]) for rows in groups]
        return torch.cat(tokens).tolist()

    def preview(self, logits: Tensor, row: int, ahead: list[int]) -> Tensor:
        """Scores whose argmax is the token that a target with these logits would emit."""
        scores = self._as_scores([logits])
        if self._choice.processors:
            scores = self._process_row(scores, row, ahead)
        if self._noise is None:
            return scores[0]
        position = len(self._transcript.tokens[row]) + len(ahead)
        return self._noise.add(scores[0], row, position, final=False)

    def _as_scores(self, logits: list[Tensor]) -> Tensor:
        return torch.stack(logits).to(self._transcript.prompt.device, torch.float32)

    def _process_row(self, scores: Tensor, row: int, ahead: list[int]) -> Tensor:
        ids = self._transcript.row_ids(row, ahead)
        for processor in self._choice.stateless[row]:
            scores = processor(ids, scores)
        return scores

    def _choose(self, rows: list[int], logits: list[Tensor]) -> Tensor:
        transcript = self._transcript
        scores = raw = self._as_scores(logits)
        if self._choice.processors and len(rows) == len(transcript.tokens):
            scores = self._choice.processors(transcript.batch_ids(transcript.tokens), raw)
        elif self._choice.processors:  # rows only part ways if all processors are stateless
            scores = self._process_row(raw, rows[0], [])
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (raw,)
        if not self._choice.sample:
            return scores.argmax(1)
        if self._noise is None:
            return torch.multinomial(scores.softmax(1), 1)[:, 0]
        if not scores.amax(1).isfinite().all():
            raise RuntimeError("Cannot sample: the scores hold `nan` or `inf`, or allow no token.")
        noisy = [
            self._noise.add(own, row, len(transcript.tokens[row]), final=True)
            for row, own in zip(rows, scores, strict=True)
        ]
        return torch.stack(noisy).argmax(1)
