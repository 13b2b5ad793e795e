"""How many of each row's ranked nodes go into the pass. The cost has steps, so all are tried."""

from dataclasses import dataclass

import numpy as np

from hf_hybrid_spec.policy.context import TargetInfo
from hf_hybrid_spec.policy.estimation.node_features import Node
from hf_hybrid_spec.policy.scheduling.cost import charged


@dataclass
class Plan:
    nodes: dict[int, list[Node]]  # by row, best first
    tokens: float  # expected to be emitted, over all rows
    time: float


def best_plan(ranked: dict[int, list[Node]], target: TargetInfo) -> Plan:
    """The most expected tokens for the time. Every row emits one, whatever it is given."""
    if len(ranked) > 1 and target.padding < 1 and not target.lockstep and any(ranked.values()):
        return _ragged(ranked, target)
    tokens = len(ranked) + _accepted_by_width(list(ranked.values()), target.lockstep)
    times = target.cost.of(len(ranked) * np.arange(1, len(tokens) + 1))
    width = int(np.argmax(tokens / times))
    nodes = {row: nodes[:width] for row, nodes in ranked.items()}
    return Plan(nodes, float(tokens[width]), float(times[width]))


def _accepted_by_width(rows: list[list[Node]], lockstep: bool) -> np.ndarray:
    """Expected accepted tokens over all rows, if each verifies its first 0, 1, 2... nodes."""
    widths = max(map(len, rows)) + 1
    if not lockstep or len(rows) == 1:
        chances = np.zeros(widths)
        for nodes in rows:
            chances[1 : len(nodes) + 1] += [node.path_probability for node in nodes]
        return chances.cumsum()
    reach = np.zeros((len(rows), widths, widths))  # [row, width, depth]
    for row, nodes in enumerate(rows):
        for width, node in enumerate(nodes, 1):
            reach[row, width, node.depth] = node.path_probability
    return len(rows) * reach.cumsum(1).prod(0).sum(1)


def _ragged(ranked: dict[int, list[Node]], target: TargetInfo) -> Plan:
    """Where padding is cheap: under each width, slots go to the best next node of any row."""
    rows = len(ranked)
    entries = [
        (node.path_probability, rank, index)
        for index, nodes in enumerate(ranked.values())
        for rank, node in enumerate(nodes)
    ]
    chances, ranks, owners = np.array(sorted(entries, key=lambda entry: -entry[0])).T
    widths = np.arange(ranks.max() + 2)[:, None]
    taken = ranks < widths  # [width, nodes best first]
    tokens = rows + (taken * chances).cumsum(1)
    times = target.cost.of(charged(rows + taken.cumsum(1), rows * (widths + 1), target.padding))
    width, last = np.unravel_index(np.argmax(tokens / times), tokens.shape)
    chosen = owners[: last + 1][taken[width, : last + 1]].astype(int)
    counts = np.bincount(chosen, minlength=rows)
    nodes = {row: own[:count] for (row, own), count in zip(ranked.items(), counts, strict=True)}
    return Plan(nodes, float(tokens[width, last]), float(times[width, last]))
