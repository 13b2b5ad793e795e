"""Drafting from the free sources in plain Python: the oracle for the compiled code."""

from dataclasses import dataclass, field
from heapq import heappop, heappush

import numpy as np

from hf_hybrid_spec.policy.draft import RECYCLED, SUFFIX, TARGET
from hf_hybrid_spec.policy.estimation.node_features import NODE_FEATURES
from hf_hybrid_spec.policy.estimation.shapes import TokenShapes
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.sources.recycled import Context
from hf_hybrid_spec.policy.sources.suffix_index import DEPTH, END

MATCHES, SIBLINGS, AHEAD, ROUNDS, LOOKUPS = 24, 6, 64, 4, 32
MIN_CHANCE, MIN_PROPOSAL = 0.004, 0.01
# Each number x enters as log(1 + x * scale), which spreads out small probabilities.
_SCALES = np.array(
    [30 if "after_" in name or "share" in name else 1 for name in NODE_FEATURES[:22]],
    np.float32,
)

# A match: its length at the lookup, whether it is in the request's own text, age, continuation.
Occurrence = tuple[int, bool, int, list[int]]


@dataclass(slots=True, eq=False)
class Node:
    context: Context  # ends with this node's token
    depth: int
    source: str = TARGET
    occurrences: list[Occurrence] = field(default_factory=list)
    children: list["Node"] | None = None  # None until the free sources have been asked
    conditional_probability: float = 1.0  # of acceptance, given the parent's
    path_probability: float = 1.0  # of acceptance
    path: tuple[int, ...] = ()
    since_lookup: int = 0  # tokens since its occurrences were found

    @property
    def token(self) -> int:
        return self.context[2]


class RecentNodes:
    """Running rates, over one request, of how often the proposals held the next token."""

    def __init__(self) -> None:
        self.copy_fast = self.copy_slow = self.hit = 0.5

    def follow(self, parent: Node, token: int) -> Node | None:
        """Note that `token` came after `parent`, and return the child that holds it."""
        child = next((child for child in parent.children or () if child.token == token), None)
        copied = child is not None and child.source == SUFFIX
        self.copy_fast += 0.25 * (copied - self.copy_fast)
        self.copy_slow += 0.04 * (copied - self.copy_slow)
        if parent.children and parent.children[0].source == SUFFIX:
            self.hit += 0.1 * ((child is parent.children[0]) - self.hit)
        return child


class Expander:
    """Gives nodes their children, and collects the children's features until they are taken."""

    def __init__(
        self, request: Request, sources: frozenset[str], shapes: TokenShapes, vocab_size: int
    ) -> None:
        self.recent = RecentNodes()
        self._request, self._shapes, self._vocab_size = request, shapes, vocab_size
        self._copies, self._recycles = SUFFIX in sources, RECYCLED in sources
        self._lookups = 0
        self._nodes: list[Node] = []
        self._numbers: list[float] = []

    def root(self) -> Node:
        self._lookups = 0
        self.look_up(root := Node(self._request.context, 0))
        return root

    def look_up(self, node: Node) -> None:
        """The matches of the text that ends with this node, if the tree has a lookup left."""
        if not self._copies or self._lookups == LOOKUPS:
            return
        request, text = self._request, [*self._request.tokens, *node.path]
        indexes = (
            request._updated_index(),
            *([request._history.index] if request._history is not None else []),
        )
        node.occurrences = [
            (length, not earlier, age, following)
            for earlier, index in enumerate(indexes)
            for length, age, following in index.matches(text, MATCHES)
        ]
        node.occurrences.sort(key=lambda occurrence: -occurrence[0])
        node.since_lookup, self._lookups = 0, self._lookups + 1

    def expand(self, node: Node, least: float) -> list[Node]:
        """Children, the longest match's first. Proposals weaker than `least` are left out."""
        depth, generated = node.since_lookup, self._request.generated
        groups: dict[int, list[Occurrence]] = {}
        weights: dict[int, float] = {}
        for occurrence in node.occurrences if depth < DEPTH else ():
            token = occurrence[3][depth]
            weight = (occurrence[0] + depth) ** 2
            if token in groups:
                groups[token].append(occurrence)
                weights[token] += weight
            elif token != END:
                groups[token], weights[token] = [occurrence], weight
        total = sum(weights.values())
        tokens = list(groups)
        if len(tokens) > 1:
            others = sorted(tokens[1:], key=weights.__getitem__, reverse=True)[: SIBLINGS - 1]
            tokens[1:] = [token for token in others if weights[token] >= least * total]
        tops = self._request.recycled.after(node.context) if self._recycles else ({}, {}, {})
        firsts = [next(iter(top.values()), 0.0) for top in tops]
        for top in tops:
            for token, probability in top.items():
                if probability < least:
                    break
                if token not in tokens:
                    tokens.append(token)

        longest = node.occurrences[0][0] + depth if groups else 0
        about_parent = (min(depth, 16), min(longest, DEPTH), len(node.occurrences), len(groups))
        recent = (
            min(generated, 256),
            self.recent.copy_fast,
            self.recent.copy_slow,
            self.recent.hit,
        )
        node.children = []
        for rank, token in enumerate(tokens):
            if token >= self._vocab_size:  # from a history that another model wrote
                continue
            group = groups.get(token, [])
            about_copy: tuple[float, ...] = (0,) * 8
            if group:
                own_match = earlier = own_count = 0
                for length, is_own, _, _ in reversed(group):
                    if is_own:
                        own_match, own_count = length + depth, own_count + 1
                    else:
                        earlier = length + depth
                _, is_own, age, _ = group[0]
                about_copy = (
                    *(min(own_match, DEPTH), min(earlier, DEPTH)),
                    *(own_count, len(group) - own_count),
                    *(weights[token] / total, min(rank, SIBLINGS), min(age, 2048) * is_own),
                    is_own and age > generated + depth,
                )
            self._numbers += (
                *about_parent,
                *firsts,
                *about_copy,
                *(tops[0].get(token, 0.0), tops[1].get(token, 0.0), tops[2].get(token, 0.0)),
                *recent,
            )
            context = (node.context[1], node.context[2], token)
            child = Node(context, node.depth + 1, SUFFIX if group else RECYCLED, group)
            child.path, child.since_lookup = (*node.path, token), depth + 1
            node.children.append(child)
        self._nodes += node.children
        return node.children

    def take(self) -> tuple[list[Node], np.ndarray]:
        """The nodes made since the last call, and their features in the order of NODE_FEATURES."""
        nodes, numbers = self._nodes, np.array(self._numbers, np.float32)
        self._nodes, self._numbers = [], []
        columns = [
            np.log1p(numbers.reshape(len(nodes), len(_SCALES)) * _SCALES),
            self._shapes.of([node.context[1] for node in nodes]),
            self._shapes.of([node.context[2] for node in nodes]),
        ]
        return nodes, np.concatenate(columns, axis=1)


