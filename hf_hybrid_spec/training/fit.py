"""Fitting the payoff predictor to replayed traces."""

import random
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss

from hf_hybrid_spec.estimation.network import Network
from hf_hybrid_spec.estimation.predictor import PayoffPredictor
from hf_hybrid_spec.estimation.shapes import TokenShapes
from hf_hybrid_spec.training.replay import Examples, chain_examples, node_examples, sessions
from hf_hybrid_spec.training.traces import Trace

LEARNING_RATE = 1e-3
BATCH = 512
SEED = 0

Corpus = tuple[list[Trace], TokenShapes]  # one model's traces: a history never mixes two models


def fit_predictor(corpora: list[Corpus]) -> PayoffPredictor:
    return PayoffPredictor(fit_chains(corpora), fit_nodes(corpora))


def fit_chains(corpora: list[Corpus]) -> Network:
    """The paper's network: squared error on the accepted length of the cache's chain."""
    rng = random.Random(SEED)
    examples = Examples.join(
        chain_examples(recording, known, rng.uniform(3, 12))
        for traces, shapes in corpora
        for warm in (True, False)
        for recording, known, _ in sessions(traces, shapes, warm, rng)
    )
    return fit_network(examples, mse_loss, width=256, epochs=20)


def fit_nodes(corpora: list[Corpus]) -> Network:
    rng = random.Random(SEED)
    examples = Examples.join(
        node_examples(recording, known, sources, rng)
        for traces, shapes in corpora
        for warm in (True, True, False, False)
        for recording, known, sources in sessions(traces, shapes, warm, rng)
    )
    return fit_network(examples, binary_cross_entropy_with_logits, width=64, epochs=6)


@torch.random.fork_rng(devices=[])
def fit_network(
    examples: Examples, loss: Callable[[Tensor, Tensor], Tensor], width: int, epochs: int
) -> Network:
    """Two ReLU layers of `width`. The standardisation of the features is folded into the first."""
    if not len(examples.labels):
        raise ValueError("The traces hold no draft to learn from; record more or longer outputs.")
    torch.manual_seed(SEED)
    features, labels = torch.from_numpy(examples.features), torch.from_numpy(examples.labels)
    mean, spread = features.mean(0), features.std(0, correction=0).clamp(min=0.1)
    layers = [nn.Linear(*shape) for shape in pairwise((features.shape[1], width, width, 1))]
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
    return Network([(x.weight.detach().T.numpy().copy(), x.bias.detach().numpy()) for x in layers])
