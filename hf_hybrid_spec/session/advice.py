"""What a user should know about a call, beyond what the backends say."""

from functools import lru_cache, partial

from hf_hybrid_spec.drafters.published import drafters_for
from hf_hybrid_spec.engine.stats import GenerationStats

_ENOUGH_TOKENS, _LOW_SHARE, _LONG_SECONDS = 32, 0.25, 1.0
_published_for = lru_cache(8)(partial(drafters_for, may_download=False))
WHOLE_COLUMNS = (
    "All rows advanced together, since a custom logits processor needs whole columns, as do "
    "`output_scores` and `output_logits` beside a stopping criterion or a custom streamer. "
    "Without these, each row goes at its own pace."
)


def after_decoding(
    stats: GenerationStats, has_drafter: bool, awaits_copy: bool, untried: str
) -> list[str]:
    """The sentences hold no figures, so that those of many calls can be merged.

    `untried` is the model's name, if a published drafter is worth suggesting for it.
    """
    advice, prefill = [], stats.seconds.get("prefill", 0.0)
    if stats.new_tokens >= max(_ENOUGH_TOKENS, stats.accepted.total() / _LOW_SHARE):
        if published := _published_for(untried):
            remedy = f'For new text, pass `assistant_model="auto"`, which downloads {published[0]}.'
        elif awaits_copy:
            remedy = "The model's 4-bit copy will draft new text, but only after more passes."
        elif has_drafter:
            remedy = "Try another `assistant_model`."
        else:
            remedy = "For new text, give the generator an `assistant_model`."
        advice.append(
            f"Few tokens came from drafts. {remedy} If you have text that the answer may copy, "
            "pass it as `prediction`."
        )
    if prefill > max(_LONG_SECONDS, sum(stats.seconds.values()) / 2):
        advice.append(
            "Most of the time went to the prompt, which drafts cannot shorten. Keep one generator "
            "for all calls, and put the text that prompts share at their start, to run it once."
        )
    return advice
