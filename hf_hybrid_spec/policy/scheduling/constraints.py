"""Making a pass's plan fit the rows' grammars."""

from hf_hybrid_spec.policy.draft import Id
from hf_hybrid_spec.policy.native.structs import Node
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.scheduling.tree import DraftForest, DraftTree
from hf_hybrid_spec.policy.sources.grammar import Grammar

HINT_ROUNDS = 3  # each can carry the plan across one open value
MIN_HINTED = 0.08  # the least chance of a node under which a hint is worth working out
_SURE = 0.7  # a hint that starts below this is a guess, and yields to the other sources


class Constraints:
    """Applies the rows' grammars for one pass. Only what gets into the plan is put to a grammar."""

    def __init__(
        self, forest: DraftForest, trees: dict[Id, DraftTree], requests: dict[Id, Request]
    ) -> None:
        self._forest = forest
        self._rows = [
            (tree, grammar) for id, tree in trees.items() if (grammar := requests[id].grammar())
        ]
        self._checked, self._hinted = set[int](), set[int]()  # nodes, by index

    def apply(self) -> None:
        """Add the grammars' hints, and plan anew until the plan holds no forbidden token."""
        rounds = HINT_ROUNDS
        while sum(self._visit_plan(*row, hints=rounds > 0) for row in self._rows):
            if rounds > 0:
                self._forest.grow()
            else:
                self._forest.replan()
            rounds -= 1

    def _visit_plan(self, tree: DraftTree, grammar: Grammar, hints: bool) -> bool:
        """Forbid and hint below each planned node. Returns whether the tree has changed."""
        planned = {node.index for node in tree.planned()}
        waiting = [tree.root]
        changed = False
        while waiting:
            node = waiting.pop()
            grammar.return_to(max(node.depth - 1, 0))
            if node.depth and not grammar.accept(node.token):
                continue
            for child in tree.children(node):
                if child.index not in self._checked and not grammar.allowed([child.token]):
                    tree.forbid(child)
                    changed = True
                self._checked.add(child.index)
            if hints and node.index not in self._hinted and node.path_probability >= MIN_HINTED:
                self._hinted.add(node.index)
                changed |= self._hint(tree, grammar, node)
            waiting += [child for child in tree.children(node) if child.index in planned]
        grammar.return_to(0)
        return changed

    def _hint(self, tree: DraftTree, grammar: Grammar, node: Node) -> bool:
        hint = grammar.hint(tree.max_depth - node.depth)
        if not hint.tokens:
            return False
        if hint.chances[0] < _SURE:
            rivals = (child for child in tree.children(node) if child.token != hint.tokens[0])
            hint.chances[0] *= 1 - sum(child.conditional_probability for child in rivals)
        tree.add_hint(node, hint)
        self._forest.score()
        return True
