"""What a user should know about a call, beyond what its plan says."""

from hf_hybrid_spec.backends.plan import Plan
from hf_hybrid_spec.engine.stats import GenerationStats
from hf_hybrid_spec.target.notices import log_once

_ENOUGH_TOKENS, _LOW_SHARE, _LONG_SECONDS = 32, 0.25, 1.0


def note_precision(plan: Plan) -> None:
    """Say once in a process that the output can differ from plain decoding's."""
    if plan.model.is_full_precision:
        return
    decoder = None if plan.model.extra.has_media or plan.prefers_own_prefill else plan.decoder
    if decoder is not None and decoder.weights.is_quantized:
        log_once(
            "this quantized model is computed in float32 on the CPU, so it gives the tokens of its "
            "dequantized weights. Plain decoding rounds more, and often writes another text."
        )
    elif decoder is not None:
        log_once(
            "this 16-bit model is computed in float32 on the CPU, so it gives the tokens of "
            "`model.float()`. Plain decoding in 16 bits rounds more, and often writes another text."
        )
    else:
        log_once(
            "this model computes in reduced precision, so where two tokens are almost equally "
            "likely, its text can differ from plain decoding's, as it can in a batch."
        )


def on_rows(lockstep: bool) -> list[str]:
    return [
        "All rows advanced together, since a custom logits processor, `output_scores` or "
        "`output_logits` needs whole columns. Without these, each row goes at its own pace."
    ] * lockstep


def after_decoding(stats: GenerationStats, has_drafter: bool, awaits_copy: bool) -> list[str]:
    """The sentences hold no figures, so that those of many calls can be merged."""
    advice, prefill = [], stats.seconds.get("prefill", 0.0)
    if stats.new_tokens >= max(_ENOUGH_TOKENS, stats.accepted.total() / _LOW_SHARE):
        if awaits_copy:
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
