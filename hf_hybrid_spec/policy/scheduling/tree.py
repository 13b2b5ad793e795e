"""One pass's proposed tokens: for each row, a tree with a chance at every node.

The nodes lie in one array, on which the code in native/ works. A `Node` is a view into it, and
holds until the next `DraftForest.plant`.
"""

from array import array
from collections.abc import Iterable
from ctypes import addressof, byref, sizeof

import numpy as np

from hf_hybrid_spec.policy.context import PolicyContext
from hf_hybrid_spec.policy.draft import (
    HINTERS,
    MODEL,
    RECYCLED,
    SELF,
    SOURCES,
    SUFFIX,
    Draft,
    Hint,
    TopK,
)
from hf_hybrid_spec.policy.estimation.node_features import NODE_FEATURES
from hf_hybrid_spec.policy.estimation.predictor import parts_of
from hf_hybrid_spec.policy.native import structs
from hf_hybrid_spec.policy.native.library import int32s, library
from hf_hybrid_spec.policy.native.structs import Node
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.scheduling.allocation import RANKED, SlotPlan
from hf_hybrid_spec.policy.sources.suffix_index import Storage

MAX_WIDTH = 1024  # nodes in one row's draft, whatever `max_draft_tokens` allows
GROWTH_ROUNDS = 4
MIN_PROPOSAL = 0.01  # as in native/expansion.h
# The array has room for this many proposals, and once it is full the trees stop growing.
_SPARE_NODES, _NODES_PER_SLOT = 8192, 16
_SOURCES = (*SOURCES, *HINTERS)  # as native code numbers them
BY_MODEL = _SOURCES.index(MODEL)
BY_SELF = _SOURCES.index(SELF)  # `Node.evaluated`, once the 4-bit copy has seen the node


class RowState(structs.Tree):
    """What one request's trees draw on, with running rates of how their proposals have fared."""

    def __init__(self, request: Request, sources: frozenset[str]) -> None:
        super().__init__(copy_rate_fast=0.5, copy_rate_slow=0.5, hit_rate=0.5)
        self.request = request
        self.copies = SUFFIX in sources
        self._table = request.recycled  # native code points at it
        self.recycled = self._table.address if RECYCLED in sources else None
        self.storages: tuple[Storage, Storage | None] | None = None


class DraftForest:
    """The trees of up to `max_rows` rows, and the plan that chooses from them. For one thread."""

    def __init__(self, context: PolicyContext, max_rows: int = 1) -> None:
        self.native = library()
        self.max_rows = max_rows
        self._shapes = context.state.shapes
        width = int(min(context.config.max_draft_tokens, MAX_WIDTH))
        capacity = _SPARE_NODES + max_rows * (1 + _NODES_PER_SLOT * width)
        self.plan = SlotPlan(context.target, max_rows, width)
        self._network = parts_of(context.predictor).node.native(len(NODE_FEATURES))
        self._struct = structs.Forest(
            network=addressof(self._network),
            plan=addressof(self.plan),
            vocab_size=context.target.vocab_size,
            shape_count=len(self._shapes.table),
            capacity=capacity,
            branches=context.target.trees,
        )
        memory = np.empty(capacity * sizeof(Node), np.uint8)
        self.nodes = (Node * capacity).from_buffer(memory.data)
        self._scratch = np.empty(capacity, np.int32)
        self._rows = np.zeros(max_rows, np.uintp)
        self._struct.point(nodes=memory, trees=self._rows, scratch=self._scratch)
        self._struct.point(shapes=self._shapes.table, calibration=context.state.calibration.state)
        self.address = addressof(self._struct)
        self.written = array("i", [0] * 4 * max(width, 1))  # where a draft is written
        self.written_address = self.written.buffer_info()[0]
        self._states: list[RowState] = []

    def plant(self, rows: list[tuple["RowState", int]]) -> list["DraftTree"]:
        """A new tree for each row, after its request's last token and down to this depth."""
        self._states = [state for state, _ in rows]  # native code points at them
        self._rows[: len(rows)] = [addressof(state) for state in self._states]
        self._struct.count = self._struct.scored = len(rows)
        trees = [DraftTree(self, row, state, depth) for row, (state, depth) in enumerate(rows)]
        self.plan.reset(len(rows))
        return trees

    def grow(self) -> None:
        """Ask the free sources for more wherever the best plan ends."""
        if self._struct.scored < self._struct.count:  # there are hints
            self.score()
        self.replan()
        for _ in range(GROWTH_ROUNDS):
            if not self.native.grow_plan(self.address):
                break
            self.score()
            self.replan()

    def replan(self) -> None:
        self.native.replan(self.address)

    def score(self) -> None:
        """Give the new nodes their chances."""
        self._decode_shapes()
        self.native.score(self.address)

    def features(self) -> np.ndarray:
        """What `score` would give the predictor: [new nodes, NODE_FEATURES]."""
        self._decode_shapes()
        features = np.empty((self._struct.count - self._struct.scored, len(NODE_FEATURES)), "f4")
        self.native.unscored_features(self.address, features.ctypes.data)
        return features

    def _decode_shapes(self) -> None:
        while count := self.native.missing_shapes(self.address):
            self._shapes.tabulate(self._scratch[:count].tolist())


