"""The prompt reader that all commands share."""

import json
import math
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

from hf_hybrid_spec.data.files import MAX_ROW_CHARACTERS, at_line, workload_name
from hf_hybrid_spec.data.messages import (
    Message,
    calls_tools,
    is_reply,
    parsed,
    read_message,
    render,
)
from hf_hybrid_spec.data.rows import read_rows
from hf_hybrid_spec.data.tables import column_name

MAX_BYTES = 256 * 2**20  # in a file whose prompts are all held at once
DEFAULT_BUDGET = 256
FIELDS = ("messages", "conversations", "turns", "prompt", "text", "instruction")
RESPONSE_FIELDS = ("response", "completion", "output", "answer")
_LISTS = FIELDS[:3]
_BUDGETS = ("max_new_tokens", "max_completion_tokens", "max_output_tokens", "max_tokens")
_INPUTS = ("input", "context")  # what an instruction is about
_SYSTEMS = ("system", "system_prompt")
OTHER_FIELDS = (
    *("tools", "functions", "body", "history", "instances", "prediction", "response_format"),
    *(*_SYSTEMS, *_INPUTS, *_BUDGETS),
)


@dataclass(frozen=True)
class Prompt:
    id: str
    workload: str
    messages: list[Message]
    max_new_tokens: int | None = None
    tools: list[Any] | None = None
    response: str | None = None  # read only from logs
    origin: str = field(default="The prompt", repr=False, compare=False)  # for error messages
    reply: Message | None = field(default=None, compare=False)  # a response that calls tools
    prediction: tuple[str, ...] = ()  # texts that the answer may copy
    response_format: dict[str, Any] | None = None  # only a bulk job reads it
    version_1: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    # The fields as they were read by releases that dropped parts of a row, whose jobs still resume.
    former: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def from_text(cls, text: str) -> "Prompt":
        return cls("1", "prompt", [{"role": "user", "content": text}])

    def as_version_1(self) -> "Prompt":
        """With the id and limit that outputs of version 1 gave it, so that they still resume."""
        return replace(self, **self.version_1)

    def encode(self, tokenizer: Any) -> list[int]:
        """Token ids, through the chat template if the tokenizer has one."""
        text, bare = self._render(tokenizer), tokenizer.chat_template is None
        return list(tokenizer(text, add_special_tokens=bare, verbose=False)["input_ids"])

    def response_text(self, tokenizer: Any) -> str:
        """A tool call is spelt as the chat template spells it."""
        if self.reply is None:
            return self.response or ""
        opening, whole = self._render(tokenizer), self._render(tokenizer, self.reply)
        if not whole.startswith(opening):
            raise ValueError(
                f"{self.origin}: the chat template does not show how the model writes a tool call."
            )
        text = whole[len(opening) :].removeprefix("\n" * (tokenizer.chat_template is None))
        return text.partition(tokenizer.eos_token)[0] if tokenizer.eos_token else text

    def _render(self, tokenizer: Any, *reply: Message) -> str:
        try:
            return render(tokenizer, [*self.messages, *reply], self.tools, opens_reply=not reply)
        except ValueError as error:
            raise ValueError(f"{self.origin}: {error}.") from None

    def budget(self, cap: int | None) -> int:
        """New tokens to generate: the lower of the prompt's own limit and `cap`, if any."""
        return min(filter(None, (self.max_new_tokens, cap)), default=DEFAULT_BUDGET)


def read_prompts(
    paths: Iterable[Path],
    limit: int | None = None,
    column: str | None = None,
    responses: tuple[str, ...] = (),
) -> list[Prompt]:
    """The first `limit` prompts of each file.

    `column` names the field that holds them. With `responses`, each row must have an answer too:
    in one of these fields, or as its conversation's last message.
    """
    streams = (stream_prompts(path, column, responses, MAX_BYTES) for path in paths)
    return [prompt for stream in streams for prompt in islice(stream, limit)]


def stream_prompts(
    path: Path,
    column: str | None = None,
    responses: tuple[str, ...] = (),
    most_bytes: float = math.inf,
    prefix: str = "",
) -> Iterator[Prompt]:
    """One at a time. A prompt without an id gets `prefix` and its line number."""
    columns = FIELDS if column is None else (column_name(column),)
    responses, last, sharing = tuple(map(column_name, responses)), 0, 0
    for line, row in read_rows(path, columns, most_bytes):
        last, sharing = line, sharing + 1 if line == last else 1  # a JSON array may be one line
        number = f"{prefix}{line}" + f".{sharing}" * (sharing > 1)
        with at_line(path, line):
            prompt = parse_prompt(row, columns, responses, number, workload_name(path))
        yield replace(prompt, origin=f"{path}, line {line}")
    if not last:
        raise ValueError(f"{path} has no rows.")


