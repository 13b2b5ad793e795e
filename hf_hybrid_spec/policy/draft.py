"""The draft record: what every source produces and the verifier consumes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

ROOT = -1
SUFFIX, RECYCLED, MODEL, SELF = SOURCES = ("suffix", "recycled", "model", "self")
PREDICTION, GRAMMAR = HINTERS = ("prediction", "grammar")  # sources that come with a request
EXTERNAL = "external"  # drafted by a CandidateGenerator that is not ours
TARGET = "target"  # emitted without having been drafted

Id = int  # of a request
TopK = dict[int, float]  # a model's likeliest next tokens, likeliest first, with probabilities
Path = tuple[int, ...]  # the drafted tokens that lead to a node


class Hint(NamedTuple):
    """A chain from a source that knows its own chances: each token's, given those before it."""

    tokens: list[int]
    chances: list[float]
    source: str


@dataclass
class Draft:
    """A tree of proposed tokens for one row. A parent comes before its children."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)  # an index into `tokens`, or ROOT
    sources: list[str] = field(default_factory=list)

    @classmethod
    def chain(cls, tokens: Sequence[int], source: str = TARGET) -> "Draft":
        return cls(list(tokens), list(range(ROOT, len(tokens) - 1)), [source] * len(tokens))

    @classmethod
    def tree(cls, paths: Sequence[Path], source: str = TARGET) -> "Draft":
        """A node for each path. Each comes after its parent, and none is empty."""
        nodes = {path: node for node, path in enumerate([(), *paths], ROOT)}
        parents = [nodes[path[:-1]] for path in paths]
        return cls([path[-1] for path in paths], parents, [source] * len(paths))

    def __len__(self) -> int:
        return len(self.tokens)

    def after(self, tokens: Sequence[int]) -> "Draft":
        """This tree, hung from the end of a chain of `tokens`."""
        stem = Draft.chain(tokens)
        if not self.tokens:
            return stem
        shift = len(stem)
        parents = [parent + shift for parent in self.parents]
        return Draft(stem.tokens + self.tokens, stem.parents + parents, stem.sources + self.sources)

    def depths(self) -> list[int]:
        """How many ancestors each node has."""
        depths: list[int] = []
        for parent in self.parents:
            depths.append(0 if parent == ROOT else depths[parent] + 1)
        return depths

    def ranges(self) -> tuple[list[int], list[int]]:
        """Each node's number in depth-first order, and the first number beyond its subtree."""
        sizes = [1] * (len(self) + 1)  # ROOT indexes the spare last entry
        for node in reversed(range(len(self))):
            sizes[self.parents[node]] += sizes[node]
        numbers, beyond = [], []
        free = [0] * len(sizes)  # the number that each node's next child gets
        for node, parent in enumerate(self.parents):
            numbers.append(free[parent])
            free[node] = free[parent] + 1
            free[parent] += sizes[node]
            beyond.append(free[parent])
        return numbers, beyond

    def paths(self) -> list[Path]:
        """The tokens that lead to ROOT and to each node."""
        paths: list[Path] = [()]
        for token, parent in zip(self.tokens, self.parents, strict=True):
            paths.append((*paths[parent - ROOT], token))
        return paths

    def child(self, parent: int, token: int) -> int | None:
        """The node under `parent` that holds `token`."""
        for node in range(parent + 1, len(self.tokens)):
            if self.tokens[node] == token and self.parents[node] == parent:
                return node
        return None

    def follow(self, tokens: Sequence[int]) -> list[int]:
        """The nodes that spell the longest prefix of `tokens`."""
        path: list[int] = []
        for token in tokens:
            node = self.child(path[-1] if path else ROOT, token)
            if node is None:
                break
            path.append(node)
        return path


@dataclass
class Outcome:
    """What a target pass made of one row's draft."""

    draft: Draft
    path: list[int]  # the accepted nodes
    tokens: list[int]  # the emitted tokens: the path's, then as a rule one of the target's own
    tops: Mapping[int, TopK]  # the target's likeliest tokens after ROOT and after each node
