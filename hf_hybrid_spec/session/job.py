"""What a session is given for each row, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from hf_hybrid_spec.engine.sampler import SamplingConfig
from hf_hybrid_spec.engine.sequence import Stopping
from hf_hybrid_spec.policy.draft import Id, TopK
from hf_hybrid_spec.policy.sources.grammar import Grammar


@dataclass(frozen=True)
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
    prediction: Sequence[Sequence[int]] = ()  # texts that the output may copy
    grammar: Grammar | None = None  # a view of the grammar that one of the processors enforces
    ids: Tensor | None = None  # [1, columns] as the processors are to see them, if not `tokens`
    salt: str | None = None  # a job shares its history and prefixes only with those of equal salt


@dataclass(frozen=True)
class Update:
    """What one step has done for one job."""

    id: Id
    tokens: list[int]
    sources: list[str]  # who drafted each token
    tops: list[TopK]  # the target's likeliest tokens in each one's place
    is_last: bool  # whether the job has ended, failed or been cancelled
    error: Exception | None = None
    reused: int = 0  # the tokens of its prompt that were found in the prefix cache
