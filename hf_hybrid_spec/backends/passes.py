"""Running known tokens in several passes, and joining the results of passes."""

from dataclasses import replace

import torch

from hf_hybrid_spec.engine.runner import Forward, Verifier
from hf_hybrid_spec.policy.draft import Draft, Id

FEED_TOKENS = 256  # that a pass over known tokens takes of a row, by default


def feed(runner: Verifier, tokens: dict[Id, list[int]], size: int = FEED_TOKENS) -> list[Forward]:
    """Put known tokens into the cache. In each result, node 0 is the widest piece's last token."""
    passes = []
    for start in range(0, max(map(len, tokens.values()), default=0), size):
        pieces = {id: text[start : start + size] for id, text in tokens.items()}
        chains = {id: Draft.chain(piece) for id, piece in pieces.items() if piece}
        skip = max(map(len, chains.values())) - 1
        forward = runner.forward(chains, skip)
        runner.commit({id: list(range(len(chain))) for id, chain in chains.items()})
        starts = {id: place + skip for id, place in forward.starts.items()}
        passes.append(replace(forward, starts=starts))
    return passes


def joined(passes: list[Forward]) -> Forward:
    """Prefills of different rows, as one."""
    if len(passes) == 1:
        return passes[0]
    result = Forward(torch.cat([forward.logits for forward in passes]), {})
    places = 0
    for forward in passes:
        result.starts |= {id: places + start for id, start in forward.starts.items()}
        result.hidden |= forward.hidden
        places += len(forward.logits)
    return result


def in_sequence(passes: list[Forward]) -> Forward:
    """Passes over successive parts of the same prompts, as one prefill."""
    hidden = {
        id: torch.cat([forward.hidden[id] for forward in passes if id in forward.hidden])
        for id in passes[-1].hidden
    }
    return replace(passes[-1], hidden=hidden)
