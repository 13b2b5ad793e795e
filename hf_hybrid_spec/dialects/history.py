"""A conversation as the turns that a template takes, with its calls in the dialect's own form."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from hf_hybrid_spec.data.messages import Message, fitted, parsed
from hf_hybrid_spec.dialects.forms import ANY, GENERAL, JSON, NAME, CallForm, Dialect, Wrapped
from hf_hybrid_spec.dialects.tools import Tools

SYSTEM_ROLES = ("system", "developer")
_INSTRUCTION = """You can call these tools:
%s

To call a tool, write this, with nothing after it but other calls:
%s"""


class Arranged(NamedTuple):
    turns: list[Message]
    tools: Any  # for the template, if it is to list them
    dialect: Dialect  # in which the prompt asks for calls


def in_own_form(template: Any, dialect: Dialect, messages: list[Message], tools: Tools) -> Arranged:
    """It raises a `ValueError` if the template cannot show all of it so.

    `template` is a tokenizer, or stands in for one.
    """
    turns = [_with_reasoning(message, dialect) for message in messages]
    listed = tools.for_template
    if dialect.calls:
        form = dialect.calls[0]
        if form.between is None:
            turns = list(_one_call_a_turn(turns))
        if not dialect.shows_calls:
            turns = _with_calls_as_text(turns, form)
        if listed and not dialect.shows_tools and _can_spell(form):
            turns, listed = _with_instruction(turns, tools, form), None
    turns = _with_one_opening(turns)
    with suppress(ValueError):
        return Arranged(fitted(template, turns, listed), listed, dialect)
    turns = _with_short_ids(_with_later_system_as_user(turns))
    if listed:
        empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
        listed = replace(tools, functions=[empty | each for each in tools.functions]).for_template
    return Arranged(fitted(template, turns, listed), listed, dialect)


def in_general_form(
    template: Any, dialect: Dialect, messages: list[Message], tools: Tools
) -> Arranged:
    """With tools, calls and results as text in the usual three roles, or else in two."""
    turns = _with_calls_as_text(messages, GENERAL)
    if tools.functions:
        turns = _with_instruction(turns, tools, GENERAL)
    turns, dialect = _joined(turns), dialect.with_general_calls()
    for attempt in turns, _joined(_with_later_system_as_user(turns)):
        with suppress(ValueError):
            return Arranged(fitted(template, attempt, None), None, dialect)
    turns = [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns]
    return Arranged(fitted(template, _joined(turns), None), None, dialect)


def _with_reasoning(message: Message, dialect: Dialect) -> Message:
    """The message with its reasoning in the field that the template reads."""
    thought = message.get("reasoning_content") or message.get("reasoning")
    if dialect.reasoning is None or not isinstance(thought, str):
        return message
    field = dialect.reasoning.field
    if field == "thinking" and message["content"] and message.get("tool_calls"):
        return message  # gpt-oss's takes such text for the reasoning, and refuses both
    return message | {field: thought}


def _one_call_a_turn(turns: list[Message]) -> Iterator[Message]:
    """Each call of a turn gets a turn of its own, which its result follows."""
    waiting: list[Message] = []
    for turn in turns:
        calls = turn.get("tool_calls") or ()
        if turn["role"] != "tool":
            yield from waiting
            waiting = []
        if len(calls) > 1:
            texts = [turn, *[{"role": turn["role"], "content": ""}] * (len(calls) - 1)]
            waiting = [text | {"tool_calls": [c]} for text, c in zip(texts, calls, strict=True)]
            continue
        if waiting:
            ids = [each["tool_calls"][0].get("id") for each in waiting]
            answered = turn.get("tool_call_id")
            yield waiting.pop(ids.index(answered) if answered in ids else 0)
        yield turn
    yield from waiting


def _with_calls_as_text(messages: list[Message], form: CallForm) -> list[Message]:
    turns = []
    for message in messages:
        turn = dict(message)
        if calls := [call["function"] for call in turn.pop("tool_calls", None) or ()]:
            spelled = _spelled(form, [(call["name"], _arguments(call)) for call in calls])
            turn["content"] = "\n".join(filter(None, [turn["content"], spelled]))
        if turn["role"] in ("tool", "function") and form == GENERAL:
            result = f"<tool_response>\n{turn['content']}\n</tool_response>"
            turn = {"role": "user", "content": result}
        turns.append(turn)
    return turns


def _arguments(function: dict[str, Any]) -> str:
    return json.dumps(parsed(function.get("arguments") or "{}"), ensure_ascii=False)


def _can_spell(form: CallForm) -> bool:
    return form.notation == JSON or isinstance(form.notation, Wrapped)


def _spelled(form: CallForm, calls: list[tuple[str, str]]) -> str:
    """Calls, each a name and the text of its arguments. Any other notation is written as JSON."""
    texts = []
    for name, arguments in calls:
        text = f"{name}{form.before_arguments}{arguments}"
        if isinstance(wrapped := form.notation, Wrapped):
            text = f"{wrapped.before_name}{name}{wrapped.after_name}{arguments}}}"
        texts.append(f"{text}{form.after_arguments}".replace(NAME, name))
    return f"{form.opening}{(form.between or '').join(texts)}{form.closing}".replace(ANY, "0")


def _with_instruction(turns: list[Message], tools: Tools, form: CallForm) -> list[Message]:
    listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in tools.functions)
    example = _spelled(form, [("<the tool's name>", "<a JSON object>")])
    instruction = {"role": "system", "content": _INSTRUCTION % (listed, example)}
    place = 1 if turns[0]["role"] in SYSTEM_ROLES else 0
    return [*turns[:place], instruction, *turns[place:]]


def _with_one_opening(turns: list[Message]) -> list[Message]:
    """Join the system and developer turns that it opens with: most templates take only one."""
    count = next(
        (n for n, turn in enumerate(turns) if turn["role"] not in SYSTEM_ROLES), len(turns)
    )
    return [*_joined(turns[:count]), *turns[count:]] if count > 1 else turns


def _with_later_system_as_user(turns: list[Message]) -> list[Message]:
    """Each stays in its place, so that the prompt's start is the same as in earlier requests."""
    result = turns[:1]
    for turn in turns[1:]:
        turn = turn | {"role": "user"} if turn["role"] in SYSTEM_ROLES else turn
        if turn["role"] == result[-1]["role"] == "user":
            (turn,) = _joined([result.pop(), turn])
        result.append(turn)
    return result


def _with_short_ids(turns: list[Message]) -> list[Message]:
    """Mistral's templates want ids of nine characters, and others a name on each result."""

    def short(id: Any) -> str:
        return hashlib.sha256(repr(id).encode()).hexdigest()[:9]

    result = []
    names: dict[str, str] = {}
    for turn in turns:
        if calls := turn.get("tool_calls"):
            names |= {short(call.get("id")): call["function"]["name"] for call in calls}
            turn = turn | {"tool_calls": [call | {"id": short(call.get("id"))} for call in calls]}
        elif turn["role"] == "tool":
            id = short(turn.get("tool_call_id"))
            turn = {"name": names.get(id, "")} | turn | {"tool_call_id": id}
        result.append(turn)
    return result


def _joined(turns: list[Message]) -> list[Message]:
    """Join neighbouring turns of one role, since many templates insist that the roles alternate."""
    joined = []
    runs = groupby(turns, lambda turn: "system" if turn["role"] in SYSTEM_ROLES else turn["role"])
    for role, group in runs:
        run = list(group)
        content = "\n\n".join(turn["content"] for turn in run)
        joined.append(run[0] | {"role": role, "content": content})
    return joined
