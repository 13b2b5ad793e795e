"""What a policy is given for one call, and what it owes the decode loop."""

from dataclasses import dataclass, field
from typing import Protocol

from hf_hybrid_spec.policy.draft import SOURCES, Draft, Outcome, TopK
from hf_hybrid_spec.policy.estimation.agreement import Agreement
from hf_hybrid_spec.policy.estimation.calibration import Calibration
from hf_hybrid_spec.policy.estimation.companion_blend import CompanionBlend
from hf_hybrid_spec.policy.estimation.predictor import PayoffPredictor
from hf_hybrid_spec.policy.estimation.shapes import TokenShapes
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.scheduling.cost import Cost, MeasuredCost
from hf_hybrid_spec.policy.scheduling.drafter_gate import DrafterGate


class SmallModel(Protocol):
    """A model with its own cache, which falls behind while it is not asked."""

    trees: bool  # whether one pass takes a tree, or only a chain
    cost: MeasuredCost | None  # None: it counts as free, and always runs

    def reach(self) -> int:
        """The deepest draft that its context has room for."""

    def backlog(self, rows: list[int]) -> int:
        """Tokens a row that its next pass must catch up on, when only `rows` are unfinished."""


class Drafter(SmallModel, Protocol):
    stepwise: bool  # whether a node needs a later pass than its parent, as under an EAGLE-3 head

    def evaluate(self, drafts: dict[int, Draft]) -> dict[int, dict[int, TopK]]:
        """By row: its likeliest tokens after ROOT and after each node."""


class Companion(SmallModel, Protocol):
    def judge(self, drafts: dict[int, Draft]) -> dict[int, dict[int, Agreement]]:
        """In one pass, by row: after ROOT and each node, all of which the drafter has evaluated."""


class Policy(Protocol):
    """Chooses drafts. It can change the speed of decoding and nothing else."""

    def allocate(self, room: dict[int, int]) -> dict[int, Draft]:
        """A draft for each row in `room`, no deeper than its value there. It may be empty."""

    def observe(self, outcomes: dict[int, Outcome]) -> None:
        """Learn how the last drafts fared, or what the prefill emitted."""


@dataclass
class PolicyContext:
    requests: list[Request]
    predictor: PayoffPredictor
    cost: Cost
    shapes: TokenShapes = field(default_factory=TokenShapes)
    sources: frozenset[str] = frozenset(SOURCES)
    max_draft_tokens: int = 64
    vocab_size: int = 2**31
    trees: bool = True  # whether the target verifies trees, or only chains
    lockstep: bool = False  # whether all rows must advance by the same number of tokens
    padding: float = 1.0  # the share of a token's cost that a slot of padding has
    drafter: Drafter | None = None
    drafter_gate: DrafterGate = field(default_factory=DrafterGate)
    calibration: Calibration = field(default_factory=Calibration)
    companion: Companion | None = None
    companion_gate: DrafterGate | None = None  # None: it always runs
    opinion: CompanionBlend | None = None
