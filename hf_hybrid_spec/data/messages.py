"""Messages as files hold them, and as chat templates take them."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

Message = dict[str, Any]

# Bulk outputs store a hash of the messages as they are read. So a new name for a role goes
# into the second table, which applies only on the way to the template.
_READ_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant"}
_TEMPLATE_ROLES = {
    **dict.fromkeys(("chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
    "developer": "system",
}
_KEPT_IF_KNOWN = ("developer", "observation")  # some templates have these roles themselves
_TOOLS = "You can call these tools:\n"  # leads their JSON, for a template that shows no tools


def read_message(given: Message) -> Message:
    """Read a message in OpenAI's form or ShareGPT's. Other keys, like `tool_calls`, are kept."""
    role = given.get("role", given.get("from"))
    content = given.get("content", given.get("value"))
    if content is None and given.keys() & {"content", "value", "tool_calls", "function_call"}:
        content = ""
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else None for part in content]
        content = "\n".join(map(str, parts)) if all(isinstance(p, str) for p in parts) else None
    if not (isinstance(role, str) and isinstance(content, str)):
        raise ValueError(f'a message needs a "role", and a "content" that is text: {given!r:.60}')
    others = {key: value for key, value in given.items() if key not in ("from", "value")}
    role = role.strip().lower()
    return others | {"role": _READ_ROLES.get(role, role), "content": content}


def is_reply(message: Message) -> bool:
    return _TEMPLATE_ROLES.get(message["role"], message["role"]) == "assistant"


def calls_tools(message: Message) -> bool:
    return "tool_calls" in _for_template(message, "tool_calls", parse_arguments=False)


def parsed(value: Any) -> Any:
    """What JSON text stands for, if that is an object or a list. Other values are kept."""
    with suppress(TypeError, ValueError, RecursionError):
        if isinstance(found := json.loads(value), dict | list):
            return found
    return value


def render(tokenizer: Any, messages: list[Message], tools: Any, opens_reply: bool = True) -> str:
    """The text that the model sees."""
    if tokenizer.chat_template is not None:
        turns = fitted(tokenizer, messages, tools, opens_reply)
        return _apply(tokenizer, opens_reply, turns, tools)
    if tools:
        raise ValueError('its "tools" cannot be shown, as this model has no chat template')
    turns = [_for_template(message, "", parse_arguments=True) for message in messages]
    return "\n".join(turn["content"] for turn in turns)


def _apply(tokenizer: Any, opens_reply: bool, turns: list[Message], tools: Any) -> str:
    try:
        return tokenizer.apply_chat_template(
            turns, tools=tools, add_generation_prompt=opens_reply, tokenize=False
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise ValueError(f"the chat template refuses it ({error})") from None


def fitted(
    tokenizer: Any, messages: list[Message], tools: Any, opens_reply: bool = True
) -> list[Message]:
    """The turns to give to the template. What it leaves out is moved, or else refused."""
    template = str(tokenizer.chat_template)
    apply = partial(_apply, tokenizer, opens_reply)
    turns = [_for_template(message, template, parse_arguments=True) for message in messages]
    try:
        text = apply(turns, tools)
    except ValueError:  # a few templates take a call's arguments only as text
        turns = [_for_template(message, template, parse_arguments=False) for message in messages]
        text = apply(turns, tools)
    with suppress(ValueError):  # a template that fails without its tools does use them
        if tools and apply(turns, None) == text:
            listed = _TOOLS + json.dumps(tools, ensure_ascii=False, default=str)
            turns = _with_system_text(turns, listed)
    if hidden := _hidden(turns, partial(apply, tools=tools)):
        turns = _moved(turns, hidden)
        if still_hidden := _hidden(turns, partial(apply, tools=tools)):
            lost = turns[still_hidden[0]]
            raise ValueError(
                f"the chat template leaves out a message with the role {lost['role']!r}: "
                f"{lost['content']!r:.40}"
            )
    return turns


def _hidden(turns: list[Message], apply: Callable[[list[Message]], str]) -> list[int]:
    """The turns whose text does not reach the model. Each is given a mark, to be looked for."""
    marks = {index: f"[turn {index} ends]" for index, turn in enumerate(turns) if turn["content"]}
    marked = [
        turn | {"content": turn["content"] + marks.get(index, "")}
        for index, turn in enumerate(turns)
    ]
    try:
        text = apply(marked)
    except ValueError:  # the template parses a message, which the mark has spoilt
        text = apply(turns)
        marks = {index: turns[index]["content"].strip() for index in marks}
    return [index for index, mark in marks.items() if mark not in text]


def _moved(turns: list[Message], hidden: list[int]) -> list[Message]:
    """The turns, with the text of the `hidden` ones moved to where the template may show it.

    Many templates show only an opening system message, or only the calls of a reply.
    """
    result: list[Message] = []
    waiting: list[str] = []  # system text, for the user's next turn
    for index, turn in enumerate(turns):
        if index in hidden and turn["role"] in ("system", "developer"):
            text = f"{turn['name']}: {turn['content']}" if "name" in turn else turn["content"]
            if len(result) == 1 and result[0]["role"] == "system":
                result = _with_system_text(result, text)
            else:
                waiting.append(text)
        elif index in hidden and "tool_calls" in turn:
            result += [{"role": turn["role"], "content": turn["content"]}, turn | {"content": ""}]
        elif waiting and turn["role"] == "user":
            result.append(turn | {"content": "\n\n".join([*waiting, turn["content"]])})
            waiting = []
        else:
            result.append(turn)
    if waiting:
        if result and result[-1]["role"] == "user":
            waiting.insert(0, result.pop()["content"])
        result.append({"role": "user", "content": "\n\n".join(waiting)})
    return result


def _with_system_text(turns: list[Message], text: str) -> list[Message]:
    if turns[0]["role"] != "system":
        return [{"role": "system", "content": text}, *turns]
    return [turns[0] | {"content": f"{turns[0]['content']}\n\n{text}"}, *turns[1:]]


def _for_template(message: Message, template: str, parse_arguments: bool) -> Message:
    """The message with its role and its tool calls in a form that `template` knows."""
    turn = {key: value for key, value in message.items() if value not in (None, [])}
    role = turn["role"]
    calls = turn.pop("tool_calls", None) or turn.pop("function_call", None)
    if role == "function_call":
        content = parsed(turn["content"])
        if not isinstance(content, str):
            calls = content
            turn["content"] = ""
    if not (role in _KEPT_IF_KNOWN and (f'"{role}"' in template or f"'{role}'" in template)):
        turn["role"] = _TEMPLATE_ROLES.get(role, role)
    calls = parsed(calls)
    if not calls:
        return turn
    if not isinstance(calls, list):
        calls = [calls]
    calls = [_call(call, parse_arguments) for call in calls]
    if "tool_calls" in template:
        return turn | {"tool_calls": calls}
    lines = [json.dumps(call["function"], ensure_ascii=False, default=str) for call in calls]
    return turn | {"content": "\n".join(filter(None, [turn["content"], *lines]))}


def _call(call: Any, parse_arguments: bool) -> Message:
    """A tool call in OpenAI's form. A bare function keeps its keys, which some templates read."""
    if not isinstance(call, dict):
        raise ValueError(f"a tool call must be an object, not {call!r:.40}")
    function = call["function"] if isinstance(call.get("function"), dict) else call
    if parse_arguments and "arguments" in function:
        function = function | {"arguments": parsed(function["arguments"] or "{}")}
    return {"type": "function", **(call if "function" in call else function), "function": function}
