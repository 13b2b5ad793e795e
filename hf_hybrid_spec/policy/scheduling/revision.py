"""A reviser corrects the chances in a step's trees, where a better plan should pay for its pass."""

from collections.abc import Callable

from hf_hybrid_spec.policy.context import PolicyContext
from hf_hybrid_spec.policy.draft import Draft, Id
from hf_hybrid_spec.policy.protocols import SmallModel
from hf_hybrid_spec.policy.scheduling.tree import DraftForest, DraftTree


def revise(
    context: PolicyContext,
    forest: DraftForest,
    trees: dict[Id, DraftTree],
    price: Callable[[SmallModel, dict[Id, Draft]], float],
) -> bool:
    """Show the reviser the nodes that the drafter has seen, and plan anew. Returns whether it ran.

    `price` foresees the seconds of a pass.
    """
    reviser, gate, plan = context.reviser, context.state.reviser_gate, forest.plan
    assert reviser is not None
    if not any(tree.root.evaluated for tree in trees.values()):
        return False
    max_depth = reviser.model.max_depth()
    drafts, nodes = {}, {}
    for id, tree in trees.items():
        likely = tree.ranked(context.config.max_draft_tokens, reviser.model.trees)
        seen = [node for node in likely if node.evaluated and node.depth < max_depth]
        drafts[id], nodes[id] = tree.draft(seen)
    tokens, rate = plan.tokens, plan.tokens / plan.time
    seconds = price(reviser.model, drafts)
    if not max_depth or (gate and seconds and not gate.pays(0, tokens, rate * seconds)):
        return False
    children = {
        id: [tree.children(node) for node in (tree.root, *nodes[id])] for id, tree in trees.items()
    }
    reviser.revise(drafts, children)
    plan.charge(seconds)
    time = plan.time
    # The gain is over the old plan, as the new chances see it.
    before = sum(tree.expected(tree.planned()) for tree in trees.values())
    forest.replan()
    after = sum(tree.expected(tree.planned()) for tree in trees.values())
    if gate is not None:
        gate.observe(0, tokens, after - before - rate * (plan.time - time))
    return True


def learn(context: PolicyContext, id: Id, tree: DraftTree, tokens: list[int]) -> None:
    """Tell the reviser which `tokens` a row emitted after its revised `tree` was verified."""
    assert context.reviser is not None
    parents = [tree.root, *tree.follow(tokens)][: len(tokens)]
    context.reviser.learn(id, [tree.children(parent) for parent in parents], tokens)
