"""All that outlives a call, and the policies that are made from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from hf_hybrid_spec.policy.context import PolicyConfig, PolicyContext, TargetInfo, TargetState
from hf_hybrid_spec.policy.cost import FixedCost
from hf_hybrid_spec.policy.draft import Id
from hf_hybrid_spec.policy.estimation.predictor import PayoffPredictor
from hf_hybrid_spec.policy.protocols import CascadeDrafter, Drafter, Policy, Reviser
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.scheduling.goodput import Goodput
from hf_hybrid_spec.policy.scheduling.rules import OneSourceRule
from hf_hybrid_spec.policy.scheduling.throttle import Throttle
from hf_hybrid_spec.policy.sources.grammar import Grammar
from hf_hybrid_spec.policy.sources.history import History, store_of

PolicyFactory = Callable[[PolicyContext], Policy]
_SALTS, _SALTED_TOKENS = 64, 100_000  # how many salts keep a history, and how long each is


def configured_policy(context: PolicyContext) -> Policy:
    if context.config.policy != "goodput":
        return OneSourceRule(context)
    is_measured = not isinstance(context.target.cost, FixedCost)
    return Throttle(Goodput(context), context) if is_measured else Goodput(context)


@dataclass
class Speculator:
    """Holds what calls learn, and makes each call's policy and requests. Threads may share one.

    Dictionaries with a bool as the key are by whether a call samples.
    """

    predictor: PayoffPredictor = field(default_factory=PayoffPredictor.default)
    history: History | None = field(default_factory=History)
    factory: PolicyFactory = configured_policy
    states: WeakKeyDictionary[Any, dict[bool, TargetState]] = field(  # by target
        default_factory=WeakKeyDictionary
    )
    salted: dict[str, History] = field(default_factory=dict)  # the least recently used first

    def __reduce__(self) -> tuple[Any, ...]:
        """What was learned about the models of this process stays behind."""
        return Speculator, (self.predictor, self.history, self.factory)

    def request(
        self,
        id: Id,
        prompt: Sequence[int],
        budget: int,
        prediction: Sequence[Sequence[int]] = (),
        grammar: Grammar | None = None,
        salt: str | None = None,
    ) -> Request:
        return Request(id, prompt, budget, self.history_for(salt), prediction, grammar)

    def history_for(self, salt: str | None) -> History | None:
        if salt is None or self.history is None:
            return self.history
        history = self.salted.pop(salt, None) or History(_SALTED_TOKENS)
        self.salted[salt] = history
        for oldest in [*self.salted][:-_SALTS]:
            self.salted.pop(oldest, None)
        return history

    def policy(
        self,
        config: PolicyConfig,
        target: TargetInfo,
        state: TargetState,
        drafter: Drafter | None = None,
        reviser: Reviser | None = None,
        self_drafter: CascadeDrafter | None = None,
    ) -> Policy:
        if self.history is not None:
            store_of(self.history).admit(state.tokenizer)
        if config.cost is not None:  # a fixed curve is the same anywhere
            target = replace(target, cost=config.cost, padding=1.0)
        return self.factory(
            PolicyContext(target, config, self.predictor, state, drafter, reviser, self_drafter)
        )
