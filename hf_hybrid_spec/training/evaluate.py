"""Judging a predictor on prompts that it was not trained on."""

import random
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.metrics import average_precision_score

from hf_hybrid_spec.data.traces import Trace
from hf_hybrid_spec.policy.context import PolicyConfig, TargetInfo, TargetState
from hf_hybrid_spec.policy.cost import FixedCost
from hf_hybrid_spec.policy.draft import RECYCLED, SUFFIX
from hf_hybrid_spec.policy.estimation.calibration import Calibration
from hf_hybrid_spec.policy.estimation.chain_features import CHAIN_FEATURES
from hf_hybrid_spec.policy.estimation.logistic import sigmoid
from hf_hybrid_spec.policy.estimation.network import PayoffNetwork
from hf_hybrid_spec.policy.estimation.predictor import PayoffPredictor, parts_of
from hf_hybrid_spec.policy.estimation.shapes import TokenShapes
from hf_hybrid_spec.policy.sources.history import History
from hf_hybrid_spec.policy.speculator import Speculator
from hf_hybrid_spec.training.fit import Corpus
from hf_hybrid_spec.training.replay import (
    Drafted,
    Examples,
    Recording,
    chain_examples,
    copy_of,
    drafted_chains,
    node_examples,
    warmed,
)

THRESHOLD = 6
MAX_TOKENS, MAX_PROMPTS = 15_000, 200  # held apart; any more are better spent on training
MIN_GAIN = 0.005
TRAINED, DEFAULT, SCORE = "this predictor", "default predictor", "suffix score"
_FREE = frozenset([SUFFIX, RECYCLED])

Case = tuple[Trace, History, TokenShapes]  # a trace held apart, and what its replay starts with


@dataclass(frozen=True)
class Quality:
    """How well some predicted payoffs find the drafts with at least THRESHOLD accepted tokens."""

    reached: np.ndarray
    payoffs: np.ndarray

    @classmethod
    def of(cls, network: PayoffNetwork | None, examples: Examples) -> "Quality":
        """Judge the payoffs that `network` predicts, or without one the suffix scores."""
        scores = np.expm1(examples.features[:, CHAIN_FEATURES.index("score")]).round(4)
        return cls(examples.labels >= THRESHOLD, network(examples.features) if network else scores)

    def figures(self) -> dict[str, float | None]:
        reached = self.reached
        taken = self.payoffs >= THRESHOLD
        ranking = float(average_precision_score(reached, self.payoffs)) if reached.any() else None
        return {
            "precision": float(reached[taken].mean()) if taken.any() else None,
            "recall": float(taken[reached].mean()) if reached.any() else None,
            "ranking": ranking,
        }


@dataclass(frozen=True)
class Result:
    quality: Quality
    reliability: np.ndarray | None  # [bins, 3]: predicted chance, observed rate, share of nodes
    speeds: np.ndarray  # the logarithm of each trace's simulated speed over plain decoding

    def figures(self) -> dict[str, float | None]:
        bins = self.reliability
        error = None if bins is None else float(abs(bins[:, 0] - bins[:, 1]) @ bins[:, 2])
        speed = float(np.exp(self.speeds.mean()))
        return self.quality.figures() | {"calibration_error": error, "speed": speed}


@dataclass(frozen=True)
class Evaluation:
    results: dict[str, Result]
    cost: FixedCost

    def verdict(self) -> str:
        """Say whether the predictor beats the default.

        It must do so by MIN_GAIN, and by twice the standard error over the traces.
        """
        gains = self.results[TRAINED].speeds - self.results[DEFAULT].speeds
        doubt = 2 * gains.std(ddof=1) / len(gains) ** 0.5 if len(gains) > 1 else np.inf
        change = f"{np.expm1(gains.mean()):+.1%} in simulated speed"
        if gains.mean() > max(doubt, MIN_GAIN):
            return f"It is better than the default predictor: {change}."
        return f"It is no better than the default predictor ({change}), so keep the default."

    def summary(self) -> dict[str, Any]:
        method = (
            f"On {len(self.results[TRAINED].speeds)} traces of prompts held apart, with the "
            "training outputs as history. Precision and recall are for suffix drafts that reach "
            f"{THRESHOLD} accepted tokens. Calibration error is the mean gap between a node's "
            "predicted and observed chance. Speed is over plain decoding, simulated by replay "
            f"under the cost curve {self.cost.points}."
        )
        figures = {name: result.figures() for name, result in self.results.items()}
        return {"method": method, "figures": figures, "verdict": self.verdict()}


