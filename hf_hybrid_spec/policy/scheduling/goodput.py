"""The default policy: spend each pass where the expected tokens per second are highest."""

from collections.abc import Iterable

import numpy as np

from hf_hybrid_spec.policy.context import PolicyContext
from hf_hybrid_spec.policy.cost import charged
from hf_hybrid_spec.policy.draft import RECYCLED, ROOT, Draft, Id, Outcome
from hf_hybrid_spec.policy.native.structs import Node
from hf_hybrid_spec.policy.protocols import Drafter, Policy, SmallModel
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.scheduling import cascade, revision
from hf_hybrid_spec.policy.scheduling.constraints import Constraints
from hf_hybrid_spec.policy.scheduling.tree import DraftForest, DraftTree, RowState

DRAFTER_PASSES = 12  # the most in one step
DRAFTER_NEW_NODES = 8  # the most that one of those looks at for the first time, per row
DRAFTER_MIN_CHANCE = 0.06
PAYBACK_TOKENS = 32  # catching the drafter up is spread over at most this many coming tokens

Queries = dict[Id, tuple[Draft, list[Node]]]  # for each row, a draft to evaluate and its nodes


class Goodput(Policy):
    """Pools all sources into one tree a row, and verifies as much of it as pays, or none."""

    def __init__(self, context: PolicyContext) -> None:
        super().__init__()
        self._context, self._config, self._target = context, context.config, context.target
        self._states: dict[Id, RowState] = {}
        self._forest: DraftForest | None = None
        self._trees: dict[Id, DraftTree] = {}
        self._is_revised = False  # whether the reviser has run on these trees
        self._timing: tuple[float, float] | None = None  # a pass's size and seconds, to be learned

    def add(self, request: Request) -> None:
        super().add(request)
        self._states[request.id] = RowState(request, self._config.sources)

    def remove(self, id: Id, length: int | None = None) -> None:
        self._learn_cost()
        super().remove(id, length)
        del self._states[id]
        self._trees.pop(id, None)

    def propose(self, max_depth: dict[Id, int]) -> dict[Id, Draft]:
        self._trees = {}
        self._is_revised = False
        if not max_depth:
            return {}
        forest = self._forest_for(len(max_depth))
        trees = forest.plant([(self._states[id], depth) for id, depth in max_depth.items()])
        self._trees = dict(zip(max_depth, trees, strict=True))
        forest.grow()
        constraints = Constraints(forest, self._trees, self.requests)
        constraints.apply()
        spent = 0.0
        if self._context.drafter is not None:
            spent = self._consult(self._context.drafter, forest)
            if self._context.reviser is not None:
                self._is_revised = revision.revise(
                    self._context, forest, self._trees, spent, self._price
                )
            constraints.apply()
        if self._context.self_drafter is not None:
            cascade.extend(self._context, forest, self._trees, spent, constraints.apply)
        return {id: tree.planned_draft() for id, tree in self._trees.items()}

    def observe(self, outcomes: dict[Id, Outcome], seconds: float | None = None) -> None:
        self._learn_cost()
        if seconds is not None:
            widths = [1 + len(outcome.draft) for outcome in outcomes.values()]
            size = charged(sum(widths), len(widths) * max(widths), self._target.padding)
            self._timing = size, seconds
        for id, outcome in outcomes.items():
            if (tree := self._trees.pop(id, None)) is not None:
                tree.learn(outcome.tokens)
                if self._is_revised:
                    revision.learn(self._context, tree, outcome.tokens)
            self.requests[id].learn(outcome, RECYCLED in self._config.sources)

    def catch_up(self, prefilling: Iterable[Id] = ()) -> None:
        self._learn_cost()
        for request in self.requests.values():
            request.unpack_tops()
        for id in prefilling:
            request = self.requests[id]
            request.index_text()
            self._context.state.shapes.tabulate(set(request.tokens))
            self._forest_for(len(self.requests))

    def _learn_cost(self) -> None:
        if self._timing is not None:
            self._target.cost.observe(*self._timing)
            self._timing = None

    def _forest_for(self, rows: int) -> DraftForest:
        if self._forest is None or self._forest.max_rows < rows:
            self._forest = DraftForest(self._context, len(self.requests))
        return self._forest

    def _consult(self, drafter: Drafter, forest: DraftForest) -> float:
        """Run the draft model over the plan while another pass should pay. Returns the time."""
        gate, plan = self._context.state.drafter_gate, forest.plan
        max_depth = drafter.max_depth()
        spent = 0.0
        for turn in range(DRAFTER_PASSES if max_depth else 0):
            asked, miss = self._unseen(drafter, max_depth)
            drafts = {id: draft for id, (draft, _) in asked.items()}
            seconds = self._price(drafter, drafts)
            tokens, time = plan.tokens, plan.time
            rate = tokens / (time + spent)
            if miss <= 0 or (seconds and not gate.pays(turn, miss, rate * seconds)):
                break
            self._merge(drafter, forest, asked)
            while drafter.blockwise:  # its one pass has told of every depth
                deeper, deeper_miss = self._unseen(drafter, max_depth)
                if not deeper_miss > 0:
                    break
                self._merge(drafter, forest, deeper)
            spent += seconds
            gate.observe(turn, miss, plan.tokens - tokens - rate * (plan.time - time))
        return spent

    def _unseen(self, drafter: Drafter, max_depth: int) -> tuple[Queries, float]:
        """What to ask the draft model now, and the chance that the target leaves a tree there."""
        trees = self._trees
        asked = {
            id: tree.draft(_worth_asking(tree, drafter, max_depth)) for id, tree in trees.items()
        }
        miss = sum(
            trees[id].miss_probability(n for n in (trees[id].root, *nodes) if not n.evaluated)
            for id, (_, nodes) in asked.items()
        )
        return asked, miss

    def _merge(self, drafter: Drafter, forest: DraftForest, asked: Queries) -> None:
        tops = drafter.evaluate({id: draft for id, (draft, _) in asked.items()})
        for id, (_, nodes) in asked.items():
            tree = self._trees[id]
            views = enumerate([tree.root, *nodes], ROOT)
            tree.merge((node, tops[id][index]) for index, node in views)
        forest.grow()

    def _price(self, model: SmallModel, drafts: dict[Id, Draft]) -> float:
        """Seconds for the model's next pass, with a share of what it has to catch up on."""
        backlog, cost = model.backlog(), model.cost
        if cost and not cost.passes and self._context.drafter:  # another model is about its size
            cost = self._context.drafter.cost
        if cost is None or not cost.passes:  # free, or yet to be measured
            return 0.0
        left = max(request.budget - request.generated for request in self.requests.values())
        width = 1 + max(map(len, drafts.values()))
        alone, behind = cost.of(len(drafts) * np.array([width, width + backlog]))
        return float(alone + (behind - alone) / min(max(left, 1), PAYBACK_TOKENS))


def _worth_asking(tree: DraftTree, drafter: Drafter, max_depth: int) -> list[Node]:
    """The likely nodes of the plan, up to the last that the draft model should now look at."""
    planned = tree.planned()
    if not drafter.trees:
        planned = tree.ranked(len(planned), trees=False)
    if drafter.stepwise:
        evaluated = {node.index for node in (tree.root, *planned) if node.evaluated}
        planned = [node for node in planned if node.parent in evaluated]
    planned = [node for node in planned if node.depth < max_depth]
    if drafter.blockwise:
        return planned
    new = [
        index
        for index, node in enumerate(planned)
        if not node.evaluated and node.path_probability >= DRAFTER_MIN_CHANCE
    ]
    return planned[: new[:DRAFTER_NEW_NODES][-1] + 1] if new else []
