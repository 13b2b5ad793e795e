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


def fit_predictor(corpora: list[list[Trace]], shapes: TokenShapes, seed: int = 0) -> PayoffPredictor:
    """Train on one list of traces for each model: a history never mixes two models' outputs."""
    rng = random.Random(seed)
    chains = Examples.join(
        chain_examples(recording, known, rng.uniform(3, 12))
        for traces in corpora
        for warm in (True, False)
        for recording, known, _ in sessions(traces, shapes, warm, rng)
    )
    nodes = Examples.join(
        node_examples(recording, known, sources, rng)
        for traces in corpora
        for warm in (True, True, False, False)
        for recording, known, sources in sessions(traces, shapes, warm, rng)
    )
    if not (len(chains.labels) and len(nodes.labels)):
        raise ValueError("The traces hold no draft to learn from; record more or longer outputs.")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return PayoffPredictor(
            fit_network(chains, mse_loss, width=256, epochs=20),
            fit_network(nodes, binary_cross_entropy_with_logits, width=64, epochs=6),
        )


def fit_network(
    examples: Examples, loss: Callable[[Tensor, Tensor], Tensor], width: int, epochs: int
) -> Network:
    """Two ReLU layers of `width`. The standardisation of the features is folded into the first."""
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
        layers[0].weight /= spread
        layers[0].bias -= layers[0].weight @ mean
    return Network([(x.weight.detach().T.numpy().copy(), x.bias.detach().numpy()) for x in layers])