def split(corpora: list[Corpus], share: float) -> tuple[list[Corpus], list[list[Trace]]]:
    """The corpora to train on, and what is held apart from each. No prompt is on both sides."""
    tokens: dict[int, int] = defaultdict(int)
    for traces, _ in corpora:
        for trace in traces:
            tokens[_prompt(trace)] += len(trace.output_ids)
    wanted = max(round(share * len(tokens)), 1) if share > 0 else 0
    count = min(wanted, len(tokens) - 1, MAX_PROMPTS)
    held = set()
    total = 0
    for prompt in random.Random(0).sample(sorted(tokens), count):
        if total < MAX_TOKENS:
            held.add(prompt)
            total += tokens[prompt]
    kept, apart = [], []
    for traces, shapes in corpora:
        kept.append(([trace for trace in traces if _prompt(trace) not in held], shapes))
        apart.append([trace for trace in traces if _prompt(trace) in held][:MAX_PROMPTS])
    return kept, apart


def compare(
    predictor: PayoffPredictor, corpora: list[Corpus], apart: list[list[Trace]], cost: FixedCost
) -> Evaluation:
    cases: list[Case] = []
    for (traces, shapes), held in zip(corpora, apart, strict=True):
        history = warmed(traces if held else [])
        cases += [(trace, history, shapes) for trace in held]
    rng = random.Random(0)
    nodes = Examples.join(
        node_examples(_start(trace, history), shapes, _FREE, rng)
        for trace, history, shapes in cases
    )
    chains = held_out_chains(cases)
    candidates = {TRAINED: predictor, DEFAULT: PayoffPredictor.default(), SCORE: None}
    results = {}
    for name, candidate in candidates.items():
        network = parts_of(candidate).chain if candidate else None
        reliability = None
        if candidate and len(nodes.labels):
            reliability = _reliability(parts_of(candidate).node, nodes)
        quality = Quality.of(network, held_out_examples(network, chains))
        results[name] = Result(quality, reliability, _speeds(candidate, cases, cost))
    return Evaluation(results, cost)


def held_out_chains(cases: list[Case]) -> list[list[Drafted | None]]:
    """Every draft of these traces. Each starts from its history, and none sees another."""
    return [drafted_chains(_start(trace, history), shapes) for trace, history, shapes in cases]


def held_out_examples(
    network: PayoffNetwork | None, chains: list[list[Drafted | None]]
) -> Examples:
    return Examples.join(chain_examples(drafts, THRESHOLD, network) for drafts in chains)


def _prompt(trace: Trace) -> int:
    return hash(tuple(trace.prompt_ids))  # the hash of integers is the same in every process


def _start(trace: Trace, history: History) -> Recording:
    return Recording(trace, copy_of(history))


def _reliability(network: PayoffNetwork, nodes: Examples) -> np.ndarray:
    chances = sigmoid(network(nodes.features))
    bins = np.minimum(10 * chances, 9).astype(int)
    members = [bins == index for index in np.unique(bins)]
    return np.array([(chances[m].mean(), nodes.labels[m].mean(), m.mean()) for m in members])


def _speeds(predictor: PayoffPredictor | None, cases: list[Case], cost: FixedCost) -> np.ndarray:
    """The logarithm of each case's simulated speed over plain decoding.

    It runs under the default policy, or without a predictor under SuffixDecoding's rule.
    """
    calibration = Calibration()
    ratios = []
    speculator = Speculator(predictor or PayoffPredictor.default(), None)
    config = PolicyConfig(policy="goodput" if predictor else "score")
    for trace, history, shapes in cases:
        state = TargetState(shapes, calibration=calibration)
        widths = _start(trace, history).decode(speculator.policy(config, TargetInfo(cost), state))
        plain = cost.of(np.ones(len(trace.output_ids) - 1)).sum()
        ratios.append(plain / cost.of(np.array(widths)).sum() if widths else 1.0)
    return np.log(ratios)
