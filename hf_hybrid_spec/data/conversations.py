"""The messages that a row of a prompt file holds, in the forms that common datasets use."""

import json
from itertools import chain, cycle
from typing import Any

from hf_hybrid_spec.data.fields import (
    FIELDS,
    INPUT_FIELDS,
    LIST_FIELDS,
    RESPONSE_FIELDS,
    SYSTEM_FIELDS,
    TOOL_FIELDS,
    either,
    filled,
    first_field,
    given_tools,
    request_fields,
    unpacked,
)
from hf_hybrid_spec.data.messages import Message, is_reply, parsed, read_message


def read_conversation(row: dict[str, Any], columns: tuple[str, ...]) -> tuple[str, list[Message]]:
    """Which of `columns` holds the row's prompt, and the messages that it gives."""
    name = first_field(row, columns)
    if name is None:
        raise ValueError(f"no prompt in {either(columns)}; --field names another field")
    if name == "text" and columns == FIELDS and _is_alpaca_text(row):
        name = "instruction"
    if name == "instruction" and isinstance(row[name], str):
        messages = _alpaca(row)
    else:
        messages = _messages(name, row[name])
    if isinstance(row.get("system"), str | list) and messages[0]["role"] != "system":
        messages.insert(0, read_message({"role": "system", "content": row["system"]}))
    return name, messages


def check_nothing_is_left_out(
    row: dict[str, Any], columns: tuple[str, ...], name: str, messages: list[Message]
) -> None:
    """Refuse a row of which a part would not reach the model. `messages` are from field `name`."""
    rivals = [key for key in columns if key != name and _is_another_prompt(row, key, messages)]
    body = row.get("body")
    if columns == FIELDS and isinstance(body, dict) and request_fields(body).keys() & FIELDS:
        rivals.append("body")
    if rivals:
        raise ValueError(
            f'"{name}" and "{rivals[0]}" could each be the prompt. Name one with --field or, if '
            'one is the text that the other is about, rename that one to "input"'
        )
    turns = unpacked(row[name]) if name == "turns" else None
    if isinstance(turns, list) and len(turns) > 1 and not isinstance(turns[0], dict):
        raise ValueError(
            'its later "turns" follow answers that the file does not hold. Keep only the first, '
            'or give the whole conversation as "messages"'
        )
    tools = given_tools(row)
    if not isinstance(tools, dict | list | None):
        raise ValueError(f'"tools" must be a list of tools in JSON, not {tools!r:.40}')


def _is_another_prompt(row: dict[str, Any], key: str, messages: list[Message]) -> bool:
    """Whether the field `key` holds text that `messages` lack.

    Many datasets only repeat the prompt in a second form, or with its answer as `text`.
    """
    contents = [message["content"] for message in messages]
    texts = _texts_in(row, key)
    if all(text.strip() in "\n".join(contents) for text in texts):
        return False
    answer_field = first_field(row, RESPONSE_FIELDS)
    if key != "text" or not (answer_field or is_reply(messages[-1])):
        return True
    if answer_field:
        contents.append(str(row[answer_field]))
    paragraphs = "\n\n".join(contents).split("\n\n")
    return not all(paragraph.strip() in texts[0] for paragraph in paragraphs)


def _texts_in(row: dict[str, Any], key: str) -> list[str]:
    """The texts that a field would give the prompt. A number, like a count of turns, gives none."""
    turns = parsed(row.get(key))
    if not isinstance(turns, list):
        turns = [] if key in LIST_FIELDS else [row.get(key)]
    texts = (
        turn.get("content", turn.get("value")) if isinstance(turn, dict) else turn for turn in turns
    )
    return [text for text in texts if isinstance(text, str)]


def with_other_parts(
    row: dict[str, Any], name: str, messages: list[Message], taken: tuple[str, ...]
) -> list[Message]:
    """Add what the row holds beside its prompt field `name`, unless the messages have it.

    The fields in `taken` are passed over.
    """
    said = "\n".join(message["content"] for message in messages)
    others = {key: value for key, value in row.items() if key not in (*taken, "body", name)}
    systems = [
        read_message({"role": "system", "content": others[key]})
        for key in SYSTEM_FIELDS
        if isinstance(others.get(key), str | list)
    ]
    inputs = _inputs(others)
    for key, value in others.items():
        if key not in (*INPUT_FIELDS, *TOOL_FIELDS, "history"):
            inputs += _nested_inputs(key, value)
    result = [system for system in systems if system["content"] not in said] + messages
    if inputs := [text for text in inputs if text.strip() not in said]:
        if result[-1]["role"] != "user":
            result.append({"role": "user", "content": inputs.pop(0)})
        result[-1] = result[-1] | {"content": "\n\n".join([result[-1]["content"], *inputs])}
    if "history" in others and name != "instruction" and name not in LIST_FIELDS:
        result[-1:-1] = _history(row)
    return result


def _inputs(row: dict[str, Any]) -> list[str]:
    return [_as_text(row[key]) for key in INPUT_FIELDS if key in row]


def _nested_inputs(name: str, value: Any) -> list[str]:
    """The inputs inside the field `name`, which holds `value`.

    Self-Instruct and Unnatural Instructions keep an instruction's input in `instances`.
    """
    value = parsed(value)
    instances = value if isinstance(value, list) else [value]
    inputs = {
        tuple(_inputs(filled(instance))) for instance in instances if isinstance(instance, dict)
    }
    inputs.discard(())
    if len(inputs) > 1:
        raise ValueError(f'"{name}" holds {len(inputs)} inputs; give each a row of its own')
    return list(inputs.pop()) if inputs else []


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _is_alpaca_text(row: dict[str, Any]) -> bool:
    """Whether `text` is the whole example with its answer, as it is in Alpaca."""
    return all(
        key in row and str(row[key]) in str(row["text"]) for key in ("instruction", "output")
    )


def _alpaca(row: dict[str, Any]) -> list[Message]:
    last = "\n\n".join([row["instruction"], *_inputs(row)])
    return [*_history(row), {"role": "user", "content": last}]


def _history(row: dict[str, Any]) -> list[Message]:
    history = parsed(row.get("history", []))
    if isinstance(history, list):
        if all(isinstance(turn, dict) for turn in history):
            return list(map(read_message, history))
        if all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            turns = zip(cycle(("user", "assistant")), chain(*history))
            return [read_message({"role": role, "content": text}) for role, text in turns]
    raise ValueError('"history" must be a list of [instruction, answer] pairs, or of messages')


def _messages(name: str, value: Any) -> list[Message]:
    if name in LIST_FIELDS:
        value = unpacked(value)
    if isinstance(value, list) and value:
        if all(isinstance(turn, dict) for turn in value):
            return [read_message(turn) for turn in value]
        if name == "turns":
            value = value[0]
    if not isinstance(value, str):
        raise ValueError(f'"{name}" must be text or a list of messages, not {value!r:.40}')
    return [{"role": "user", "content": value}]
