"""What a policy owes the engine, and what it asks of the models that draft for it."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from hf_hybrid_spec.policy.cost import Cost
from hf_hybrid_spec.policy.draft import Draft, Id, Outcome, TopK
from hf_hybrid_spec.policy.native.structs import Node
from hf_hybrid_spec.policy.request import Request


class Policy:
    """Chooses drafts. It can change the speed of decoding and nothing else."""

    drafts_aside = False  # whether it has `propose_aside`

    def __init__(self) -> None:
        self.requests: dict[Id, Request] = {}

    def add(self, request: Request) -> None:
        self.requests[request.id] = request

    def propose(self, max_depth: dict[Id, int]) -> dict[Id, Draft]:
        """A draft for each of these requests, no deeper than its value. It may be empty."""
        raise NotImplementedError

    def propose_aside(self, max_depth: dict[Id, int]) -> dict[Id, Draft]:
        """As `propose`, while the drafts of other requests may be waiting for their outcome.

        These drafts are observed without a time.
        """
        raise NotImplementedError

    def observe(self, outcomes: dict[Id, Outcome], seconds: float | None = None) -> None:
        """Learn how the drafts fared. The requests already hold the emitted tokens.

        `seconds` is the time of the pass, and None for a prefill or where it is unknown.
        """

    def catch_up(self, prefilling: Iterable[Id] = ()) -> None:
        """Do what `observe` has put off, and prepare for the requests that are being prefilled.

        The engine calls it while the device is busy. Nothing is lost if a caller never does.
        """

    def remove(self, id: Id, length: int | None = None) -> None:
        """End a request, of whose new tokens the first `length`, or all, count as its output."""
        self.requests.pop(id).finish(length)


class SmallModel(Protocol):
    """A model with its own cache, which falls behind while it is not asked."""

    trees: bool  # whether one pass takes a tree, or only a chain
    cost: Cost | None  # None: it counts as free, and always runs

    @property
    def prefill_seconds(self) -> float:
        """The seconds that it has spent on prompts so far."""

    def max_depth(self) -> int:
        """The deepest draft that its context has room for."""

    def backlog(self) -> int:
        """How many tokens of a row its next pass must catch up on."""


class Drafter(SmallModel, Protocol):
    stepwise: bool  # whether a node needs a later pass than its parent, as under an EAGLE-3 head
    blockwise: bool  # whether one pass tells of every depth, so asking again in a step is free
    unrolls: bool  # whether it can be told how many levels of a draft to make in one pass

    def unroll(self, levels: int) -> None:
        """From now on it is `blockwise`, and chooses its own nodes, down to this depth."""

    def evaluate(self, drafts: dict[Id, Draft]) -> dict[Id, dict[int, TopK]]:
        """The model's likeliest tokens after ROOT and after each node, for each request.

        One that chooses its own nodes leaves out those that it has not looked at.
        """


class CascadeDrafter(Drafter, Protocol):
    """The target's 4-bit copy. A node that it has evaluated in this step is not run again."""

    def times(self, target: Cost, tokens: np.ndarray) -> np.ndarray:
        """The time of a pass over each of these numbers of new nodes, in the `target`'s units."""

    def prepare(self) -> bool:
        """Called when a pass would pay. Returns whether the copy exists, or has now been made."""


class Reviser(Protocol):
    """A second opinion on the chances in the trees, once the drafter has been consulted."""

    @property
    def model(self) -> SmallModel:
        """The model that gives the opinion, for which `revise` runs one pass."""

    def revise(self, drafts: dict[Id, Draft], children: dict[Id, list[list[Node]]]) -> None:
        """Change the `conditional_probability` of any of the `children`.

        They are each row's proposals after ROOT, and then after each node of its draft.
        """

    def learn(self, id: Id, children: list[list[Node]], tokens: list[int]) -> None:
        """Learn from the `tokens` that a row emitted in a step that was revised.

        `children` has the proposals in each token's place, for as far as the row's tree reached.
        """
