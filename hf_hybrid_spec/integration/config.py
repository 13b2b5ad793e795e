"""A generator's settings, checked, and what it learns about each target that it serves."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import AutoModelForCausalLM, GenerationMixin

from hf_hybrid_spec.drafters import early_exit as derived
from hf_hybrid_spec.drafters.eagle3.checkpoint import is_head
from hf_hybrid_spec.drafters.eagle3.head import Eagle3Head
from hf_hybrid_spec.policy.context import Policy, PolicyContext
from hf_hybrid_spec.policy.draft import MODEL, SOURCES, SUFFIX
from hf_hybrid_spec.policy.estimation.calibration import Calibration
from hf_hybrid_spec.policy.estimation.companion_blend import CompanionBlend
from hf_hybrid_spec.policy.estimation.predictor import PayoffPredictor
from hf_hybrid_spec.policy.estimation.shapes import TokenShapes
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.scheduling.cost import FixedCost
from hf_hybrid_spec.policy.scheduling.drafter_gate import COMPANION_PRIOR_GAIN, DrafterGate
from hf_hybrid_spec.policy.scheduling.goodput import Goodput
from hf_hybrid_spec.policy.scheduling.rules import OneSourceRule
from hf_hybrid_spec.policy.sources.history import History

POLICIES = ("goodput", "threshold", "score")
QUANTIZED = "quantized"
_ONE_DRAFTER = "Draft with `assistant_model` or with `assistant_early_exit`, not both."


@dataclass
class TargetState:
    """What a generator knows about one target, under greedy decoding or under sampling."""

    shapes: TokenShapes
    tokenizer: str | None = None  # its fingerprint
    calibration: Calibration = field(default_factory=Calibration)
    drafter_gate: DrafterGate = field(default_factory=DrafterGate)
    companion_gate: DrafterGate = field(default_factory=lambda: DrafterGate(COMPANION_PRIOR_GAIN))


@dataclass
class Settings:
    assistant: Any
    predictor: PayoffPredictor
    tokenizer: Any
    history: History | None
    sources: frozenset[str]
    policy: str
    threshold: float
    cost: FixedCost | None
    max_draft_tokens: int
    fast_linear: bool
    companion: Any = None
    early_exit: int | None = None  # the target's layers that draft, if there is no assistant
    # By whether the call samples.
    opinions: dict[bool, CompanionBlend] = field(
        default_factory=lambda: defaultdict(CompanionBlend)
    )
    always_companion: bool = False  # for a benchmark, to show what it does where it does not pay
    peer: Callable[[PolicyContext], Policy] | None = None  # a benchmark's rival, to run in our loop
    # Each is told, after a call, the target's name and every row with the length of its output.
    listeners: list[Callable[[str, list[tuple[Request, int]]], None]] = field(default_factory=list)
    learned: WeakKeyDictionary[Any, dict[bool, TargetState]] = field(
        default_factory=WeakKeyDictionary
    )

    def __post_init__(self) -> None:
        if self.policy not in POLICIES:
            raise ValueError(f"`policy` must be one of {POLICIES}, not {self.policy!r}.")
        if self.policy != "goodput" and not self.sources & {SUFFIX, MODEL}:
            raise ValueError(
                f'`policy` {self.policy!r} drafts from "suffix" and "model" only. Add one of them '
                'to `sources`, or use the policy "goodput".'
            )
        if not isinstance(self.threshold, Real) or not 0 <= self.threshold <= math.inf:
            raise ValueError(f"`threshold` must be a number, 0 or more, not {self.threshold!r}.")
        most = self.max_draft_tokens
        if isinstance(most, bool) or not isinstance(most, Integral) or most < 0:
            raise ValueError(f"`max_draft_tokens` must be an integer, 0 or more, not {most!r}.")
        if self.early_exit is not None and (
            type(self.early_exit) is not int or self.early_exit < 1
        ):
            raise ValueError(
                f"`assistant_early_exit` must be a number of layers, not {self.early_exit!r}."
            )
        if not isinstance(self.fast_linear, bool):
            raise TypeError(f"`fast_linear` must be True or False, not {self.fast_linear!r}.")
        if self.tokenizer is not None and not hasattr(self.tokenizer, "convert_ids_to_tokens"):
            raise TypeError(
                f"`tokenizer` must be a Transformers tokenizer, not {_kind(self.tokenizer)}. "
                "Load one with AutoTokenizer.from_pretrained, or leave it out."
            )

    def load_models(self, assistant: Any, companion: Any) -> None:
        if assistant is not None and self.early_exit is not None:
            raise ValueError(_ONE_DRAFTER)
        if companion is not None and (MODEL not in self.sources or self.policy != "goodput"):
            raise ValueError(
                "`companion_model` judges a draft model's tokens, so it needs `assistant_model`, "
                '"model" among the `sources`, and the policy "goodput".'
            )
        copies = isinstance(companion, str) and companion == QUANTIZED
        if copies and assistant is None:
            raise ValueError('`companion_model` "quantized" needs an `assistant_model` to copy.')
        self.assistant = resolve_model(assistant, "assistant_model")
        if copies:
            companion = derived.quantized(self.assistant)
        self.companion = resolve_model(companion, "companion_model")

    def exiting_after(self, layers: int | None) -> "Settings":
        """For one call that gives `assistant_early_exit` itself. All that is learned is shared."""
        if layers is None:
            return self
        if self.assistant is not None:
            raise ValueError(_ONE_DRAFTER)
        return replace(self, early_exit=layers, sources=self.sources | {MODEL})

    def make_policy(self, session: PolicyContext) -> Policy:
        if self.peer is not None:
            return self.peer(session)
        if self.policy == "goodput":
            return Goodput(session)
        return OneSourceRule(session, self.threshold if self.policy == "threshold" else None)


def _kind(value: object) -> str:
    return f"a {type(value).__name__}"


def resolve_model(value: Any, argument: str) -> Any:
    if isinstance(value, str | os.PathLike) and is_head(value):
        value = Eagle3Head.from_pretrained(value)
    if isinstance(value, Eagle3Head) and argument == "assistant_model":
        return value
    if isinstance(value, str | os.PathLike):
        try:
            return AutoModelForCausalLM.from_pretrained(value)
        except (OSError, ValueError) as error:
            raise OSError(f"Cannot load `{argument}` {str(value)!r}: {error}") from error
    if hasattr(value, "get_base_model"):  # PEFT puts its adapters inside the base model
        value = value.get_base_model()
    if isinstance(value, torch.nn.Module):
        value = getattr(value, "_orig_mod", value)  # torch.compile
    if value is None or (
        isinstance(value, GenerationMixin) and not value.config.is_encoder_decoder
    ):
        return value
    raise TypeError(
        f"`{argument}` must be a decoder-only language model, or the Hub id or folder of one, "
        f"not {_kind(value)}."
    )


def resolve_predictor(value: Any) -> PayoffPredictor:
    if value is None:
        return PayoffPredictor.default()
    if isinstance(value, str | os.PathLike):
        return PayoffPredictor.from_pretrained(value)
    if isinstance(value, PayoffPredictor):
        return value
    raise TypeError(f"`predictor` must be a PayoffPredictor, Hub id or folder, not {_kind(value)}.")


def resolve_history(value: Any) -> History | None:
    if value is None or value is True:
        return History()
    if value is False or isinstance(value, History):
        return value or None
    raise TypeError(
        f"`history` must be a History, or False for none, not {_kind(value)}. "
        "To start from texts, make a History and call its `warm`."
    )


def resolve_sources(value: Any, has_assistant: bool) -> frozenset[str]:
    if value is None:
        return frozenset(SOURCES) if has_assistant else frozenset(SOURCES) - {MODEL}
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not names or any(name not in SOURCES for name in names):
        raise ValueError(f"`sources` must be one or more of {SOURCES}, or None; got {value!r}.")
    if MODEL in names and not has_assistant:
        raise ValueError('`sources` has "model", so pass a draft model as `assistant_model`.')
    return frozenset(names)