def parse_prompt(
    row: Any,
    columns: tuple[str, ...],
    responses: tuple[str, ...] = (),
    number: str = "",
    workload: str = "",
) -> Prompt:
    if isinstance(row, str) and columns == FIELDS:
        row = {"prompt": row}
    if not isinstance(row, dict):
        raise ValueError(f"expected an object with {_either(columns)}, not {row!r:.40}")
    flat = json.dumps(row, ensure_ascii=False, default=lambda _: None)  # a picture does not count
    if len(flat) > MAX_ROW_CHARACTERS:
        raise ValueError(f"a row may have at most {MAX_ROW_CHARACTERS:,} characters")
    if re.search("[\ud800-\udfff]", flat):
        raise ValueError("it holds half of a Unicode surrogate pair")
    row = _filled(row)
    if isinstance(row.get("body"), dict) and row.keys().isdisjoint(set(columns) - {"body"}):
        row, columns = row | _request(row["body"]), FIELDS if columns == ("body",) else columns
    name, messages = _conversation(row, columns)
    response, reply = next((row[name] for name in responses if name in row), None), None
    if response is None and is_reply(messages[-1]):
        last = messages.pop()
        response, reply = last["content"], last if calls_tools(last) else None
    if not any(message["content"].strip() for message in messages):
        raise ValueError("the prompt is empty")
    former, messages = messages, _with_other_parts(row, name, messages, (*columns, *responses))
    if responses and not (reply or (response and isinstance(response, str))):
        raise ValueError(f"no response: give text in {_either(responses)}, or as the last message")
    tools = parsed(_unpacked(row.get("tools", row.get("functions"))))
    name = row.get("id", row.get("question_id"))
    return Prompt(
        id=str(row.get("custom_id", row.get("task_id", number)) if name is None else name),
        workload=str(row.get("workload", workload)),
        messages=messages,
        max_new_tokens=_budget(row, _BUDGETS),
        tools=[tools] if isinstance(tools, dict) else tools if isinstance(tools, list) else None,
        response=response if responses else None,
        reply=reply if responses else None,
        prediction=_prediction(row),
        response_format=_response_format(row),
        version_1={
            "id": str(number if name is None else name),
            "max_new_tokens": _budget(row, _BUDGETS[:1]),
        },
        former={"messages": former, "response_format": None}
        | ({} if "tools" in row else {"tools": None}),
    )


def prediction_texts(value: Any) -> tuple[str, ...]:
    """Text, a list of texts, or OpenAI's object, whose parts make one text."""
    if isinstance(value, dict):
        value = value.get("content", value)
        if isinstance(value, list):
            parts = [part.get("text") if isinstance(part, dict) else part for part in value]
            value = "".join(_texts(parts))
    return _texts(value if isinstance(value, list) else [value])


def response_schema(given: Any) -> dict[str, Any] | None:
    """The JSON schema in a `response_format`, in the form of any protocol. None for free text."""
    kind = given.get("type") if isinstance(given, dict) else None
    if given is None or kind == "text":
        return None
    if kind not in ("json_object", "json_schema"):
        raise ValueError(f'its type must be "text", "json_object" or "json_schema": {given!r:.60}')
    named = given.get("json_schema") or given
    schema = parsed(named.get("schema")) if isinstance(named, dict) else None
    if schema is None and kind == "json_object":
        return {"type": "object"}
    if not isinstance(schema, dict):
        raise ValueError('it needs a "schema" that is a JSON object')
    return schema


def _texts(values: list[Any]) -> tuple[str, ...]:
    if wrong := [value for value in values if not isinstance(value, str)]:
        raise ValueError(f'"prediction" must be text or a list of texts, not {wrong[0]!r:.40}')
    return tuple(values)


def _prediction(row: dict[str, Any]) -> tuple[str, ...]:
    try:
        return prediction_texts(row.get("prediction", []))
    except ValueError:  # other tools keep labels and scores in such a column
        warnings.warn('"prediction" is not used here, as it is not text.', stacklevel=2)
        return ()


def _response_format(row: dict[str, Any]) -> dict[str, Any] | None:
    if isinstance(given := parsed(row.get("response_format")), dict | None):
        return given
    warnings.warn('"response_format" is not used here, as it is no JSON object.', stacklevel=2)
    return None


def _filled(row: dict[str, Any]) -> dict[str, Any]:
    return {column_name(key): value for key, value in row.items() if value not in (None, "", [])}


def _request(body: dict[str, Any]) -> dict[str, Any]:
    """A request in an OpenAI batch file. Those for the Responses API have names of their own."""
    names = {"input": "prompt", "instructions": "system"}
    row = {names.get(key, key): value for key, value in _filled(body).items()}
    if isinstance(row.get("text"), dict):
        row["response_format"] = row.pop("text").get("format")
    return row


