"""Letting the companion judge a step's drafts, where a better plan should pay for its pass."""

from collections.abc import Callable

from hf_hybrid_spec.drafters.companion.blend import CompanionBlend, View
from hf_hybrid_spec.drafters.companion.model import ModelCompanion
from hf_hybrid_spec.policy.context import PolicyContext
from hf_hybrid_spec.policy.draft import ROOT, Draft, Id
from hf_hybrid_spec.policy.protocols import SmallModel
from hf_hybrid_spec.policy.scheduling.tree import DraftForest, DraftTree


class CompanionReviser:
    def __init__(self, companion: ModelCompanion, blend: CompanionBlend) -> None:
        self._companion, self._blend = companion, blend
        self._views: dict[Id, dict[int, View]] = {}  # of the judged nodes, by row and index

    @property
    def prefill_seconds(self) -> float:
        return self._companion.prefill_seconds

    def revise(
        self,
        context: PolicyContext,
        forest: DraftForest,
        trees: dict[Id, DraftTree],
        spent: float,
        price: Callable[[SmallModel, dict[Id, Draft]], float],
    ) -> None:
        """`spent` is the step's seconds on drafting so far. `price` foresees those of a pass."""
        companion, queries, self._views = self._companion, {}, {}
        max_depth = companion.max_depth()
        for id, tree in trees.items():
            nodes = tree.ranked(context.config.max_draft_tokens, companion.trees)
            queries[id] = tree.draft([n for n in nodes if n.evaluated and n.depth < max_depth])
        drafts = {id: draft for id, (draft, _) in queries.items()}
        tokens, time = forest.plan.tokens, forest.plan.time
        gate, rate = context.state.companion_gate, tokens / (time + spent)
        seconds = price(companion, drafts)
        if not max_depth or (gate and seconds and not gate.pays(0, tokens, rate * seconds)):
            return
        agreements = companion.judge(drafts)
        views = self._blend.revise(
            [
                (trees[id].children(node), agreements[id][index])
                for id, (_, nodes) in queries.items()
                for index, node in enumerate([trees[id].root, *nodes], ROOT)
            ]
        )
        self._views = dict.fromkeys(trees, views)
        # The gain is over the old plan, as the new chances see it.
        before = sum(tree.expected(tree.planned()) for tree in trees.values())
        forest.replan()
        after = sum(tree.expected(tree.planned()) for tree in trees.values())
        if gate is not None:
            gate.observe(0, tokens, after - before - rate * (forest.plan.time - time))

    def learn(self, id: Id, tree: DraftTree, tokens: list[int]) -> None:
        """From the judged nodes along the emitted tokens, and whether each was accepted."""
        if views := self._views.pop(id, None):
            parents = zip([tree.root, *tree.follow(tokens)], tokens, strict=False)
            children = [(own, token) for parent, token in parents for own in tree.children(parent)]
            judged = [
                (views[n.index], n.token == token) for n, token in children if n.index in views
            ]
            self._blend.learn(judged)
