"""All that a generator holds, and what is made of it for one session."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from hf_hybrid_spec.backends.contract import Backend
from hf_hybrid_spec.backends.needs import Needs
from hf_hybrid_spec.drafters import auto
from hf_hybrid_spec.drafters.base import BaseDrafter
from hf_hybrid_spec.drafters.companion.memory import CompanionTables
from hf_hybrid_spec.drafters.early_exit import EarlyExit
from hf_hybrid_spec.drafters.kind import ASSISTANT, Pairing
from hf_hybrid_spec.drafters.loading import open_drafter
from hf_hybrid_spec.drafters.self_draft import SelfDrafter
from hf_hybrid_spec.policy.context import PolicyConfig, TargetInfo, TargetState
from hf_hybrid_spec.policy.draft import MODEL, SELF
from hf_hybrid_spec.policy.estimation.shapes import shapes_of
from hf_hybrid_spec.policy.protocols import Policy
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.sources.history import fingerprint, store_of
from hf_hybrid_spec.policy.speculator import Speculator
from hf_hybrid_spec.prefixes.cache import PrefixCache
from hf_hybrid_spec.session.warm import WarmStart
from hf_hybrid_spec.target.model import CausalLM
from hf_hybrid_spec.target.notices import Refusal, warn
from hf_hybrid_spec.target.vocabulary import find_tokenizer

Listener = Callable[[str, Request, int], None]  # the target's name, a request, its output's length


@dataclass(frozen=True)
class Setup:
    """A call that changes a setting, or brings a drafter or tokenizer, works on a copy."""

    policy: PolicyConfig
    speculator: Speculator
    prefixes: PrefixCache | None = None
    tokenizer: Any = None
    fast_linear: bool = True
    early_exit: int | None = None  # the target's layers that draft, if there is no assistant
    assistant: Any = None
    assistant_tokenizer: Any = None
    companion: Any = None
    trusts_custom_code: bool = False
    names_self: bool = False  # whether `sources` were given, with "self" among them
    companion_tables: CompanionTables = field(default_factory=CompanionTables)
    warm: WarmStart | None = None
    finds_drafter: bool = False  # whether one that is on disk may draft, if none is named
    listeners: list[Listener] = field(default_factory=list)  # they are told of each finished row

    def __post_init__(self) -> None:
        if self.prefixes is not None and self.speculator.history is not None:
            store_of(self.speculator.history).dependents.add(self.prefixes)

    def __reduce__(self) -> tuple[Any, ...]:
        return Setup, tuple(value for name, value in vars(self).items() if name != "listeners")

    def with_tokenizer(self, given: Any) -> "Setup":
        """`given` is a call's tokenizer or processor. The generator's own wins."""
        given = getattr(given, "tokenizer", given)
        is_needed = self.tokenizer is None and hasattr(given, "convert_ids_to_tokens")
        return replace(self, tokenizer=given) if is_needed else self

    def tokenizer_for(self, module: Any) -> Any:
        """The one that was given, or the one stored with the model, or None."""
        if self.tokenizer is not None or module is None:
            return self.tokenizer
        return find_tokenizer(module.name_or_path)

    def needs(self, **call: Any) -> Needs:
        call["state_dir"] = self.warm and self.warm.folder
        call["trusts_custom_code"] = self.trusts_custom_code
        call["shares_prefixes"] = self.prefixes is not None
        return Needs(fast=self.fast_linear, measured=self.policy.cost is None, **call)

    def new_state(self, module: Any) -> TargetState:
        tokenizer = self.tokenizer_for(module)
        return TargetState(shapes_of(tokenizer), fingerprint(tokenizer))

    @property
    def names_drafter(self) -> bool:
        return self.assistant is not None or self.early_exit is not None

    def open_drafters(
        self, target: CausalLM | None, stack: ExitStack, advice: list[str], **call: Any
    ) -> list[BaseDrafter]:
        """Nothing, the drafter, or that and the companion. `target` is None if out of sight."""
        if not (MODEL in self.policy.sources if self.names_drafter else self.finds_drafter):
            return []
        needs = self.needs(is_target=False, **call)
        tokenizer = self.tokenizer_for(target and target.module)
        pairing = Pairing(ASSISTANT, target, needs, stack, self.prefixes, tokenizer)
        drafter = self._open_drafter(pairing, advice)
        if drafter is None:
            return []
        opened = [drafter]
        if self.companion is not None:
            opened.append(
                open_drafter(self.companion, replace(pairing, argument="companion_model"))
            )
        return opened

    def _open_drafter(self, pairing: Pairing, advice: list[str]) -> BaseDrafter | None:
        drafter = self.assistant if self.early_exit is None else EarlyExit(self.early_exit)
        if drafter is None or auto.is_auto(drafter):
            return auto.open_found(pairing, may_download=drafter is not None, advice=advice)
        try:
            return open_drafter(drafter, replace(pairing, draft_tokenizer=self.assistant_tokenizer))
        except Refusal as reason:
            warn(f"`{ASSISTANT}` is left out of this call: {reason}.")
            return None

    def open_self_drafter(self, backend: Backend) -> SelfDrafter | None:
        """Unless it is named, it needs a large enough model, and the policy that weighs costs."""
        if SELF not in self.policy.sources:
            return None
        copy = backend.small_copy()
        if isinstance(copy, str):
            if self.names_self:
                backend.use.advice.append(f'The source "self" was left out: {copy}.')
            return None
        is_wanted = self.names_self or (copy.is_worthwhile and self.policy.policy == "goodput")
        return SelfDrafter(copy, at_once=self.names_self) if is_wanted else None

    def new_policy(
        self,
        target: TargetInfo,
        state: TargetState,
        drafters: list[BaseDrafter],
        sample: bool,
        self_drafter: SelfDrafter | None = None,
    ) -> Policy:
        """`drafters` are those of `open_drafters`."""
        drafter = drafters[0] if drafters else None
        reviser = None
        if len(drafters) > 1:
            reviser = self.companion_tables.reviser(drafters[0], drafters[1], sample)
        return self.speculator.policy(self.policy, target, state, drafter, reviser, self_drafter)
