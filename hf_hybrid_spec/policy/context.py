"""What a policy is given: the user's choices, the target, and what is known about it."""

import math
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from hf_hybrid_spec.policy.cost import Cost, FixedCost
from hf_hybrid_spec.policy.draft import MODEL, SELF, SOURCES, SUFFIX
from hf_hybrid_spec.policy.drafter_gate import (
    REVISER_PRIOR_GAIN,
    SELF_PRIOR_GAIN,
    DepthGate,
    DrafterGate,
)
from hf_hybrid_spec.policy.estimation.calibration import Calibration
from hf_hybrid_spec.policy.estimation.predictor import PayoffPredictor
from hf_hybrid_spec.policy.estimation.shapes import TokenShapes
from hf_hybrid_spec.policy.protocols import CascadeDrafter, Drafter, Reviser

POLICIES = ("goodput", "threshold", "score")


@dataclass(frozen=True)
class PolicyConfig:
    """The user's choices about drafting. Each field is the generator's argument of that name."""

    sources: frozenset[str] = frozenset(SOURCES)
    policy: str = "goodput"
    threshold: float = 6
    cost: FixedCost | None = None
    max_draft_tokens: int = 64

    def __post_init__(self) -> None:
        if self.policy not in POLICIES:
            raise ValueError(f"`policy` must be one of {POLICIES}, not {self.policy!r}.")
        if self.policy != "goodput" and not self.sources & {SUFFIX, MODEL, SELF}:
            raise ValueError(
                f'`policy` {self.policy!r} drafts from "suffix", "model" and "self" only. Add one '
                'of them to `sources`, or use the policy "goodput".'
            )
        if not isinstance(self.threshold, Real) or not 0 <= self.threshold <= math.inf:
            raise ValueError(f"`threshold` must be a number, 0 or more, not {self.threshold!r}.")
        check_count("max_draft_tokens", self.max_draft_tokens)


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 0:
        raise ValueError(f"`{name}` must be an integer, 0 or more, not {value!r}.")


@dataclass(frozen=True)
class TargetInfo:
    """How the target verifies drafts."""

    cost: Cost
    vocab_size: int = 2**31
    trees: bool = True  # whether it takes trees, or only chains
    lockstep: bool = False  # whether all rows must advance by the same number of tokens
    padding: float = 1.0  # the share of a token's cost that a slot of padding has


@dataclass
class Ledger:
    """What the Throttle keeps between calls, for batches of about one size."""

    balance: float = 0.0  # the time that drafting has saved, in plain steps
    policy_seconds: float = 0.0  # what the policy itself took, in the last step that drafted
    patience: int = 4  # how many tokens the output must copy, to end a rest


@dataclass(frozen=True)
class TargetState:
    """What is learned about one target, under greedy decoding or under sampling."""

    shapes: TokenShapes = field(default_factory=TokenShapes)
    tokenizer: str | None = None  # its fingerprint
    calibration: Calibration = field(default_factory=Calibration)
    drafter_gate: DrafterGate = field(default_factory=DrafterGate)
    self_gate: DrafterGate = field(default_factory=lambda: DrafterGate(SELF_PRIOR_GAIN))
    ledgers: dict[int, Ledger] = field(default_factory=dict)  # by the batch size's bit length
    depth_gates: dict[int, DepthGate] = field(default_factory=dict)  # likewise
    # This gates the reviser. With None, it always runs.
    reviser_gate: DrafterGate | None = field(
        default_factory=lambda: DrafterGate(REVISER_PRIOR_GAIN)
    )
    saved_as: dict[str, str] = field(default_factory=dict)  # its entries in a `state_dir`, by kind

    def export(self) -> dict[str, Any]:
        """The state as plain lists, less what is known of a draft model: the next may differ."""
        return {"calibration": self.calibration.state.tolist(), "copy": self.self_gate.yields}

    def restore(self, exported: dict[str, Any]) -> None:
        calibration, yields = exported["calibration"], exported["copy"]
        self.calibration.state[:] = calibration
        self.self_gate.yields = yields


@dataclass(frozen=True)
class PolicyContext:
    target: TargetInfo
    config: PolicyConfig = field(default_factory=PolicyConfig)
    predictor: PayoffPredictor = field(default_factory=PayoffPredictor.default)
    state: TargetState = field(default_factory=TargetState)
    drafter: Drafter | None = None
    reviser: Reviser | None = None
    self_drafter: CascadeDrafter | None = None
