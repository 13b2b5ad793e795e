"""Which places of a pass can share one call of each of Transformers' stateless processors."""

from typing import Any

from torch import Tensor
from transformers.generation import logits_process as stock

from hf_hybrid_spec.engine.sampler import Stage

_BLIND = {  # to the ids; their settings are plain numbers
    *(stock.TemperatureLogitsWarper, stock.TopKLogitsWarper, stock.TopPLogitsWarper),
    *(stock.TopHLogitsWarper, stock.MinPLogitsWarper, stock.TypicalLogitsWarper),
    *(stock.EpsilonLogitsWarper, stock.InfNanRemoveLogitsProcessor, stock.LogitNormalization),
}
# These read only the number of columns, and act where this is true of it.
_ACTS = {
    stock.EtaLogitsWarper: lambda own, n: True,
    stock.SuppressTokensLogitsProcessor: lambda own, n: True,
    stock.SuppressTokensAtBeginLogitsProcessor: lambda own, n: n == own.begin_index,
    stock.ForcedBOSTokenLogitsProcessor: lambda own, n: n == 1,
    stock.ForcedEOSTokenLogitsProcessor: lambda own, n: n == own.max_length - 1,
    stock.MinLengthLogitsProcessor: lambda own, n: n < own.min_length,
    stock.MinNewTokensLengthLogitsProcessor: (
        lambda own, n: n - own.prompt_length_to_skip < own.min_new_tokens
    ),
}
_BY_LENGTH = {
    *(stock.NoRepeatNGramLogitsProcessor, stock.ExponentialDecayLengthPenalty),
    *(stock.SequenceBiasLogitsProcessor, stock.NoBadWordsLogitsProcessor),
}


def stage_of(processor: Any) -> Stage | None:
    """`processor` is for one row. None if it would go through the places one by one."""
    kind = type(processor)
    if kind in _BLIND:
        settings: Any = kind, *vars(processor).values()
        return Stage(processor, lambda _: settings, reads_tokens=False)
    if acts := _ACTS.get(kind):
        key = id(processor)
        return Stage(processor, lambda n: key if acts(processor, n) else None, reads_tokens=False)
    if kind is stock.RepetitionPenaltyLogitsProcessor:  # to it, a repeated token is nothing new
        ignored, penalty = processor.prompt_ignore_length, processor.penalty
        skip = int(ignored) if isinstance(ignored, Tensor) else ignored or 0
        return Stage(kind(penalty), lambda n: (kind, penalty) if n > skip else None, skip=skip)
    return Stage.by_length(processor) if kind in _BY_LENGTH else None
