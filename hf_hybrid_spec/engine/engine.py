"""The decode loop."""

from torch import Tensor

from hf_hybrid_spec.engine.acceptance import Emitter
from hf_hybrid_spec.engine.logits import Verdict
from hf_hybrid_spec.engine.stats import GenerationStats
from hf_hybrid_spec.engine.verifier import Verifier
from hf_hybrid_spec.policy.context import Policy
from hf_hybrid_spec.policy.draft import Draft


def decode(
    prefilled: Tensor, policy: Policy, verifier: Verifier, emitter: Emitter, stats: GenerationStats
) -> None:
    """Decode to the end, from the prefill's logits [rows, 1, vocab]."""
    rows = list(range(len(prefilled)))
    policy.observe(emitter.walk({row: Draft() for row in rows}, Verdict(rows, prefilled)))
    stats._lap("prefill")
    while not emitter.done:
        room = verifier.room()
        drafts = policy.allocate(room)
        stats._lap("draft")
        batch = emitter.complete(drafts)
        verdict = verifier.verify(batch)
        stats._lap("verify")
        outcomes = emitter.walk(batch, verdict)
        verifier.keep(outcomes)
        stats._lap("emit")
        policy.observe({row: outcomes[row] for row in room})
        stats._count(drafts)
    verifier.settle()
