"""The log probabilities of an answer's tokens, for a request that asks for them."""

import math
from typing import Any

from torch import Tensor

from hf_hybrid_spec.hf.vocabulary import Vocabulary

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Logprob(dict[str, Any]):
    """One token's log probability and its alternatives, in the form of OpenAI's chat."""

    offset = 0  # where the token begins in the reply's text


class LogprobRecorder:
    """A logits processor that keeps each new token's distribution until the reply takes it."""

    def __init__(self, vocabulary: Vocabulary, alternatives: int) -> None:
        self._vocabulary = vocabulary
        self._alternatives = alternatives
        self._distributions: dict[int, Tensor] = {}  # by the token's place in the answer
        self._prompt_length = math.inf  # which the first call shows

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self._prompt_length = min(self._prompt_length, ids.shape[1])
        place = int(ids.shape[1] - self._prompt_length)
        self._distributions[place] = scores[0].log_softmax(0)
        return scores

    def take(self, place: int, token: int, offset: int) -> Logprob:
        """The report on the `token` that was chosen at this place."""
        distribution = self._distributions.pop(place).cpu()
        likeliest = distribution.topk(self._alternatives).indices.tolist()
        alternatives = [self._entry(other, distribution) for other in likeliest]
        logprob = Logprob(self._entry(token, distribution), top_logprobs=alternatives)
        logprob.offset = offset
        return logprob

    def _entry(self, token: int, distribution: Tensor) -> dict[str, Any]:
        spelled = self._vocabulary.spellings.decode_bytes([token])
        return {
            "token": spelled.decode(errors="replace"),
            "bytes": [*spelled],
            "logprob": max(_IMPOSSIBLE, float(distribution[token])),
        }
