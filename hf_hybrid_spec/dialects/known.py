"""What a template's rendering cannot show: where models write otherwise, or it writes nothing."""

from dataclasses import replace

from hf_hybrid_spec.dialects.forms import (
    ANY,
    GENERAL,
    JSON,
    Bracketed,
    CallForm,
    Dialect,
    Reasoning,
    Wrapped,
)

# For templates that leave out the reasoning of earlier turns.
REASONINGS = (
    Reasoning("<think>", "</think>"),
    Reasoning("[THINK]", "[/THINK]"),
    Reasoning("<|inner_prefix|>", "<|inner_suffix|>"),
)

# gpt-oss names the tool after the channel, and its template before it.
_NEXT_MESSAGE = "<|start|>assistant"
_HARMONY_CALL = CallForm(
    "<|channel|>commentary to=functions.",
    " <|constrain|>json<|message|>",
    JSON,
    "",
    between=None,
    after_text=f"<|end|>{_NEXT_MESSAGE}<|channel|>commentary to=functions.",
)
_HARMONY = Dialect(
    Reasoning("<|channel|>analysis<|message|>", "<|end|>", _NEXT_MESSAGE, "thinking"),
    text_openings=(
        "<|channel|>final<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
    ),
    text_closing="<|end|>",
    calls=(
        _HARMONY_CALL,
        *(
            CallForm(f"{channel} to=functions.", f"{ANY}<|message|>", JSON, "", None)
            for channel in ("<|channel|>commentary", "<|channel|>analysis", "")
        ),
    ),
    ends=("<|return|>", "<|call|>"),
)
_GEMMA_CALL = "<|tool_call>call:"
_GEMMA = Dialect(
    Reasoning("<|channel>thought\n", "<channel|>"),
    calls=(CallForm(_GEMMA_CALL, "", Bracketed(quote='<|"|>'), "<tool_call|>", _GEMMA_CALL),),
    ends=("<turn|>", "<|tool_response>"),
)


def whole_dialect(source: str) -> Dialect | None:
    """The dialect of the template with this `source`, if it is one that cannot be learned."""
    if "<|channel|>" in source and "<|message|>" in source and "analysis" in source:
        return _HARMONY
    return _GEMMA if _GEMMA_CALL in source else None


def with_asked_form(dialect: Dialect, prompt: str) -> Dialect:
    """For a template that writes no calls, but whose `prompt` with tools asks for a known form."""
    if "<tool_call>" in prompt and '"arguments":' in prompt:
        return replace(dialect, calls=(GENERAL,), shows_calls=False, lack="")
    if "<|tool_call|> followed by a JSON list" in prompt:  # Granite 3
        form = CallForm("<|tool_call|>[", "", Wrapped(), "", ", ", "]")
        return replace(dialect, calls=(form,), shows_calls=False, lack="")
    return dialect
