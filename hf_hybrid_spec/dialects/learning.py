"""Finding a model's dialect, by rendering known replies with its own chat template."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hf_hybrid_spec.data.messages import Message
from hf_hybrid_spec.dialects import known, stock
from hf_hybrid_spec.dialects.forms import Dialect, Reasoning
from hf_hybrid_spec.dialects.learning_calls import FIRST, TOOLS, Unlearnable, call, with_calls
from hf_hybrid_spec.dialects.marks import AddedTokens
from hf_hybrid_spec.dialects.probing import ANSWER, Probe, Render, between

_THOUGHT = "Zqthought"
THINKING_ON = {"enable_thinking": True, "thinking": True}  # templates know either variable


def learn(
    render: Render, source: str, added: AddedTokens, response_template: Any = None
) -> Dialect:
    """`render` applies the template, whose text is `source`, with thinking turned on."""
    probe = Probe(render, added)
    with_tools = probe.prompt(TOOLS)
    shows_tools = FIRST in with_tools
    if (dialect := known.whole_dialect(source)) is not None:
        shows_calls = FIRST in probe.reply({"content": "", "tool_calls": [call(FIRST)]}, TOOLS)
        return replace(dialect, shows_tools=shows_tools, shows_calls=shows_calls)
    dialect = replace(_without_calls(probe, source, response_template), shows_tools=shows_tools)
    try:
        return with_calls(dialect, probe)
    except Unlearnable as reason:
        dialect = replace(dialect, lack=str(reason), shows_calls=False)
        return known.with_asked_form(dialect, with_tools) if shows_tools else dialect


def dialect_of(tokenizer: Any, added: AddedTokens) -> Dialect:
    """That of a tokenizer's own chat template, if it has one."""
    if tokenizer.chat_template is None:
        return Dialect()

    def render(turns: list[Message], tools: Any, opens_reply: bool) -> str:
        options = {"tools": tools, "add_generation_prompt": opens_reply, **THINKING_ON}
        return tokenizer.apply_chat_template(turns, tokenize=False, **options)

    response_template = getattr(tokenizer, "response_template", None)
    return learn(render, str(tokenizer.chat_template), added, response_template)


def _without_calls(probe: Probe, source: str, response_template: Any) -> Dialect:
    reasoning, to_text = _rendered_reasoning(probe)
    if reasoning is None:
        reasoning = response_template and stock.reasoning_in(response_template)
    if not reasoning:
        named = (each for each in known.REASONINGS if each.closing in source)
        tokens = (each for each in known.REASONINGS if each.closing in probe.added.ids)
        reasoning = next(named, None) or next(tokens, None)
    before, is_shown, after = probe.reply({"content": ANSWER}).partition(ANSWER)
    if not is_shown:
        return Dialect(reasoning)
    closing, end = probe.without_end(after)
    opening = before
    if reasoning is not None:
        opening = before.rpartition(reasoning.closing.strip())[2].removeprefix(reasoning.opening)
    if reasoning is not None and to_text is not None:
        opening = probe.common_end(opening, to_text)
        reasoning = replace(reasoning, after=to_text.removesuffix(opening))
    if "<response></response>" in source:  # Granite 3 asks for these tags, and writes none
        opening, closing = "<response>", "</response>"
    openings = (opening,) if probe.first_tag(opening) else ()
    if reasoning is not None and end in reasoning.closing:  # it ends a message, and not the turn
        closing, end = after, ""
    return Dialect(reasoning, openings, closing.strip(), ends=(end,) if end else ())


def _rendered_reasoning(probe: Probe) -> tuple[Reasoning | None, str | None]:
    """The tags, and what lies between them and the text, if a reply shows both."""
    for field, message, tools in _messages_with_reasoning():
        before, is_shown, after = (reply := probe.reply(message, tools)).partition(_THOUGHT)
        closing = probe.first_tag(after.partition(ANSWER)[0])
        if not (is_shown and closing):
            continue
        header, twin = probe.header(tools), closing.strip().replace("/", "", 1)
        if twin != closing.strip() and twin in header + before:
            opening = before if twin in before else twin
        else:
            opening = before if before.strip() else _opened_by(probe, header)
        to_text = between(reply, _THOUGHT, ANSWER)[len(closing) :] if ANSWER in after else None
        return Reasoning(opening, closing, field=field), None if tools else to_text
    return None, None


def _opened_by(probe: Probe, header: str) -> str:
    """The end of a prompt that opens the reasoning: its last tag, or else its last line."""
    from_tag = probe.from_last_tag(header).strip()
    return from_tag.rpartition("\n")[2] if " " in from_tag else from_tag


def _messages_with_reasoning() -> Iterator[tuple[str, Message, Any]]:
    """Some templates take it as a part of the content, and some show it only before calls."""
    for field in stock.REASONING_FIELDS:
        yield field, {"content": ANSWER, field: _THOUGHT}, None
    parts = [{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": ANSWER}]
    yield stock.REASONING_FIELDS[0], {"content": parts}, None
    for field in stock.REASONING_FIELDS:
        yield field, {"content": "", field: _THOUGHT, "tool_calls": [call(FIRST)]}, TOOLS
