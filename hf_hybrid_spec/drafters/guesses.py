"""A drafter's likeliest tokens, chosen inside a graph and read for a whole draft at once.

A graph cannot call the rows' processors. It imitates the common ones on a shortlist of tokens:
temperature, top-k, top-p and min-p, with the noise that the target will draw. What the others
change is unknown to the drafter, which can only cost speed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.engine.sampler import Sampler, gumbel_of
from hf_hybrid_spec.policy.draft import Path, TopK

TOP = 10  # tokens after each node, that the policy is told of
_SHORTLIST = 64
# By the names of the warpers' attributes, the values with which they do nothing.
_NEUTRAL = {"temperature": 1.0, "top_k": _SHORTLIST, "top_p": 2.0, "min_p": 0.0}
_SETTINGS = len(_NEUTRAL) + 1  # the last is the weight of the noise
_NO_SCORES = torch.empty(0)


class Guesses(NamedTuple):
    """The shortlist after each of some nodes, [rows, nodes, shortlist], likeliest first."""

    tokens: Tensor
    shares: Tensor


def warps_of(samplers: list[Sampler], levels: int) -> np.ndarray | None:
    """Each row's settings as the bits of floats, and then the key of its noise at each depth.

    None if no row samples.
    """
    if not any(sampler.config.sample for sampler in samplers):
        return None
    table = np.zeros((len(samplers), _SETTINGS + 2 * levels), np.int64)
    for line, sampler in zip(table, samplers, strict=True):
        settings = dict(_NEUTRAL)
        for processor in sampler.config.stateless:
            settings |= {name: vars(processor)[name] for name in vars(processor).keys() & _NEUTRAL}
        noise = sampler.noise if sampler.config.sample else None
        line[:_SETTINGS].view(np.float64)[:] = *settings.values(), noise is not None
        if noise is not None:
            first = sampler.request.generated
            line[_SETTINGS:] = np.ravel([noise.key(first + depth) for depth in range(levels)])
    return table


def guess(logits: Tensor, warps: Tensor | None, depths: slice) -> Guesses:
    """From `logits` [rows, nodes, vocab]. `depths` has one depth for all nodes, or one for each."""
    scores, tokens = logits.topk(min(_SHORTLIST, logits.shape[2]))
    scores = scores.float()
    if warps is not None:
        settings = warps[:, None, :_SETTINGS].view(torch.float64).float()
        temperature, top_k, top_p, min_p, noise_weight = settings.split(1, 2)
        scores = scores / temperature
        ranks = torch.arange(scores.shape[2], device=scores.device)
        shares = scores.masked_fill(ranks >= top_k, -torch.inf).softmax(2)
        is_cut = (ranks >= top_k) | (shares.cumsum(2) - shares > top_p)
        is_cut = is_cut | (shares < min_p * shares[..., :1])
        first, second = warps[:, _SETTINGS:].unflatten(1, (-1, 2))[:, depths].int().split(1, 2)
        scores = scores + noise_weight * gumbel_of(tokens.int(), first, second)
        scores, order = scores.masked_fill(is_cut, -torch.inf).sort(descending=True)
        tokens = tokens.gather(2, order)
    return Guesses(tokens, scores.softmax(2).nan_to_num())


def tree_of(
    levels: list[Guesses], origins: Sequence[Tensor] = (), confidences: Sequence[Tensor] = ()
) -> list[Tensor]:
    """A graph's outputs for `read_trees`: what the host needs, and then the whole shortlists.

    For the nodes below the root, `origins` [rows, nodes, 2] has the parent's number and the rank of
    the node's token there. Without them, the nodes are a chain of the likeliest tokens.
    """
    tokens = torch.cat([level.tokens for level in levels], 1)
    shares = torch.cat([level.shares for level in levels], 1)
    rows, nodes, _ = tokens.shape
    if origins:
        origin = torch.cat([torch.zeros_like(origins[0][:, :1]), *origins], 1)
    else:
        parents = torch.arange(-1, nodes - 1, device=tokens.device).expand(rows, -1)
        origin = torch.stack([parents, torch.zeros_like(parents)], 2)
    confidence = torch.cat([*confidences], 1) if confidences else -torch.ones_like(shares[..., 0])
    floats = torch.cat([confidence[..., None], shares[..., :TOP]], 2).view(torch.int32)
    return [torch.cat([origin.int(), tokens[..., :TOP].int(), floats], 2), tokens, shares]


def read_trees(
    tree: list[Tensor], rows: int, vocab_size: int | None
) -> list[dict[Path, tuple[TopK, Tensor]]]:
    """What is known after each path of `rows`, with scores if there is a `vocab_size`."""
    summary, tokens, shares = (tensor[:rows] for tensor in tree)
    scores = None
    if vocab_size is not None:
        scores = (
            shares.new_zeros((*shares.shape[:2], vocab_size)).scatter_(2, tokens, shares).log_()
        )
    fetched = summary.cpu().numpy()
    first_float = 2 + min(TOP, tokens.shape[2])
    integers = fetched[..., :first_float].tolist()
    floats = fetched[..., first_float:].view(np.float32).tolist()
    trees = []
    for row, (row_integers, row_floats) in enumerate(zip(integers, floats, strict=True)):
        known: dict[Path, tuple[TopK, Tensor]] = {}
        paths: list[Path] = []
        for node, (parent, rank, *likeliest) in enumerate(row_integers):
            paths.append((*paths[parent], row_integers[parent][2 + rank]) if node else ())
            confidence, *chances = row_floats[node]
            top = {token: share for token, share in zip(likeliest, chances, strict=True) if share}
            if confidence >= 0:
                top = with_confidence(top, confidence)
            known[paths[-1]] = top, _NO_SCORES if scores is None else scores[row, node]
        trees.append(known)
    return trees


def with_confidence(top: TopK, confidence: float) -> TopK:
    """`top`, with its first share moved halfway to a confidence head's estimate of it.

    Only halfway, since the head knows nothing of the sampler's processors and noise, and the share
    does. The other shares never grow, so the order stays and the sum is at most 1.
    """
    if not top:
        return top
    best, share = next(iter(top.items()))
    moved = (share + confidence) / 2
    factor = moved / share if moved <= share else (1 - moved) / (1 - share)
    return {token: moved if token == best else factor * other for token, other in top.items()}