class Tree:
    """Under a calibration that has learned nothing, which passes the predictor's logit on."""

    def __init__(self, expander, network, max_depth):
        self.root, self.max_depth = expander.root(), max_depth
        self._expander, self._network = expander, network

    def ranked(self, count: int, trees: bool) -> list[Node]:
        """The likeliest nodes, best first, which puts every parent before its children."""
        nodes: list[Node] = []
        heap: list[tuple[float, int, Node]] = []
        node, pushed = self.root, 0
        while len(nodes) < count:
            for child in node.children or ():
                child.path_probability = node.path_probability * child.conditional_probability
                if child.path_probability >= MIN_CHANCE:
                    pushed += 1
                    heappush(heap, (-child.path_probability, pushed, child))
            if not heap:
                break
            node = heappop(heap)[2]
            nodes.append(node)
            if not trees:
                heap.clear()
        return nodes

    def open(self, nodes: list[Node]) -> list[Node]:
        """Those of `nodes` under which the free sources have yet to propose."""
        return [node for node in nodes if node.children is None and node.depth < self.max_depth]

    def grow(self, nodes: list[Node]) -> None:
        """Expand open nodes, and score all their new descendants in one call of the predictor."""
        parents = []
        for node in nodes:
            least = MIN_PROPOSAL / node.path_probability
            if node.depth and not node.occurrences:
                self._expander.look_up(node)
            # Run ahead along a match for about as long as it is likely to hold.
            matched = node.occurrences[0][0] + node.since_lookup if node.occurrences else 0
            ahead = min(2 * matched - 1, int(AHEAD * node.path_probability))
            for _ in range(min(self.max_depth - node.depth, max(ahead, 1))):
                parents.append(node)
                children = self._expander.expand(node, least)
                if not (children and children[0].occurrences):
                    break
                node, least = children[0], max(least, 0.08)
        fresh, features = self._expander.take()
        chances = dict(zip(fresh, 1 / (1 + np.exp(-self._network(features))), strict=True))
        for parent in parents:
            total = max(sum(chances[child] for child in parent.children), 1)
            for child in parent.children:
                child.conditional_probability = float(chances[child] / total)

    def best(self, count, trees):
        """The nodes of a pass whose width costs nothing."""
        for _ in range(ROUNDS):
            nodes = self.ranked(count, trees)
            bar = min(1.5 * nodes[-1].path_probability, 0.15) if nodes else 0.0
            self.grow(self.open([self.root, *(n for n in nodes if n.path_probability > bar)]))
        return self.ranked(count, trees)
