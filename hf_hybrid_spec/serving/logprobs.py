"""The log probabilities of an answer's tokens, for a request that asks for them."""

from typing import Any

from hf_hybrid_spec.engine.reports import IMPOSSIBLE, TokenLogprobs
from hf_hybrid_spec.hf.vocabulary import Vocabulary


class Logprob(dict[str, Any]):
    """One token's log probability and its alternatives, in the form of OpenAI's chat."""

    offset = 0  # where the token begins in the reply's text


def spelled_out(vocabulary: Vocabulary, logprobs: TokenLogprobs, offset: int = 0) -> Logprob:
    def entry(token: int, value: float) -> dict[str, Any]:
        spelled = vocabulary.spellings.decode_bytes([token])
        logprob = max(IMPOSSIBLE, value)
        return {"token": spelled.decode(errors="replace"), "bytes": [*spelled], "logprob": logprob}

    chosen, *others = (entry(token, value) for token, value in logprobs)
    report = Logprob(chosen, top_logprobs=others)
    report.offset = offset
    return report