class DraftTree:
    """One row of a forest."""

    def __init__(self, forest: DraftForest, row: int, state: RowState, max_depth: int) -> None:
        self._forest, self._native, self._row, self._state = forest, forest.native, row, state
        self.max_depth = state.max_depth = max(min(max_depth, forest.plan.width), 0)
        state.generated = state.request.generated
        # Matches point into these, and another thread may give the history new ones.
        state.storages = state.request.storages()
        current, earlier = state.storages
        earlier_address = None if earlier is None else earlier.address
        self._native.plant(forest.address, row, current.address, earlier_address, state.copies)
        hints = state.request.hints(self.max_depth)
        if state.copies:
            hints += state.request.hints_of_siblings(self.max_depth)
        for hint in hints:
            self.add_hint(self.root, hint)

    @property
    def root(self) -> Node:
        return self._forest.nodes[self._row]

    def children(self, node: Node) -> list[Node]:
        children = []
        index = node.first_child
        while index >= 0:
            child = self._forest.nodes[index]
            children.append(child)
            index = child.next_sibling
        return children

    def add_hint(self, node: Node, hint: Hint) -> None:
        """Hang the hint's chain under `node`. The forest must be scored afterwards."""
        chain = int32s(hint.tokens), array("d", hint.chances).tobytes(), len(hint.tokens)
        place = self._forest.address, byref(self._state), byref(node)
        self._native.add_hint(*place, *chain, _SOURCES.index(hint.source))

    def forbid(self, node: Node) -> None:
        self._native.forbid(self._forest.address, byref(node))

    def expand_along(self, tokens: list[int], least: float) -> list[list[Node]]:
        """The unscored proposals in each token's place, until one of the tokens is not among them.

        Proposals weaker than `least` are left out. The tree must be new.
        """
        families = []
        node = self.root
        for token in tokens:
            self._native.expand(self._forest.address, byref(self._state), byref(node), least)
            families.append(self.children(node))
            found = [child for child in families[-1] if child.token == token]
            if not found:
                break
            node = found[0]
        return families

    def planned(self) -> list[Node]:
        """The nodes that the next pass is to verify, best first."""
        plan = self._forest.plan
        return self._views(plan.nodes[self._row, : plan.counts[self._row]])

    def ranked(self, count: int, trees: bool, least: float = 0.0) -> list[Node]:
        """The likeliest nodes, best first, which puts every parent before its children."""
        ranked = np.empty(min(count, self._forest.plan.width), RANKED)
        count = self._native.rank_nodes(
            self._forest.address, self._row, len(ranked), trees, ranked.ctypes.data
        )
        return self._views(ranked[:count][ranked["probability"][:count] >= least])

    def ancestry(self, nodes: list[Node]) -> list[Node]:
        """These nodes and all that lead to them, without the root."""
        found: dict[int, Node] = {}
        for node in nodes:
            while node.depth and node.index not in found:
                found[node.index] = node
                node = self._forest.nodes[node.parent]
        return list(found.values())

    def miss_probability(self, nodes: Iterable[Node]) -> float:
        """The chance that the target leaves the tree's likeliest path at one of these nodes."""
        return sum(
            node.path_probability
            * (1 - max((child.conditional_probability for child in self.children(node)), default=0))
            for node in nodes
            if node.depth < self.max_depth
        )

    def merge(self, views: Iterable[tuple[Node, TopK]], source: str = MODEL) -> bool:
        """Add a drafter's view of what follows each node, and return whether any was news.

        The copy's view replaces a draft model's.
        """
        forest, number = self._forest, _SOURCES.index(source)
        new = [
            (node, top)
            for node, top in views
            if node.evaluated < number and node.depth < self.max_depth
        ]
        for node, _ in new:
            self._native.grow(forest.address, byref(self._state), byref(node))
        forest.score()
        for node, top in new:
            shares = array("d", top.values()).tobytes()
            self._native.merge_view(
                forest.address, byref(node), int32s(top), shares, len(top), number
            )
        return bool(new)

    def planned_draft(self) -> Draft:
        forest = self._forest
        size = self._native.write_planned(forest.address, self._row, forest.written_address)
        return self._written(size)

    def draft(self, chosen: list[Node]) -> tuple[Draft, list[Node]]:
        """`chosen` as a draft, and its nodes in the draft's order."""
        forest = self._forest
        ranked = np.zeros(min(len(chosen), forest.plan.width), RANKED)
        ranked["node"] = [node.index for node in chosen]
        size = self._native.write_draft(
            forest.address,
            self._row,
            ranked.tobytes(),
            len(ranked),
            forest.written_address,
        )
        nodes = [forest.nodes[index] for index in forest.written[: 4 * size : 4]]
        return self._written(size), nodes

    def expected(self, nodes: list[Node]) -> float:
        """How many of `nodes`, parents first, are expected to be accepted as things now stand."""
        for node in nodes:
            parent = self._forest.nodes[node.parent]
            node.path_probability = parent.path_probability * node.conditional_probability
        return sum(node.path_probability for node in nodes)

    def follow(self, tokens: list[int]) -> list[Node]:
        """The nodes that spell the longest prefix of `tokens`."""
        path = [self.root]
        for token in tokens:
            found = [child for child in self.children(path[-1]) if child.token == token]
            if not found:
                break
            path += found
        return path[1:]

    def learn(self, tokens: list[int]) -> None:
        """Correct the calibration and the running rates by the tokens that the target emitted."""
        self._native.learn(self._forest.address, self._row, int32s(tokens), len(tokens))

    def _views(self, ranked: np.ndarray) -> list[Node]:
        return [self._forest.nodes[index] for index in ranked["node"].tolist()]

    def _written(self, size: int) -> Draft:
        numbers = self._forest.written[: 4 * size].tolist()  # index, token, parent, source
        return Draft(numbers[1::4], numbers[2::4], [_SOURCES[source] for source in numbers[3::4]])
