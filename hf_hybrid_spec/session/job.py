"""The one description of a row's work, whether a call, a request or a row of a file asks for it."""

from collections.abc import Sequence as Listed
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_hybrid_spec.engine.reports import TokenLogprobs
from hf_hybrid_spec.engine.sampler import KeyedNoise, Sampler, SamplingConfig
from hf_hybrid_spec.engine.sequence import Sequence, Stopping
from hf_hybrid_spec.policy.draft import Id, TopK
from hf_hybrid_spec.policy.sources.grammar import Grammar
from hf_hybrid_spec.policy.speculator import Speculator


class Alone(NamedTuple):
    """Why a job cannot share passes with others, and the arguments that generate() runs it with."""

    reason: str
    arguments: dict[str, Any]
    media: dict[str, Any]  # apart from those, so that their owner can free them


@dataclass(eq=False)
class Job:
    """One row. Jobs with any mix of these settings can share a pass."""

    tokens: list[int]
    budget: int  # the most new tokens
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    stopping: Stopping = field(default_factory=Stopping)
    # With a seed, a sampled job's tokens do not depend on what runs beside it. Without one it
    # draws from PyTorch's global stream, as plain decoding does.
    seed: int | None = None
    stream: int = 0  # tells apart the jobs that share a seed
    prediction: Listed[Listed[int]] = ()  # texts that the output may copy
    grammar: Grammar | None = None  # a view of the grammar that one of the processors enforces
    ids: Tensor | None = None  # [1, columns] as the processors are to see them, if not `tokens`
    salt: str | None = None  # a job shares its history and prefixes only with those of equal salt
    alternatives: int | None = None  # if set, it gets log probabilities, each with so many others
    alone: Alone | None = None  # if set, it takes the place of `sampling` and `stopping`
    is_cancelled: bool = False  # any thread may set this, and the job then ends at the next step

    def begin(self, id: Id, speculator: Speculator, device: torch.device) -> Sequence:
        """The engine's state for this job. This indexes the prediction, which can take a while."""
        request = speculator.request(
            id, self.tokens, self.budget, self.prediction, self.grammar, self.salt
        )
        ids = torch.tensor([self.tokens], device=device) if self.ids is None else self.ids
        noise = None
        if self.sampling.sample and self.seed is not None:
            noise = KeyedNoise(self.seed, self.stream)
        sequence = Sequence(request, Sampler(request, ids, self.sampling, noise), self.stopping)
        sequence.report.alternatives = self.alternatives
        return sequence


@dataclass(frozen=True)
class Update:
    """What one step has done for one job."""

    job: Job
    tokens: list[int] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)  # who drafted each token
    tops: list[TopK] = field(default_factory=list)  # the likeliest tokens in each one's place
    is_last: bool = False  # whether the job has ended, failed or been cancelled
    error: Exception | None = None
    reused: int = 0  # the tokens of its prompt that were found in the prefix cache
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # if the job asks for them
