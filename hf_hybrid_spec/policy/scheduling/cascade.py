"""The target's 4-bit copy extends the trees, while the free sources draft for the copy.

A pass of the copy looks at the likeliest nodes that it has not seen. It confirms or refutes the
free sources' guesses there, and adds its own next token, after which those guess again. So each
pass moves the draft on by more than one token.
"""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from hf_hybrid_spec.policy.context import PolicyContext
from hf_hybrid_spec.policy.draft import ROOT, SELF, Id, TopK
from hf_hybrid_spec.policy.native.structs import Node
from hf_hybrid_spec.policy.protocols import CascadeDrafter
from hf_hybrid_spec.policy.scheduling.tree import BY_SELF, MAX_WIDTH, DraftForest, DraftTree

MAX_PASSES = 16  # in one step
MAX_NODES = 16  # that one pass looks at, for each row
MIN_CHANCE = 0.02  # of a node that is worth a look
_MEMORY = 0.95  # of the recent steps' pace, at each new one


class Cascade:
    """It prices a step's first pass by the plan as it stands, and later ones by recent steps.

    A step that is already going well would otherwise stop early, and a poor one would go on.
    """

    def __init__(self, context: PolicyContext, drafter: CascadeDrafter) -> None:
        self._context, self._drafter = context, drafter
        # Fading sums over the steps in which the copy ran: tokens a row, and plain steps of time.
        self._tokens = self._time = 0.0

    def extend(
        self, forest: DraftForest, trees: dict[Id, DraftTree], constrain: Callable[[], None]
    ) -> None:
        """Extend the trees with passes of the copy, for as long as another is expected to pay.

        `constrain` applies the rows' grammars.
        """
        context, drafter = self._context, self._drafter
        gate, plan = context.state.self_gate, forest.plan
        plain_time = float(context.target.cost.of(np.array([len(trees)]))[0])
        passes = 0
        while passes < MAX_PASSES:
            asked, seconds = _next_pass(context, drafter, trees)
            miss = sum(trees[id].miss_probability(nodes) for id, nodes in asked.items())
            rate = plan.tokens / plan.time
            if passes and self._time:
                rate = self._tokens / self._time * len(trees) / plain_time
            checking = rate * plan.time_of_more(len(asked))  # of the tokens that it will add
            if not (asked and gate.pays(passes, miss, rate * seconds + checking)):
                break
            if not drafter.prepare():
                break
            plan.charge(seconds)
            before = plan.tokens, plan.time
            queries = {
                id: trees[id].draft(trees[id].ancestry(nodes)) for id, nodes in asked.items()
            }
            tops = drafter.evaluate({id: draft for id, (draft, _) in queries.items()})
            for id, (_, nodes) in queries.items():
                _merge(trees[id], nodes, tops[id])
            forest.grow()
            constrain()
            gate.observe(passes, miss, plan.gain_over(*before, rate) + checking)
            passes += 1
        if passes:
            self._tokens = _MEMORY * self._tokens + plan.tokens / len(trees)
            self._time = _MEMORY * self._time + plan.time / plain_time


def _merge(tree: DraftTree, nodes: list[Node], tops: Mapping[int, TopK]) -> None:
    views = enumerate([tree.root, *nodes], ROOT)
    tree.merge(((node, tops[index]) for index, node in views), SELF)


def _next_pass(
    context: PolicyContext, drafter: CascadeDrafter, trees: dict[Id, DraftTree]
) -> tuple[dict[Id, list[Node]], float]:
    """The nodes of all rows that give the most progress for the time, and that time.

    A node's token moves the draft on if the node turns out to lie on the target's path.
    """
    unseen = [(id, node) for id, tree in trees.items() for node in _unseen(tree)]
    if not unseen:
        return {}, 0.0
    unseen.sort(key=lambda pair: -pair[1].path_probability)  # which keeps parents first
    progress = np.cumsum([node.path_probability for _, node in unseen])
    times = drafter.times(context.target.cost, np.arange(1, len(unseen) + 1))
    count = int(np.argmax(progress / times)) + 1
    asked: dict[Id, list[Node]] = {}
    for id, node in unseen[:count]:
        asked.setdefault(id, []).append(node)
    return asked, float(times[count - 1])


def _unseen(tree: DraftTree) -> Iterable[Node]:
    likely = [tree.root, *tree.ranked(MAX_WIDTH, trees=True, least=MIN_CHANCE)]
    open_nodes = (node for node in likely if node.depth < tree.max_depth)
    return [node for node in open_nodes if node.evaluated != BY_SELF][:MAX_NODES]
