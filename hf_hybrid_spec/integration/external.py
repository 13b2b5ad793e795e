"""Any `CandidateGenerator` as a policy for the engine."""

from itertools import takewhile
from typing import Any

from torch import Tensor

from hf_hybrid_spec.engine.sequence import Sequence
from hf_hybrid_spec.models.model_runner import ModelRunner
from hf_hybrid_spec.policy.draft import EXTERNAL, Draft, Id, Outcome
from hf_hybrid_spec.policy.protocols import Policy


class ExternalPolicy(Policy):
    """One row, one chain. A draft is cut where it leaves the vocabulary or is too long."""

    def __init__(
        self, generator: Any, sequence: Sequence, runner: ModelRunner, vocab_size: int, cap: int
    ) -> None:
        super().__init__()
        self._generator, self._sampler, self._runner = generator, sequence.sampler, runner
        self._vocabulary, self._cap = range(vocab_size), cap

    def propose(self, max_depth: dict[Id, int]) -> dict[Id, Draft]:
        ids = self._sampler.ids()
        result = self._generator.get_candidates(ids)
        candidates = result[0] if isinstance(result, tuple | list) and result else None
        if not (isinstance(candidates, Tensor) and candidates.ndim == 2 and len(candidates) == 1):
            raise TypeError(
                f"{type(self._generator).__name__}.get_candidates must return a pair: the ids "
                "followed by the draft, as a [1, length] tensor, and logits or None."
            )
        tokens = candidates[0, ids.shape[1] :][: min(max_depth[0], self._cap)].long().tolist()
        return {0: Draft.chain(list(takewhile(self._vocabulary.__contains__, tokens)), EXTERNAL)}

    def observe(self, outcomes: dict[Id, Outcome], seconds: float | None = None) -> None:
        if (forward := self._runner.last) is not None:  # the prefill verified no draft
            ids, matches = self._sampler.ids(), len(outcomes[0].path)
            self._generator.update_candidate_strategy(ids, forward.logits[None].float(), matches)
