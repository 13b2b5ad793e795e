"""Putting together the sources and estimators that a policy works with in one call."""

from typing import Any

from hf_hybrid_spec.decoding.chooser import Chooser
from hf_hybrid_spec.decoding.drafter import ModelDrafter
from hf_hybrid_spec.decoding.transcript import Transcript
from hf_hybrid_spec.drafting.draft import MODEL
from hf_hybrid_spec.drafting.history import fingerprint
from hf_hybrid_spec.drafting.request import Request
from hf_hybrid_spec.integration.probe import NOTHING
from hf_hybrid_spec.integration.profile import ProfiledModel
from hf_hybrid_spec.integration.settings import Learned, Settings
from hf_hybrid_spec.integration.vocabulary import check_same_vocabulary, find_tokenizer, shapes_of
from hf_hybrid_spec.scheduling.cost import Cost
from hf_hybrid_spec.scheduling.session import Session


def learned_about(settings: Settings, target: Any, sample: bool, tokenizer: Any) -> Learned:
    """What the generator knows about `target`. On first sight, its drafter is checked."""
    known = settings.learned.get(target, {})
    if sample not in known:
        given = tokenizer if settings.tokenizer is None else settings.tokenizer
        if not hasattr(given, "convert_ids_to_tokens"):
            given = find_tokenizer(target.name_or_path)
        if MODEL in settings.sources:
            check_same_vocabulary(target, given, settings.assistant)
        known = settings.learned.setdefault(target, {})
        known.setdefault(sample, Learned(shapes_of(given), fingerprint(given)))
    return known[sample]


def draft_model(settings: Settings) -> ProfiledModel | None:
    if MODEL not in settings.sources:
        return None
    return ProfiledModel(settings.assistant, settings.fast_linear, settings.cost is None)


def open_session(
    settings: Settings, learned: Learned, prompts: list[list[int]], budget: int, measured: Cost
) -> Session:
    if settings.history is not None:
        settings.history._admit(learned.tokenizer)
    return Session(
        requests=[Request(prompt, budget, settings.history) for prompt in prompts],
        predictor=settings.predictor,
        cost=settings.cost or measured,
        shapes=learned.shapes,
        sources=settings.sources,
        max_draft_tokens=settings.max_draft_tokens,
        calibration=learned.calibration,
        drafter_value=learned.drafter_value,
    )


def add_drafter(
    session: Session, model: ProfiledModel, transcript: Transcript, chooser: Chooser
) -> None:
    """Call this while `model` is in use: it may be probed."""
    if model.ability == NOTHING:
        raise ValueError(
            f"`assistant_model` ({type(model.module).__name__}) cannot take several tokens in one "
            "pass and then undo them. Choose another drafter, put this one in eval() mode if it "
            "has dropout, or leave `assistant_model` out."
        )
    cost = model.cost if model.measured else None
    session.drafter = ModelDrafter(model, transcript, chooser, session.vocab_size, cost)
