"""The stateless logits processors, and which places of a pass can share a call of one.

Transformers' are known by name, so one that a release drops is simply never met. A subclass
does not count: it may keep state, or treat the rows of a batch together.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hf_hybrid_spec.engine.sampler import Stage
from hf_hybrid_spec.hf.arguments import Penalties
from hf_hybrid_spec.hf.thinking import ThinkingBudget


def _by_settings(processor: Any) -> Stage:
    """It never reads the ids, and its settings are plain numbers."""
    settings: Any = type(processor), *vars(processor).values()
    return Stage(processor, lambda _: settings, reads_tokens=False, treats_tokens_alike=True)


def _acting_when(acts: Callable[[Any, int], bool]) -> Callable[[Any], Stage]:
    """It reads only the number of columns, and acts where `acts` is true of that."""

    def stage(processor: Any) -> Stage:
        def key(columns: int) -> int | None:
            return id(processor) if acts(processor, columns) else None

        return Stage(processor, key, reads_tokens=False)

    return stage


def _repetition_penalty(processor: Any) -> Stage:
    """To this processor, a token that is repeated as padding is nothing new."""
    kind, ignored, penalty = type(processor), processor.prompt_ignore_length, processor.penalty
    skip = int(ignored) if isinstance(ignored, Tensor) else ignored or 0
    key: Any = kind, penalty
    return Stage(kind(penalty), lambda columns: key if columns > skip else None, skip=skip)


_WARPERS = ("Temperature", "TopK", "TopP", "TopH", "MinP", "Typical", "Epsilon")
_STAGES: dict[str | None, Callable[[Any], Stage | None]] = {
    **{f"{name}LogitsWarper": _by_settings for name in _WARPERS},
    "InfNanRemoveLogitsProcessor": _by_settings,
    "LogitNormalization": _by_settings,
    "EtaLogitsWarper": _acting_when(lambda *_: True),
    "SuppressTokensLogitsProcessor": _acting_when(lambda *_: True),
    "SuppressTokensAtBeginLogitsProcessor": _acting_when(
        lambda processor, columns: columns == processor.begin_index
    ),
    "ForcedBOSTokenLogitsProcessor": _acting_when(lambda _, columns: columns == 1),
    "ForcedEOSTokenLogitsProcessor": _acting_when(
        lambda processor, columns: columns == processor.max_length - 1
    ),
    "MinLengthLogitsProcessor": _acting_when(
        lambda processor, columns: columns < processor.min_length
    ),
    "MinNewTokensLengthLogitsProcessor": _acting_when(
        lambda processor, columns: (
            columns - processor.prompt_length_to_skip < processor.min_new_tokens
        )
    ),
    "RepetitionPenaltyLogitsProcessor": _repetition_penalty,
    "NoRepeatNGramLogitsProcessor": Stage.by_length,
    "ExponentialDecayLengthPenalty": Stage.by_length,
    "SequenceBiasLogitsProcessor": Stage.by_length,
    "NoBadWordsLogitsProcessor": Stage.by_length,
    "WhisperTimeStampLogitsProcessor": lambda _: None,  # it goes through the rows one by one
}


def is_stateless(processor: Any) -> bool:
    return type(processor) in (Penalties, ThinkingBudget) or _stock_name(processor) in _STAGES


def stage_of(processor: Any) -> Stage | None:
    """For a stateless processor of one row. None if many places would gain nothing by sharing."""
    if type(processor) is Penalties:
        key = Penalties, processor.presence, processor.frequency
        return Stage(processor.after_answers, lambda _: key, reads_only_answer=True)
    if type(processor) is ThinkingBudget:
        return Stage(processor, lambda n: (id(processor), n) if processor.may_act(n) else None)
    return _STAGES[_stock_name(processor)](processor)


def runs_users_code(value: Any) -> bool:
    """Whether a processor, stopping criterion or streamer is the user's, or calls what is."""
    is_ours = type(value).__module__.startswith("hf_hybrid_spec.")
    return not is_ours and _stock_name(value) in (None, "PrefixConstrainedLogitsProcessor")


def _stock_name(value: Any) -> str | None:
    kind = type(value)
    return kind.__name__ if kind.__module__.startswith("transformers.") else None
