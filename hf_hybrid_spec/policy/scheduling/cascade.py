"""The target's 4-bit copy extends the trees, while the free sources draft for the copy.

A pass of the copy looks at the likeliest nodes that it has not seen. It confirms or refutes the
free sources' guesses there, and adds its own next token, after which those guess again. So each
pass moves the draft on by more than one token.
"""

from collections.abc import Callable, Iterable

import numpy as np

from hf_hybrid_spec.policy.context import PolicyContext
from hf_hybrid_spec.policy.draft import ROOT, SELF, Id
from hf_hybrid_spec.policy.native.structs import Node
from hf_hybrid_spec.policy.protocols import CascadeDrafter
from hf_hybrid_spec.policy.scheduling.tree import BY_SELF, MAX_WIDTH, DraftForest, DraftTree

MAX_PASSES = 16  # in one step
MAX_NODES = 16  # that one pass looks at, for each row
MIN_CHANCE = 0.02  # of a node that is worth a look


def extend(
    context: PolicyContext,
    forest: DraftForest,
    trees: dict[Id, DraftTree],
    spent: float,
    constrain: Callable[[], None],
) -> None:
    """Extend the trees with passes of the copy, for as long as another is expected to pay.

    `spent` is the step's drafting time so far. `constrain` applies the rows' grammars.
    """
    drafter, gate, plan = context.self_drafter, context.state.self_gate, forest.plan
    assert drafter is not None
    for turn in range(MAX_PASSES):
        asked, seconds = _next_pass(context, drafter, trees)
        miss = sum(trees[id].miss_probability(nodes) for id, nodes in asked.items())
        tokens, time = plan.tokens, plan.time
        rate = tokens / (time + spent)
        if not (asked and gate.pays(turn, miss, rate * seconds) and drafter.prepare()):
            return
        queries = {id: trees[id].draft(trees[id].ancestry(nodes)) for id, nodes in asked.items()}
        tops = drafter.evaluate({id: draft for id, (draft, _) in queries.items()})
        for id, (_, nodes) in queries.items():
            views = enumerate([trees[id].root, *nodes], ROOT)
            trees[id].merge(((node, tops[id][index]) for index, node in views), SELF)
        forest.grow()
        constrain()
        spent += seconds
        gate.observe(turn, miss, plan.tokens - tokens - rate * (plan.time - time))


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
