"""The log probabilities of an answer's tokens, for a request that asks for them."""

import math
from typing import Any

import torch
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
        distribution = self._distributions.pop(place)[None]
        (logprob,) = reports(self._vocabulary, distribution, [token], self._alternatives)
        logprob.offset = offset
        return logprob


def reports(
    vocabulary: Vocabulary, distributions: Tensor, tokens: list[int], alternatives: int
) -> list[Logprob]:
    """For each of `distributions` [places, vocab], the report on the token that stands there."""

    def entry(token: int, value: float) -> dict[str, Any]:
        spelled = vocabulary.spellings.decode_bytes([token])
        logprob = max(_IMPOSSIBLE, value)
        return {"token": spelled.decode(errors="replace"), "bytes": [*spelled], "logprob": logprob}

    chosen = torch.tensor(tokens, device=distributions.device)[:, None]
    listed = torch.cat([chosen, distributions.topk(alternatives).indices], 1)
    rows = zip(listed.tolist(), distributions.gather(1, listed).tolist(), strict=True)
    entries = (list(map(entry, row_tokens, values)) for row_tokens, values in rows)
    return [Logprob(own, top_logprobs=others) for own, *others in entries]
