"""What the engine asks of the models, each of which owns its KV cache."""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from hf_hybrid_spec.engine.sequence import Sequence
from hf_hybrid_spec.policy.draft import Draft, Id


@dataclass
class Forward:
    """What a pass gives. After a prefill, node 0 is a prompt's last token.

    Nodes are numbered as they were fed, so the last token before a draft is node 0. A place is an
    index into `logits`. Skipped nodes have none, so a row's start can be negative.
    """

    logits: Tensor  # [places, vocab]
    starts: dict[Id, int]  # node n of a row is at the place `starts[id] + n`
    hidden: dict[Id, Tensor] = field(default_factory=dict)  # [tokens run, states * width]
    cold: bool = False  # whether it took time that such a pass will not take again

    def at(self, id: Id, node: int) -> Tensor:
        return self.logits[self.starts[id] + node]


class Verifier(Protocol):
    """Runs drafts on top of a cache, and keeps the part of them that turned out right."""

    def room(self, id: Id) -> int:
        """The most tokens that a row's next pass can take on one path."""

    def forward(self, feeds: dict[Id, Draft], skip: int = 0) -> Forward:
        """Run a tree on each of these rows. The first `skip` nodes need no logits."""

    def commit(self, paths: dict[Id, list[int]]) -> None:
        """Keep these nodes of the last pass, and forget the others."""

    def release(self, id: Id) -> None:
        """The row will not be fed again."""


class Target(Verifier, Protocol):
    """The engine's view of the target model: a verifier that rows can join."""

    @property
    def lockstep(self) -> bool:
        """Whether all rows must keep equally many tokens, and join only when none is left."""

    def prefill(self, prompts: dict[Id, list[int]]) -> Forward:
        """Add rows."""

    def prefill_in_chunks(
        self, id: Id, prompt: list[int], size: int
    ) -> Generator[Forward | None, None, None]:
        """Add a row, `size` tokens at each turn. Only the last turn has a result."""

    def known(self, id: Id, prompt: list[int]) -> int:
        """How many of a prompt's first tokens have been run before, and may not need to again."""


class Follower(Protocol):
    """The engine's view of a drafter: it is told what the target has run."""

    def add(self, sequence: Sequence) -> None: ...

    def follow(self, id: Id, hidden: Tensor) -> None:
        """The target's hidden states for the tokens that it has just kept, if asked for."""

    def remove(self, id: Id) -> None: ...
