"""The default policy: spend each pass where the expected tokens per second are highest."""

import numpy as np

from hf_hybrid_spec.policy.context import Companion, Drafter, PolicyContext, SmallModel
from hf_hybrid_spec.policy.draft import RECYCLED, ROOT, Draft, Outcome
from hf_hybrid_spec.policy.estimation.node_features import Expander, Node
from hf_hybrid_spec.policy.scheduling.allocation import Plan, best_plan
from hf_hybrid_spec.policy.scheduling.tree import DraftTree

GROWTH_ROUNDS = 4
DRAFTER_PASSES = 12  # the most in one step
DRAFTER_NEW_NODES = 8  # the most that one of those looks at for the first time, per row
DRAFTER_MIN_CHANCE = 0.06
PAYBACK_TOKENS = 32  # catching the drafter up is spread over at most this many coming tokens


class Goodput:
    """Pools all sources into one tree a row, and verifies as much of it as pays, or none."""

    def __init__(self, session: PolicyContext) -> None:
        self._session = session
        self._expanders = [
            Expander(request, session.sources, session.shapes, session.vocab_size)
            for request in session.requests
        ]
        self._pools: dict[int, DraftTree] = {}

    def allocate(self, room: dict[int, int]) -> dict[int, Draft]:
        session = self._session
        most = session.max_draft_tokens
        self._pools = {
            row: DraftTree(session, self._expanders[row], min(depth, most))
            for row, depth in room.items()
        }
        plan = self._grow()
        if session.drafter is not None:
            plan = self._consult(session.drafter, plan)
        return {row: pool.draft(plan.nodes[row])[0] for row, pool in self._pools.items()}

    def observe(self, outcomes: dict[int, Outcome]) -> None:
        for row, outcome in outcomes.items():
            if row in self._pools:
                self._pools.pop(row).learn(outcome.tokens)
            self._session.requests[row].advance(outcome, RECYCLED in self._session.sources)

    def _grow(self) -> Plan:
        """Ask the free sources for more wherever the best plan ends."""
        plan = self._plan()
        for _ in range(GROWTH_ROUNDS):
            grown = False
            for row, pool in self._pools.items():
                nodes = plan.nodes[row]
                # A child is less likely than its parent, and must beat what is already planned.
                bar = min(1.5 * nodes[-1].chance, 0.15) if nodes else 0.0
                if ends := pool.open([pool.root, *(node for node in nodes if node.chance > bar)]):
                    pool.grow(ends)
                    grown = True
            if not grown:
                break
            plan = self._plan()
        return plan

    def _plan(self) -> Plan:
        session = self._session
        most, trees = session.max_draft_tokens, session.trees
        return best_plan({r: pool.ranked(most, trees) for r, pool in self._pools.items()}, session)

    def _consult(self, drafter: Drafter, plan: Plan) -> Plan:
        """Run the draft model over the plan, for as long as another pass is expected to pay."""
        value, reach, spent = self._session.drafter_gate, drafter.reach(), 0.0
        for turn in range(DRAFTER_PASSES if reach else 0):
            asked = {
                row: pool.draft(_worth_asking(pool, plan.nodes[row], drafter, reach))
                for row, pool in self._pools.items()
            }
            blind = sum(_blind(self._pools[row], nodes) for row, (_, nodes) in asked.items())
            drafts = {row: draft for row, (draft, _) in asked.items()}
            seconds = self._price(drafter, drafts)
            rate = plan.tokens / (plan.time + spent)
            if blind <= 0 or (seconds and not value.pays(turn, blind, rate * seconds)):
                break
            tops = drafter.evaluate(drafts)
            for row, (_, nodes) in asked.items():
                pool = self._pools[row]
                pool.merge({n: tops[row][i] for i, n in enumerate([pool.root, *nodes], ROOT)})
            before, plan = plan, self._grow()
            spent += seconds
            gained = plan.tokens - before.tokens - rate * (plan.time - before.time)
            value.observe(turn, blind, gained)
        companion = self._session.companion
        if companion is not None and any(pool.root.evaluated for pool in self._pools.values()):
            return self._second_opinion(companion, plan, spent)
        return plan

    def _second_opinion(self, companion: Companion, plan: Plan, spent: float) -> Plan:
        """Let the companion judge what the drafter has seen, if a better plan should pay for it."""
        session, reach = self._session, companion.reach()
        asked = {}
        for row, pool in self._pools.items():
            nodes = pool.ranked(session.max_draft_tokens, companion.trees)
            asked[row] = pool.draft([n for n in nodes if n.evaluated and n.depth < reach])
        drafts = {row: draft for row, (draft, _) in asked.items()}
        value, rate = session.companion_gate, plan.tokens / (plan.time + spent)
        seconds = self._price(companion, drafts)
        if not reach or (value and seconds and not value.pays(0, plan.tokens, rate * seconds)):
            return plan
        assert session.opinion is not None
        verdicts = companion.judge(drafts)
        session.opinion.revise(
            {
                node: verdicts[row][index]
                for row, (_, nodes) in asked.items()
                for index, node in enumerate([self._pools[row].root, *nodes], ROOT)
            }
        )
        # The gain is over the old plan, as the new chances see it.
        before = sum(self._pools[row].expected(nodes) for row, nodes in plan.nodes.items())
        revised = self._plan()
        after = sum(node.chance for nodes in revised.nodes.values() for node in nodes)
        if value is not None:
            value.observe(0, plan.tokens, after - before - rate * (revised.time - plan.time))
        return revised

    def _price(self, model: SmallModel, drafts: dict[int, Draft]) -> float:
        """Seconds for the model's next pass, with a share of what it has to catch up on."""
        backlog, cost = model.backlog(list(drafts)), model.cost
        if cost and not cost.passes and self._session.drafter:  # a companion is about its size
            cost = self._session.drafter.cost
        if cost is None or not cost.passes:  # free, or yet to be measured
            return 0.0
        left = max(request.budget - request.generated for request in self._session.requests)
        width = 1 + max(map(len, drafts.values()))
        alone, behind = cost.of(len(drafts) * np.array([width, width + backlog]))
        return float(alone + (behind - alone) / min(max(left, 1), PAYBACK_TOKENS))


def _worth_asking(pool: DraftTree, planned: list[Node], drafter: Drafter, reach: int) -> list[Node]:
    """The likely nodes of the plan, up to the last that the draft model should now look at."""
    if not drafter.trees:
        planned = pool.ranked(len(planned), trees=False)
    if drafter.stepwise:
        ready = {c for node in (pool.root, *planned) if node.evaluated for c in node.children or ()}
        planned = [node for node in planned if node in ready]
    planned = [node for node in planned if node.depth < reach]
    new = [
        index
        for index, node in enumerate(planned)
        if not node.evaluated and node.chance >= DRAFTER_MIN_CHANCE
    ]
    return planned[: new[:DRAFTER_NEW_NODES][-1] + 1] if new else []


def _blind(pool: DraftTree, nodes: list[Node]) -> float:
    """The chance that the target leaves the tree at one of these nodes, unseen by the drafter."""
    return sum(
        node.chance * (1 - max((child.step for child in node.children or ()), default=0.0))
        for node in (pool.root, *nodes)
        if not node.evaluated and node.depth < pool.max_depth
    )
