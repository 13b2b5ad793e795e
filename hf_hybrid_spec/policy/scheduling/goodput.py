"""The default policy: spend each pass where the expected tokens per second are highest."""

import numpy as np

from hf_hybrid_spec.policy.context import PolicyContext
from hf_hybrid_spec.policy.draft import RECYCLED, ROOT, Draft, Id, Outcome
from hf_hybrid_spec.policy.estimation.node_features import Expander, Node
from hf_hybrid_spec.policy.protocols import Companion, Drafter, Policy, SmallModel
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.scheduling.allocation import Plan, best_plan
from hf_hybrid_spec.policy.scheduling.cost import charged
from hf_hybrid_spec.policy.scheduling.tree import DraftTree

GROWTH_ROUNDS = 4
DRAFTER_PASSES = 12  # the most in one step
DRAFTER_NEW_NODES = 8  # the most that one of those looks at for the first time, per row
DRAFTER_MIN_CHANCE = 0.06
PAYBACK_TOKENS = 32  # catching the drafter up is spread over at most this many coming tokens


class Goodput(Policy):
    """Pools all sources into one tree a row, and verifies as much of it as pays, or none."""

    def __init__(self, context: PolicyContext) -> None:
        super().__init__()
        self._context, self._config, self._target = context, context.config, context.target
        self._expanders: dict[Id, Expander] = {}
        self._pools: dict[Id, DraftTree] = {}

    def add(self, request: Request) -> None:
        super().add(request)
        self._expanders[request.id] = Expander(
            request, self._config.sources, self._context.state.shapes, self._target.vocab_size
        )

    def remove(self, id: Id, length: int | None = None) -> None:
        super().remove(id, length)
        del self._expanders[id]

    def propose(self, max_depth: dict[Id, int]) -> dict[Id, Draft]:
        most = self._config.max_draft_tokens
        self._pools = {
            id: DraftTree(self._context, self._expanders[id], min(depth, most))
            for id, depth in max_depth.items()
        }
        plan = self._grow()
        if self._context.drafter is not None:
            plan = self._consult(self._context.drafter, plan)
        return {id: pool.draft(plan.nodes[id])[0] for id, pool in self._pools.items()}

    def observe(self, outcomes: dict[Id, Outcome], seconds: float | None = None) -> None:
        if seconds is not None:
            widths = [1 + len(outcome.draft) for outcome in outcomes.values()]
            size = charged(sum(widths), len(widths) * max(widths), self._target.padding)
            self._target.cost.observe(size, seconds)
        for id, outcome in outcomes.items():
            if id in self._pools:
                self._pools.pop(id).learn(outcome.tokens)
            self.requests[id].learn(outcome, RECYCLED in self._config.sources)

    def _grow(self) -> Plan:
        """Ask the free sources for more wherever the best plan ends."""
        plan = self._plan()
        for _ in range(GROWTH_ROUNDS):
            grown = False
            for row, pool in self._pools.items():
                nodes = plan.nodes[row]
                # A child is less likely than its parent, and must beat what is already planned.
                bar = min(1.5 * nodes[-1].path_probability, 0.15) if nodes else 0.0
                if ends := pool.open(
                    [pool.root, *(node for node in nodes if node.path_probability > bar)]
                ):
                    pool.grow(ends)
                    grown = True
            if not grown:
                break
            plan = self._plan()
        return plan

    def _plan(self) -> Plan:
        most, trees = self._config.max_draft_tokens, self._target.trees
        ranked = {id: pool.ranked(most, trees) for id, pool in self._pools.items()}
        return best_plan(ranked, self._target)

    def _consult(self, drafter: Drafter, plan: Plan) -> Plan:
        """Run the draft model over the plan, for as long as another pass is expected to pay."""
        gate, max_depth, spent = self._context.state.drafter_gate, drafter.max_depth(), 0.0
        for turn in range(DRAFTER_PASSES if max_depth else 0):
            asked = {
                row: pool.draft(_worth_asking(pool, plan.nodes[row], drafter, max_depth))
                for row, pool in self._pools.items()
            }
            miss = sum(
                _miss_probability(self._pools[row], nodes) for row, (_, nodes) in asked.items()
            )
            drafts = {row: draft for row, (draft, _) in asked.items()}
            seconds = self._price(drafter, drafts)
            rate = plan.tokens / (plan.time + spent)
            if miss <= 0 or (seconds and not gate.pays(turn, miss, rate * seconds)):
                break
            tops = drafter.evaluate(drafts)
            for row, (_, nodes) in asked.items():
                pool = self._pools[row]
                pool.merge({n: tops[row][i] for i, n in enumerate([pool.root, *nodes], ROOT)})
            before, plan = plan, self._grow()
            spent += seconds
            gained = plan.tokens - before.tokens - rate * (plan.time - before.time)
            gate.observe(turn, miss, gained)
        companion = self._context.companion
        if companion is not None and any(pool.root.evaluated for pool in self._pools.values()):
            return self._judge(companion, plan, spent)
        return plan

    def _judge(self, companion: Companion, plan: Plan, spent: float) -> Plan:
        """Let the companion judge what the drafter has seen, if a better plan should pay for it."""
        context, max_depth = self._context, companion.max_depth()
        asked = {}
        for row, pool in self._pools.items():
            nodes = pool.ranked(self._config.max_draft_tokens, companion.trees)
            asked[row] = pool.draft([n for n in nodes if n.evaluated and n.depth < max_depth])
        drafts = {row: draft for row, (draft, _) in asked.items()}
        gate, rate = context.state.companion_gate, plan.tokens / (plan.time + spent)
        seconds = self._price(companion, drafts)
        if not max_depth or (gate and seconds and not gate.pays(0, plan.tokens, rate * seconds)):
            return plan
        assert context.blend is not None
        agreements = companion.judge(drafts)
        context.blend.revise(
            {
                node: agreements[row][index]
                for row, (_, nodes) in asked.items()
                for index, node in enumerate([self._pools[row].root, *nodes], ROOT)
            }
        )
        # The gain is over the old plan, as the new chances see it.
        before = sum(self._pools[row].expected(nodes) for row, nodes in plan.nodes.items())
        revised = self._plan()
        after = sum(node.path_probability for nodes in revised.nodes.values() for node in nodes)
        if gate is not None:
            gate.observe(0, plan.tokens, after - before - rate * (revised.time - plan.time))
        return revised

    def _price(self, model: SmallModel, drafts: dict[Id, Draft]) -> float:
        """Seconds for the model's next pass, with a share of what it has to catch up on."""
        backlog, cost = model.backlog(), model.cost
        if cost and not cost.passes and self._context.drafter:  # a companion is about its size
            cost = self._context.drafter.cost
        if cost is None or not cost.passes:  # free, or yet to be measured
            return 0.0
        left = max(request.budget - request.generated for request in self.requests.values())
        width = 1 + max(map(len, drafts.values()))
        alone, behind = cost.of(len(drafts) * np.array([width, width + backlog]))
        return float(alone + (behind - alone) / min(max(left, 1), PAYBACK_TOKENS))


def _worth_asking(
    pool: DraftTree, planned: list[Node], drafter: Drafter, max_depth: int
) -> list[Node]:
    """The likely nodes of the plan, up to the last that the draft model should now look at."""
    if not drafter.trees:
        planned = pool.ranked(len(planned), trees=False)
    if drafter.stepwise:
        ready = {c for node in (pool.root, *planned) if node.evaluated for c in node.children or ()}
        planned = [node for node in planned if node in ready]
    planned = [node for node in planned if node.depth < max_depth]
    new = [
        index
        for index, node in enumerate(planned)
        if not node.evaluated and node.path_probability >= DRAFTER_MIN_CHANCE
    ]
    return planned[: new[:DRAFTER_NEW_NODES][-1] + 1] if new else []


def _miss_probability(pool: DraftTree, nodes: list[Node]) -> float:
    """The chance that the target leaves the tree at one of these nodes, unseen by the drafter."""
    return sum(
        node.path_probability
        * (1 - max((child.conditional_probability for child in node.children or ()), default=0.0))
        for node in (pool.root, *nodes)
        if not node.evaluated and node.depth < pool.max_depth
    )
