"""The log probabilities of a prompt's own tokens, which evaluations ask for with `echo`."""

from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import Tensor

from hf_hybrid_spec.backends.passes import FEED_TOKENS
from hf_hybrid_spec.backends.table import choose_backend
from hf_hybrid_spec.engine.reports import logprobs_of
from hf_hybrid_spec.hf.text import Detokenizer
from hf_hybrid_spec.policy.draft import Draft
from hf_hybrid_spec.runners.model_runner import ModelRunner
from hf_hybrid_spec.serving.logprobs import Logprob, spelled_out
from hf_hybrid_spec.serving.served import Served
from hf_hybrid_spec.session.setup import Setup
from hf_hybrid_spec.target.notices import Refusal


@torch.no_grad()
def score_prompt(
    served: Served, setup: Setup, ids: list[int], alternatives: int, salt: str | None
) -> list[Logprob]:
    """One for each token. The first has no value, as nothing comes before it."""
    spelled = served.vocabulary.spellings.decode_bytes(ids[:1]).decode(errors="replace")
    logprobs = [Logprob(token=spelled, logprob=None, top_logprobs=None)]
    for logits in _logits(served, setup, ids[:-1], salt) if ids[1:] else ():
        tokens = ids[len(logprobs) :][: len(logits)]
        entries = logprobs_of(logits, tokens, alternatives)
        logprobs += [spelled_out(served.vocabulary, entry) for entry in entries]
    detokenizer, offset = Detokenizer(served.tokenizer), 0
    for logprob, token in zip(logprobs, ids, strict=True):
        logprob.offset = offset
        offset += len(detokenizer.add(token))
    return logprobs


def _logits(served: Served, setup: Setup, ids: list[int], salt: str | None) -> Iterator[Tensor]:
    """Those after each token, a piece at a time. The answer can then start from the prefix."""
    needs = setup.needs(pads=False, budget=len(ids), salts={} if salt is None else {0: salt})
    with ExitStack() as stack:
        try:
            runner = ModelRunner(choose_backend(served.model, needs, stack), setup.prefixes)
        except Refusal:
            whole = served.model(torch.tensor([ids], device=served.model.device), use_cache=False)
            yield from whole.logits[0].split(FEED_TOKENS)
            return
        yield runner.prefill({0: ids[:1]}).at(0, 0)[None]
        for start in range(1, len(ids), FEED_TOKENS):
            piece = ids[start : start + FEED_TOKENS]
            forward = runner.forward({0: Draft.chain(piece)})
            yield forward.logits[forward.starts[0] :][: len(piece)]
            runner.commit({0: list(range(len(piece)))})
        runner.release(0)