def _conversation(row: dict[str, Any], columns: tuple[str, ...]) -> tuple[str, list[Message]]:
    """The field that holds the prompt, and its messages."""
    name = next((name for name in columns if name in row), None)
    if name is None:
        raise ValueError(f"no prompt in {_either(columns)}; --field names another field")
    if name == "text" and columns == FIELDS and _is_alpaca_text(row):
        name = "instruction"
    if name == "instruction" and isinstance(row[name], str):
        messages = _alpaca(row)
    else:
        messages = _messages(name, row[name])
    if isinstance(row.get("system"), str | list) and messages[0]["role"] != "system":
        messages.insert(0, read_message({"role": "system", "content": row["system"]}))
    return name, messages


def _with_other_parts(
    row: dict[str, Any], name: str, messages: list[Message], taken: tuple[str, ...]
) -> list[Message]:
    """Add what the row holds beside its prompt field `name`, unless the messages have it."""
    said = "\n".join(message["content"] for message in messages)
    others = {key: value for key, value in row.items() if key not in (*taken, "body", name)}
    systems = [
        read_message({"role": "system", "content": others[key]})
        for key in _SYSTEMS
        if isinstance(others.get(key), str | list)
    ]
    inputs = [_as_text(others[key]) for key in _INPUTS if key in others]
    for key, value in others.items():
        if key not in (*_INPUTS, "tools", "functions", "history"):
            inputs += _nested_inputs(key, value)
    result = [own for own in systems if own["content"] not in said] + messages
    if inputs := [text for text in inputs if text.strip() not in said]:
        if result[-1]["role"] != "user":
            result.append({"role": "user", "content": inputs.pop(0)})
        result[-1] = result[-1] | {"content": "\n\n".join([result[-1]["content"], *inputs])}
    if "history" in others and name != "instruction" and name not in _LISTS:
        result[-1:-1] = _history(row)
    return result


def _nested_inputs(name: str, value: Any) -> list[str]:
    """Self-Instruct and Unnatural Instructions keep an instruction's input in `instances`."""
    items = found if isinstance(found := parsed(value), list) else [found]
    filled = (_filled(item) for item in items if isinstance(item, dict))
    inputs = {tuple(_as_text(own[key]) for key in _INPUTS if key in own) for own in filled} - {()}
    if len(inputs) > 1:
        raise ValueError(f'"{name}" holds {len(inputs)} inputs; give each a row of its own')
    return list(next(iter(inputs), ()))


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _is_alpaca_text(row: dict[str, Any]) -> bool:
    """Alpaca's own `text` is the whole example, with its answer."""
    return all(
        key in row and str(row[key]) in str(row["text"]) for key in ("instruction", "output")
    )


def _alpaca(row: dict[str, Any]) -> list[Message]:
    last = "\n\n".join(_as_text(row[key]) for key in ("instruction", *_INPUTS) if key in row)
    return [*_history(row), {"role": "user", "content": last}]


def _history(row: dict[str, Any]) -> list[Message]:
    history = parsed(row.get("history", []))
    if isinstance(history, list) and all(isinstance(item, dict) for item in history):
        return list(map(read_message, history))
    if not (
        isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history)
    ):
        raise ValueError('"history" must be a list of [instruction, answer] pairs, or of messages')
    turns = zip(cycle(("user", "assistant")), chain(*history))
    return [read_message({"role": role, "content": text}) for role, text in turns]


def _either(names: Iterable[str]) -> str:
    return " or ".join(f'"{name}"' for name in names)


def _unpacked(value: Any) -> Any:
    """A table's cell holds a list as JSON text."""
    return json.loads(value) if isinstance(value, str) and value.lstrip().startswith("[") else value


def _messages(name: str, value: Any) -> list[Message]:
    value = _unpacked(value) if name in _LISTS else value
    if isinstance(value, list) and value:
        if all(isinstance(item, dict) for item in value):
            return [read_message(item) for item in value]
        if name == "turns":  # the later turns follow answers that the file does not hold
            if value[1:]:
                warnings.warn('Only the first of a row\'s "turns" is used.', stacklevel=2)
            value = value[0]
    if not isinstance(value, str):
        raise ValueError(f'"{name}" must be text or a list of messages, not {value!r:.40}')
    return Prompt.from_text(value).messages


def _budget(row: dict[str, Any], names: tuple[str, ...]) -> int | None:
    name = next((name for name in names if name in row), None)
    if name is None:
        return None
    value = row[name]
    if name != "max_new_tokens" and str(value).lower() in ("0", "-1", "nan", "inf"):  # no limit
        return None
    # A spreadsheet may write 64 as 64.0 or 64,00. Three zeros could be thousands, and are refused.
    whole = re.fullmatch(r"0*([1-9]\d{0,8})([.,]00?)?", str(value).strip())
    if whole is None and name != "max_new_tokens":  # other tools give such a column other uses
        warnings.warn(f'"{name}" is no limit here, as it is not a positive integer.', stacklevel=2)
        return None
    if whole is None:
        raise ValueError(f'"{name}" must be a positive integer, not {value!r}')
    return int(whole[1])
