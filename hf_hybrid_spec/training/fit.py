"""Fitting the payoff predictor to replayed traces."""

import random
from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss

from hf_hybrid_spec.data.traces import Trace
from hf_hybrid_spec.policy.estimation.network import PayoffNetwork
from hf_hybrid_spec.policy.estimation.predictor import PayoffPredictor, parts_of
from hf_hybrid_spec.policy.estimation.shapes import TokenShapes
from hf_hybrid_spec.training.replay import (
    Examples,
    Recording,
    chain_examples,
    drafted_chains,
    node_examples,
    sessions,
)

LEARNING_RATE = 1e-3
BATCH = 512
SEED = 0
# One replay takes examples from about this many tokens. Other traces only fill its history.
MAX_TOKENS = 250_000
MAX_TO_TUNE_CHAINS = 40_000  # their examples are the dearest, and tuning needs few

Corpus = tuple[list[Trace], TokenShapes]  # one model's traces: a history never mixes two models


def fit_predictor(corpora: list[Corpus], start: PayoffPredictor | None) -> PayoffPredictor:
    """Train a predictor on the traces, from scratch or by tuning `start`.

    Tuning takes less data and time, and keeps what these traces do not show.
    """
    chain, node = parts_of(start)[:2] if start else (None, None)
    return PayoffPredictor(fit_chains(corpora, chain), fit_nodes(corpora, node))


def fit_chains(corpora: list[Corpus], start: PayoffNetwork | None = None) -> PayoffNetwork:
    """Fit the paper's network, by squared error on the accepted length of the cache's chain."""
    rng = random.Random(SEED)
    most = MAX_TO_TUNE_CHAINS if start else MAX_TOKENS
    examples = Examples.join(
        chain_examples(drafted_chains(recording, shapes), rng.uniform(3, 12))
        for recording, shapes, _ in _replays(corpora, 1, rng, most)
    )
    return fit_network(examples, mse_loss, 256, 4 if start else 20, start)


def fit_nodes(corpora: list[Corpus], start: PayoffNetwork | None = None) -> PayoffNetwork:
    rng = random.Random(SEED)
    examples = Examples.join(
        node_examples(*replay, rng) for replay in _replays(corpora, 1 if start else 2, rng)
    )
    return fit_network(examples, binary_cross_entropy_with_logits, 64, 3 if start else 6, start)


def _replays(
    corpora: list[Corpus], rounds: int, rng: random.Random, most: int = MAX_TOKENS
) -> Iterator[tuple[Recording, TokenShapes, frozenset[str]]]:
    """Each round replays the traces once with a growing history, and once with next to none."""
    tokens = sum(len(trace.output_ids) for traces, _ in corpora for trace in traces)
    for traces, shapes in corpora:
        for warm in (True, False) * rounds:
            for replay in sessions(traces, shapes, warm, rng):
                if rng.random() * tokens < most:
                    yield replay


@torch.random.fork_rng(devices=[])
def fit_network(
    examples: Examples,
    loss: Callable[[Tensor, Tensor], Tensor],
    width: int,
    epochs: int,
    start: PayoffNetwork | None,
) -> PayoffNetwork:
    """Fit two ReLU layers of `width`, and fold the features' standardisation into the first."""
    if not len(examples.labels):
        raise ValueError("The traces hold no draft to learn from; record more or longer outputs.")
    torch.manual_seed(SEED)
    features, labels = torch.from_numpy(examples.features), torch.from_numpy(examples.labels)
    mean, spread = features.mean(0), features.std(0, correction=0).clamp(min=0.1)
    layers = [nn.Linear(*shape) for shape in pairwise((features.shape[1], width, width, 1))]
    if start is not None:
        with torch.no_grad():
            for layer, (weight, bias) in zip(layers, start.layers, strict=True):
                layer.weight.copy_(torch.tensor(weight.T))
                layer.bias.copy_(torch.tensor(bias))
            layers[0].bias.add_(layers[0].weight @ mean)
            layers[0].weight.mul_(spread)
    model = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    with torch.enable_grad():
        for _ in range(epochs):
            for batch in torch.randperm(len(labels)).split(BATCH):
                optimizer.zero_grad()
                loss(model((features[batch] - mean) / spread)[:, 0], labels[batch]).backward()
                optimizer.step()
            schedule.step()
    with torch.no_grad():
        layers[0].weight.div_(spread)
        layers[0].bias.sub_(layers[0].weight @ mean)
    return PayoffNetwork(
        [(layer.weight.detach().T.numpy().copy(), layer.bias.detach().numpy()) for layer in layers]
    )
