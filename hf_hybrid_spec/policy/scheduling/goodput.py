"""The default policy: spend each pass where the expected tokens per second are highest."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from hf_hybrid_spec.policy.context import PolicyContext
from hf_hybrid_spec.policy.cost import charged
from hf_hybrid_spec.policy.draft import RECYCLED, Draft, Id, Outcome
from hf_hybrid_spec.policy.drafter_gate import DepthGate
from hf_hybrid_spec.policy.native.structs import Node
from hf_hybrid_spec.policy.protocols import Drafter, Policy, SmallModel
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.scheduling import revision
from hf_hybrid_spec.policy.scheduling.cascade import Cascade
from hf_hybrid_spec.policy.scheduling.constraints import Constraints
from hf_hybrid_spec.policy.scheduling.tree import BY_MODEL, DraftForest, DraftTree, RowState

DRAFTER_PASSES = 12  # the most in one step
DRAFTER_NEW_NODES = 8  # the most that one of those looks at for the first time, per row
DRAFTER_MIN_CHANCE = 0.06
PAYBACK_TOKENS = 32  # catching the drafter up is spread over at most this many coming tokens

Queries = dict[Id, tuple[Draft, list[Node]]]  # for each row, a draft to evaluate and its nodes


class _Proposed(NamedTuple):
    forest: DraftForest
    tree: DraftTree
    is_revised: bool


class Goodput(Policy):
    """Pools all sources into one tree a row, and verifies as much of it as pays, or none."""

    def __init__(self, context: PolicyContext) -> None:
        super().__init__()
        self._context, self._config, self._target = context, context.config, context.target
        self._states: dict[Id, RowState] = {}
        copy = context.self_drafter
        self._cascade = None if copy is None else Cascade(context, copy)
        self._forests: list[DraftForest] = []  # a second while two halves of the rows take turns
        self._trees: dict[Id, DraftTree] = {}  # of the last proposal
        self._proposed: dict[Id, _Proposed] = {}  # all that have yet to be observed
        self._timing: tuple[float, float] | None = None  # a pass's size and seconds, to be learned

    def add(self, request: Request) -> None:
        super().add(request)
        self._states[request.id] = RowState(request, self._config.sources)

    def remove(self, id: Id, length: int | None = None) -> None:
        self._learn_cost()
        super().remove(id, length)
        del self._states[id]
        self._proposed.pop(id, None)

    def propose(self, max_depth: dict[Id, int]) -> dict[Id, Draft]:
        if not max_depth:
            return {}
        forest = self._forest_for(max_depth)
        trees = forest.plant([(self._states[id], depth) for id, depth in max_depth.items()])
        self._trees = dict(zip(max_depth, trees, strict=True))
        forest.grow()
        constraints = Constraints(forest, self._trees, self.requests)
        constraints.apply()
        is_revised = False
        if self._context.drafter is not None:
            self._consult(self._context.drafter, forest)
            if self._context.reviser is not None:
                is_revised = revision.revise(self._context, forest, self._trees, self._price)
            constraints.apply()
        if self._cascade is not None:
            self._cascade.extend(forest, self._trees, constraints.apply)
        self._proposed |= {id: _Proposed(forest, t, is_revised) for id, t in self._trees.items()}
        return {id: tree.planned_draft() for id, tree in self._trees.items()}

    def observe(self, outcomes: dict[Id, Outcome], seconds: float | None = None) -> None:
        self._learn_cost()
        if seconds is not None:
            widths = [1 + len(outcome.draft) for outcome in outcomes.values()]
            size = charged(sum(widths), len(widths) * max(widths), self._target.padding)
            self._timing = size, seconds
        for id, outcome in outcomes.items():
            if (proposed := self._proposed.pop(id, None)) is not None:
                proposed.tree.learn(outcome.tokens)
                if proposed.is_revised:
                    revision.learn(self._context, id, proposed.tree, outcome.tokens)
            self.requests[id].learn(outcome, RECYCLED in self._config.sources)

    def catch_up(self, prefilling: Iterable[Id] = ()) -> None:
        self._learn_cost()
        for request in self.requests.values():
            request.unpack_tops()
        for id in prefilling:
            request = self.requests[id]
            request.index_text()
            self._context.state.shapes.tabulate(set(request.tokens))
            self._forest_for(self.requests.keys() - self._proposed.keys())

    def _learn_cost(self) -> None:
        if self._timing is not None:
            self._target.cost.observe(*self._timing)
            self._timing = None

    def _forest_for(self, rows: Collection[Id]) -> DraftForest:
        """One with room for these rows, that holds no other row's waiting tree."""
        taken = {proposed.forest for id, proposed in self._proposed.items() if id not in rows}
        forest = next((forest for forest in self._forests if forest not in taken), None)
        if forest is None or forest.max_rows < len(rows):
            forest = DraftForest(self._context, len(self.requests))
            self._forests = [forest, *taken]
        return forest

    def _consult(self, drafter: Drafter, forest: DraftForest) -> None:
        """Run the draft model over the plan while another pass should pay."""
        gate, plan = self._context.state.drafter_gate, forest.plan
        depth_gate = self._unroll(drafter)
        levels = 1 if depth_gate is None else depth_gate.levels  # the gate counts each as a pass
        max_depth = drafter.max_depth()
        turns = 1 if drafter.blockwise else DRAFTER_PASSES
        for turn in range(turns if max_depth else 0):
            asked, miss = self._unseen(drafter, max_depth)
            drafts = {id: draft for id, (draft, _) in asked.items()}
            seconds = self._price(drafter, drafts)
            rate = plan.tokens / plan.time
            if miss <= 0 or (seconds and not gate.pays(turn, levels * miss, rate * seconds)):
                break
            plan.charge(seconds)
            before = plan.tokens, plan.time
            has_news = self._merge(drafter, forest, asked)
            while drafter.blockwise and has_news:  # its one pass has told of every depth
                deeper, deeper_miss = self._unseen(drafter, max_depth)
                has_news = deeper_miss > 0 and self._merge(drafter, forest, deeper)
            gate.observe(turn, levels * miss, plan.gain_over(*before, rate))
            if depth_gate is not None:
                price = plan.tokens / plan.time * seconds / levels
                depth_gate.observe(self._expected_of_drafter(levels), price)

    def _unroll(self, drafter: Drafter) -> DepthGate | None:
        """If the drafter makes whole drafts, tell it how deep those pay for this many rows."""
        if not drafter.unrolls:
            return None
        gates = self._context.state.depth_gates
        gate = gates.setdefault(len(self._trees).bit_length(), DepthGate())
        drafter.unroll(gate.levels)
        return gate

    def _expected_of_drafter(self, depth: int) -> float:
        """The tokens that the plan expects at this depth, of those that only the drafter gave."""
        return sum(
            node.path_probability
            for tree in self._trees.values()
            for node in tree.planned()
            if node.depth == depth and node.source == BY_MODEL
        )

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

    def _merge(self, drafter: Drafter, forest: DraftForest, asked: Queries) -> bool:
        """Returns whether the drafter had a view of any new node."""
        tops = drafter.evaluate({id: draft for id, (draft, _) in asked.items()})
        has_news = False
        for id, (_, nodes) in asked.items():
            tree = self._trees[id]
            by_number = [*nodes, tree.root]  # ROOT is -1
            has_news |= tree.merge((by_number[number], top) for number, top in tops[id].items())
        forest.grow()
        return has_news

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
