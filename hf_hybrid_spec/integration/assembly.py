"""Putting together the sources and estimators that a policy works with in one call."""

from typing import Any
from weakref import WeakKeyDictionary

from hf_hybrid_spec.drafters.companion import ModelCompanion
from hf_hybrid_spec.drafters.draft_model import ModelDrafter
from hf_hybrid_spec.drafters.eagle3.attached import AttachedHead
from hf_hybrid_spec.drafters.eagle3.drafter import HeadDrafter
from hf_hybrid_spec.drafters.eagle3.head import Eagle3Head
from hf_hybrid_spec.drafters.early_exit import first_layers
from hf_hybrid_spec.engine.sampler import Chooser
from hf_hybrid_spec.engine.sequence import Transcript
from hf_hybrid_spec.integration.config import Settings, TargetState
from hf_hybrid_spec.models.probe import NOTHING
from hf_hybrid_spec.models.profile import ProfiledModel
from hf_hybrid_spec.models.vocabulary import check_same_vocabulary, find_tokenizer, shapes_of
from hf_hybrid_spec.policy.context import PolicyContext
from hf_hybrid_spec.policy.draft import MODEL
from hf_hybrid_spec.policy.request import Request
from hf_hybrid_spec.policy.scheduling.cost import Cost
from hf_hybrid_spec.policy.sources.history import fingerprint

Small = ProfiledModel | AttachedHead
_ARGUMENTS = ("assistant_model", "companion_model")
_exits: WeakKeyDictionary[Any, dict[int, Any]] = WeakKeyDictionary()  # by target and layers


def learned_about(settings: Settings, target: Any, sample: bool, tokenizer: Any) -> TargetState:
    """What the generator knows about `target`. On first sight, its small models are checked."""
    known = settings.learned.get(target, {})
    if sample not in known:
        given = tokenizer if settings.tokenizer is None else settings.tokenizer
        if not hasattr(given, "convert_ids_to_tokens"):
            given = find_tokenizer(target.name_or_path)
        for argument, small in zip(
            _ARGUMENTS, (settings.assistant, settings.companion), strict=True
        ):
            if not isinstance(small, Eagle3Head | None) and MODEL in settings.sources:
                check_same_vocabulary(target, given, small, argument)
        known = settings.learned.setdefault(target, {})
        known.setdefault(sample, TargetState(shapes_of(given), fingerprint(given)))
    return known[sample]


def small_models(settings: Settings, target: Any) -> list[Small]:
    """Nothing, the draft model, or that and the companion. `target` is None if out of sight."""
    if MODEL not in settings.sources:
        return []
    drafter, layers = settings.assistant, settings.early_exit
    if target is None and (layers is not None or isinstance(drafter, Eagle3Head)):
        what = "An EAGLE-3 head" if layers is None else "`assistant_early_exit`"
        raise ValueError(f"{what} needs the target: use generate(), unchanged.")
    if layers is not None:
        exits = _exits.setdefault(target, {})
        drafter = exits.get(layers) or exits.setdefault(layers, first_layers(target, layers))
    options = settings.fast_linear, settings.cost is None
    return [
        AttachedHead(model, target, *options)
        if isinstance(model, Eagle3Head)
        else ProfiledModel(model, *options)
        for model in (drafter, settings.companion)
        if model is not None
    ]


def open_session(
    settings: Settings, learned: TargetState, prompts: list[list[int]], budget: int, measured: Cost
) -> PolicyContext:
    if settings.history is not None:
        settings.history._admit(learned.tokenizer)
    return PolicyContext(
        requests=[Request(prompt, budget, settings.history) for prompt in prompts],
        predictor=settings.predictor,
        cost=settings.cost or measured,
        shapes=learned.shapes,
        sources=settings.sources,
        max_draft_tokens=settings.max_draft_tokens,
        calibration=learned.calibration,
        drafter_gate=learned.drafter_gate,
        companion_gate=None if settings.always_companion else learned.companion_gate,
    )


def add_small_models(
    session: PolicyContext,
    settings: Settings,
    models: list[Small],
    transcript: Transcript,
    chooser: Chooser,
) -> None:
    """Call this while `models` are in use: they may be probed."""
    drafters: list[Any] = []
    for model, argument in zip(models, _ARGUMENTS, strict=False):
        given = transcript, chooser, session.vocab_size, model.cost if model.measured else None
        if isinstance(model, AttachedHead):
            drafters.append(HeadDrafter(model, *given))
        elif model.ability != NOTHING:
            drafters.append(ModelDrafter(model, *given))
        else:
            raise ValueError(
                f"`{argument}` ({type(model.module).__name__}) cannot take several tokens in one "
                "pass and then undo them. Choose another model, put this one in eval() mode if it "
                f"has dropout, or leave `{argument}` out."
            )
    session.drafter = drafters[0] if drafters else None
    if drafters[1:]:
        session.companion = ModelCompanion(*drafters)
        session.opinion = settings.opinions[chooser.samples]
