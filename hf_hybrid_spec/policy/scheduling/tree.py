"""One row's pool of proposed tokens for one pass: a tree with a chance at every node."""

from heapq import heappop, heappush

from hf_hybrid_spec.policy.context import PolicyContext
from hf_hybrid_spec.policy.draft import MODEL, ROOT, Draft, TopK
from hf_hybrid_spec.policy.estimation.node_features import Expander, Node
from hf_hybrid_spec.policy.estimation.predictor import parts_of

MIN_CHANCE = 0.004  # a node below this is not worth its bookkeeping, even in a free slot
MIN_PROPOSAL = 0.01  # what a sibling must weigh under a parent that is sure to be accepted
AHEAD = 64  # the most that is expanded at once below a sure node; less below an unlikely one


class DraftTree:
    def __init__(self, context: PolicyContext, expander: Expander, max_depth: int) -> None:
        self.root = expander.root()
        self.max_depth = max_depth
        self._context, self._expander = context, expander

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
            # Run ahead along a match for about as long as it is likely to hold.
            matched = node.occurrences[0][0] + node.depth if node.occurrences else 0
            ahead = min(2 * matched - 1, int(AHEAD * node.path_probability))
            for _ in range(min(self.max_depth - node.depth, max(ahead, 1))):
                parents.append(node)
                children = self._expander.expand(node, least)
                if not (children and children[0].occurrences):
                    break
                node, least = children[0], max(least, 0.08)
        fresh, features = self._expander.take()
        logits = parts_of(self._context.predictor).node(features).tolist()
        for node, logit in zip(fresh, logits, strict=True):
            node.logit = logit
        self._estimate(parents)

    def merge(self, views: dict[Node, TopK]) -> None:
        """Add the draft model's view of what follows each of these nodes."""
        views = {n: top for n, top in views.items() if not n.evaluated and n.depth < self.max_depth}
        self.grow(self.open(list(views)))
        for node, top in views.items():
            children = node.children = node.children or []
            known = {child.token for child in children}
            children += [
                Node((*node.context[1:], token), node.depth + 1, MODEL)
                for token in top
                if token not in known
            ]
            for child in children:
                child.drafter_probability = top.get(child.token, 0.0)
            node.evaluated = True
        self._estimate(list(views))

    def draft(self, chosen: list[Node]) -> tuple[Draft, list[Node]]:
        """`chosen` as a draft, and its nodes in the draft's order.

        The likeliest path comes first: when it is the accepted one, the KV cache need not move.
        """
        wanted = set(chosen)
        draft, nodes = Draft(), list[Node]()
        stack = [(self.root, ROOT)]
        while stack:
            node, parent = stack.pop()
            if node is not self.root:
                draft.tokens.append(node.token)
                draft.parents.append(parent)
                draft.sources.append(node.source)
                nodes.append(node)
            children = [child for child in node.children or () if child in wanted]
            children.sort(key=lambda child: child.conditional_probability)
            stack += [(child, len(nodes) - 1) for child in children]
        return draft, nodes

    def expected(self, nodes: list[Node]) -> float:
        """How many of `nodes`, parents first, are expected to be accepted as things now stand."""
        for node in (self.root, *nodes):
            for child in node.children or ():
                child.path_probability = node.path_probability * child.conditional_probability
        return sum(node.path_probability for node in nodes)

    def learn(self, tokens: list[int]) -> None:
        """Correct the estimates by the tokens that the target emitted."""
        seen: list[Node] = []
        accepted: list[bool] = []
        node: Node | None = self.root
        for token in tokens:
            if node is None or node.children is None:
                break
            seen += node.children
            accepted += [child.token == token for child in node.children]
            node = self._expander.recent.follow(node, token)
        self._context.state.calibration.update(seen, accepted)
        if self._context.blend is not None:
            self._context.blend.learn(seen, accepted)

    def _estimate(self, parents: list[Node]) -> None:
        families = [parent.children for parent in parents if parent.children]
        steps = self._context.state.calibration.chances(
            [node for nodes in families for node in nodes]
        )
        start = 0
        for children in families:
            own = steps[start : start + len(children)]
            start += len(children)
            total = max(sum(own), 1.0)  # at most one sibling is accepted
            for child, step in zip(children, own, strict=True):
                child.conditional_probability = step / total
