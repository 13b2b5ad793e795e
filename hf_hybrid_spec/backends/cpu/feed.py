"""The rows of a pass: checked, numbered for the attention mask, and cut into chunks."""

import functools
import math
import operator
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple, TypeVar

from hf_hybrid_spec.backends.cpu.cache import SequenceKV
from hf_hybrid_spec.policy.draft import ROOT, Draft

MAX_CHUNK_TOKENS = 288  # bounds the activations' memory, and the wait for Ctrl-C
Row = TypeVar("Row")


class Feed(NamedTuple):
    """One sequence's tree of new tokens."""

    cache: SequenceKV
    tokens: Sequence[int]
    parents: Sequence[int]  # an earlier index, or -1 for a child of the cached text
    position: int  # rotary position of a node at depth 0
    skip: int = 0  # logits are wanted for the nodes from this one on
    done: int = 0  # these first nodes ran in the last pass, and still wait in the cache
    last_position: int = 0  # the last position of the prompt, if this is only a chunk of one


class FeedTree:
    """A feed as the kernel reads it. It keeps alive the memory that its segments point at."""

    def __init__(self, feed: Feed, vocab_size: int, aliases: dict[int, int]) -> None:
        tokens = list(map(operator.index, feed.tokens))
        self.parents = list(feed.parents)
        self.size = len(tokens)
        self.skip = operator.index(feed.skip)
        self.done = feed.done
        if len(self.parents) != self.size:
            raise ValueError(f"parents must have {self.size} entries, one for each token")
        if not 0 <= feed.skip <= self.size:
            raise ValueError(f"skip must lie in 0..{self.size}, but is {feed.skip}")
        if not 0 <= feed.done <= feed.skip:
            raise ValueError(f"done must lie in 0..{feed.skip}, but is {feed.done}")
        if aliases:
            tokens = [aliases.get(token, token) for token in tokens]
        if tokens and not 0 <= min(tokens) <= max(tokens) < vocab_size:
            raise IndexError(f"tokens must lie in 0..{vocab_size - 1}, the model's vocabulary")
        depths, self._fork, nodes = _numbered(tuple(self.parents))
        self.positions = [feed.position + depth for depth in depths]
        self.last_position = max([feed.last_position, *self.positions])
        self._nodes = nodes[:]
        self._nodes[::4] = array("i", tokens)
        self._stores = feed.cache.reserve(self.size, self.parents[: self.done])
        self._cached = feed.cache.length
        self._addresses = self._stores.buffer_info()[0], self._nodes.buffer_info()[0]

    def segment(self, first: int, stop: int, row: int) -> tuple[int, ...]:
        """The fields of sequence.h's `Segment`."""
        return *self._addresses, self._cached, self._fork, first, stop - first, row


@functools.lru_cache(256)  # the rows of a wide batch have few shapes among them
def _numbered(parents: tuple[int, ...]) -> tuple[list[int], int, "array[int]"]:
    """A tree's depths, the depth of its first fork, and its `Node`s with blanks for the tokens."""
    for node, parent in enumerate(parents):
        if not ROOT <= parent < node:
            raise ValueError(f"parents[{node}] must be -1 or an earlier index, not {parent}")
    tree = Draft([0] * len(parents), list(parents))
    depths = tree.depths()
    fork = min((depth for node, depth in enumerate(depths) if depth != node), default=len(parents))
    nodes = zip(tree.tokens, depths, *tree.ranges(), strict=True)
    return depths, fork, array("i", chain.from_iterable(nodes))


def chunks(rows: list[tuple[Row, int, int]]) -> Iterator[list[tuple[Row, int, int]]]:
    """Cuts rows into chunks of nearly equal size, in order.

    Each row comes with its first token to run, and the one after its last.
    """
    total = sum(stop - first for _, first, stop in rows)
    if not total:
        return
    chunk_count = math.ceil(total / MAX_CHUNK_TOKENS)
    size = math.ceil(total / chunk_count)
    chunk, room = [], size
    for row, first, stop in rows:
        while first < stop:
            count = min(room, stop - first)
            chunk.append((row, first, first + count))
            first += count
            room -= count
            if not room:
                yield chunk
                chunk, room = [], size
    if chunk:
        yield chunk
