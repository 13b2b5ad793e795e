"""What a runner gives the prefix cache, which never looks inside it.

These are tensors of keys and values, or for the graph runner the slots of its pool.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, Self

from torch import Tensor

MIN_SHARED = 32  # tokens for which a row waits until another has run them


class Span(Protocol):
    """What a runner holds for consecutive tokens of one text."""

    @property
    def nbytes(self) -> int: ...

    def cut(self, start: int, stop: int) -> Self:
        """A view of some of its tokens, counted from its first."""

    def join(self, later: Sequence[Self]) -> Self:
        """One span of this one's tokens, followed by those of the `later` ones."""

    def copy(self) -> Self:
        """The same span, in a form that the runner's later passes leave alone."""

    def as_prefix(self, checkpoint: Any) -> "Prefix":
        """The prefix of a span that starts its text.

        Where the model forgets, `checkpoint` was made at the span's end. Otherwise it is None.
        """


class Checkpoint(Protocol):
    """What later tokens overwrite of a prefix. With the spans of its text, it gives that again."""

    @property
    def length(self) -> int: ...

    @property
    def nbytes(self) -> int: ...


class Prefix(Protocol):
    """All that a runner needs to go on with a text. It may be a view, good until the next pass."""

    @property
    def length(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def forgets(self) -> bool:
        """Whether a window or a recurrent layer keeps it from resuming at earlier tokens."""

    def span(self, start: int, forgets: bool) -> Span:
        """Its tokens from `start` on. With `forgets`, this leaves out what a checkpoint holds."""

    def checkpoint(self) -> Checkpoint:
        """It is asked only of a model that forgets."""

    def distance(self, start: int, stored: Any) -> float:
        """The relative error between a `stored` span and its own tokens from `start` on."""


class Snapshot(NamedTuple):
    """A prefix, with the hidden states [tokens, features] that a drafter reads, if one does."""

    prefix: Prefix
    hidden: Tensor | None = None


def common_length(left: list[int], right: list[int]) -> int:
    """How many first tokens two texts share."""
    if left[: len(right)] == right[: len(left)]:
        return min(len(left), len(right))
    pairs = enumerate(zip(left, right, strict=False))
    return next(index for index, (a, b) in pairs if a != b)


def unshared_tokens(texts: list[list[int]]) -> int:
    """How many tokens a prefill runs, if those that several texts begin with are run once."""
    shared = (common_length(left, right) for left, right in pairwise(sorted(texts)))
    return sum(map(len, texts)) - sum(length for length in shared if length >= MIN_SHARED)
