"""Translating generate()'s processors and criteria into what the decode loop works with."""

import copy
from typing import Any

from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList
from transformers.generation import logits_process

from hf_hybrid_spec.engine.acceptance import Stopping
from hf_hybrid_spec.engine.sampler import Choice

# These treat each row alone and keep no state. Subclasses do not count: they may do either.
_STATELESS = {
    getattr(logits_process, name, None)
    for name in (
        *("TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper", "TopHLogitsWarper"),
        *("MinPLogitsWarper", "TypicalLogitsWarper", "EpsilonLogitsWarper", "EtaLogitsWarper"),
        *("RepetitionPenaltyLogitsProcessor", "NoRepeatNGramLogitsProcessor"),
        *("MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor"),
        *("SequenceBiasLogitsProcessor", "NoBadWordsLogitsProcessor"),
        *("ForcedBOSTokenLogitsProcessor", "ForcedEOSTokenLogitsProcessor"),
        *("SuppressTokensLogitsProcessor", "SuppressTokensAtBeginLogitsProcessor"),
        *("ExponentialDecayLengthPenalty", "InfNanRemoveLogitsProcessor", "LogitNormalization"),
    )
}
_ENDLESS = 2**31


def read_choice(config: Any, processors: Any, rows: int) -> Choice:
    stateless = [processor for processor in processors if type(processor) in _STATELESS]
    return Choice(
        processors=processors or None,
        stateless=[[_for_row(processor, row) for processor in stateless] for row in range(rows)],
        sample=bool(config.do_sample),
        keep_scores=bool(config.return_dict_in_generate and config.output_scores),
        keep_logits=bool(config.return_dict_in_generate and config.output_logits),
    )


def _for_row(processor: Any, row: int) -> Any:
    """The repetition penalty holds each row's amount of padding."""
    padding = getattr(processor, "prompt_ignore_length", None)
    if isinstance(padding, Tensor) and len(padding) > 1:
        processor = copy.copy(processor)
        processor.prompt_ignore_length = padding[row : row + 1]
    return processor


def needs_whole_columns(choice: Choice, processors: Any) -> bool:
    """Whether something must see all rows' logits at each position together."""
    return len(choice.stateless[0]) < len(processors) or choice.keep_scores or choice.keep_logits


def read_stopping(config: Any, criteria: Any, prompt_length: int) -> Stopping:
    """Length and EOS become plain numbers, so that checking them does not wait for a GPU."""
    budget, eos, others = _ENDLESS, set(), StoppingCriteriaList()
    for criterion in criteria:
        if type(criterion) is MaxLengthCriteria:
            budget = min(budget, max(criterion.max_length - prompt_length, 1))
        elif type(criterion) is EosTokenCriteria:
            eos.update(criterion.eos_token_id.flatten().tolist())
        else:
            others.append(criterion)
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    pad = config._pad_token_tensor
    return Stopping(
        budget, frozenset(eos), others or None, int(pad) if pads and pad is not None else None
    )
