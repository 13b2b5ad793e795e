"""Any `CandidateGenerator` as a policy for our loop."""

from itertools import takewhile
from typing import Any

from torch import Tensor

from hf_hybrid_spec.engine.sequence import Transcript
from hf_hybrid_spec.engine.verifier import Verifier
from hf_hybrid_spec.policy.draft import EXTERNAL, Draft, Outcome


class ExternalPolicy:
    """One row, one chain. A draft is cut where it leaves the vocabulary or the room."""

    def __init__(
        self, generator: Any, transcript: Transcript, verifier: Verifier, vocab_size: int
    ) -> None:
        self._generator, self._transcript, self._verifier = generator, transcript, verifier
        self._vocabulary = range(vocab_size)

    def allocate(self, room: dict[int, int]) -> dict[int, Draft]:
        ids = self._transcript.row_ids(0)
        result = self._generator.get_candidates(ids)
        candidates = result[0] if isinstance(result, tuple | list) and result else None
        if not (isinstance(candidates, Tensor) and candidates.ndim == 2 and len(candidates) == 1):
            raise TypeError(
                f"{type(self._generator).__name__}.get_candidates must return a pair: the ids "
                "followed by the draft, as a [1, length] tensor, and logits or None."
            )
        tokens = candidates[0, ids.shape[1] :][: room[0]].long().tolist()
        return {0: Draft.chain(list(takewhile(self._vocabulary.__contains__, tokens)), EXTERNAL)}

    def observe(self, outcomes: dict[int, Outcome]) -> None:
        verdict = self._verifier.last
        if verdict is not None:  # the prefill verified no draft
            ids, matches = self._transcript.row_ids(0), len(outcomes[0].path)
            self._generator.update_candidate_strategy(ids, verdict.logits.float(), matches)
