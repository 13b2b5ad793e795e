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
from hf_hybrid_spec.data.rows import is_table, read_rows
from hf_hybrid_spec.data.tables import column_name

MAX_BYTES = 256 * 2**20  # in a file whose prompts are all held at once
DEFAULT_BUDGET = 256
FIELDS = ("messages", "conversations", "turns", "prompt", "text", "instruction")
RESPONSE_FIELDS = ("response", "completion", "output", "answer")
_LISTS = FIELDS[:3]
_BUDGETS = ("max_new_tokens", "max_completion_tokens", "max_output_tokens", "max_tokens")
_INPUTS = ("input", "context")  # what an instruction is about
_SYSTEMS = ("system", "system_prompt")
_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
OTHER_FIELDS = (
    *("tools", "functions", "body", "history", "instances", "prediction", "response_format"),
    *(*_SYSTEMS, *_INPUTS, *_BUDGETS, *_SAMPLING),
)
_LABELS = ("id", "question_id", "custom_id", "task_id", "workload")  # they never reach the model
# Of a request's body, these are read here or say nothing of the answer.
_NOT_SETTINGS = {*FIELDS, *OTHER_FIELDS, "model", "user", "metadata", "store", "stream"} - {
    *_SAMPLING
}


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
    settings: dict[str, Any] = field(default_factory=dict)  # likewise; they are not yet checked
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
    lenient: bool = False,
) -> list[Prompt]:
    """The first `limit` prompts of each file.

    `column` names the field that holds them. With `responses`, each row must have an answer too:
    in one of these fields, or as its conversation's last message. `lenient` is as in
    `parse_prompt`.
    """
    streams = (
        stream_prompts(path, column, responses, MAX_BYTES, lenient=lenient) for path in paths
    )
    return [prompt for stream in streams for prompt in islice(stream, limit)]


def stream_prompts(
    path: Path,
    column: str | None = None,
    responses: tuple[str, ...] = (),
    most_bytes: float = math.inf,
    prefix: str = "",
    lenient: bool = False,
) -> Iterator[Prompt]:
    """One at a time. A prompt without an id gets `prefix` and its line number."""
    columns = FIELDS if column is None else (column_name(column),)
    responses, last, sharing = tuple(map(column_name, responses)), 0, 0
    for line, row in read_rows(path, columns, most_bytes):
        last, sharing = line, sharing + 1 if line == last else 1  # a JSON array may be one line
        number = f"{prefix}{line}" + f".{sharing}" * (sharing > 1)
        with at_line(path, line):
            if column is not None and is_table(path) and not lenient:
                row = _named_cells(row, (*columns, *responses))
            prompt = parse_prompt(row, columns, responses, number, workload_name(path), lenient)
        yield replace(prompt, origin=f"{path}, line {line}")
    if not last:
        raise ValueError(f"{path} has no rows.")


def _named_cells(row: dict[str, Any], named: tuple[str, ...]) -> dict[str, Any]:
    """An exported table may have any columns, such as the `system` that a ticket is about."""
    cells = _filled(row)
    if unused := sorted((cells.keys() - named) & {*OTHER_FIELDS}):
        warnings.warn(
            f"With --field, a table's column {_either(unused)} is not used.", stacklevel=2
        )
    return {name: cell for name, cell in cells.items() if name in (*named, *_LABELS)}


def parse_prompt(
    row: Any,
    columns: tuple[str, ...],
    responses: tuple[str, ...] = (),
    number: str = "",
    workload: str = "",
    lenient: bool = False,
) -> Prompt:
    """With `lenient`, a row's settings and whatever else has no place in the prompt are left out.

    Bulk outputs up to version 2 began so, and go on so.
    """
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
    settings = {key: row[key] for key in _SAMPLING if key in row and key not in columns}
    if isinstance(row.get("body"), dict) and row.keys().isdisjoint(set(columns) - {"body"}):
        request = _request(row.pop("body"))
        row, columns = row | request, FIELDS if columns == ("body",) else columns
        settings |= {key: value for key, value in request.items() if key not in _NOT_SETTINGS}
    name, messages = _conversation(row, columns)
    if not lenient:
        _check_nothing_is_left_out(row, columns, name, messages)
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
        response_format=_response_format(row, lenient),
        settings={} if lenient else settings,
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


def _response_format(row: dict[str, Any], lenient: bool) -> Any:
    """One that is no JSON object is left for a bulk job to refuse, since only that reads it."""
    given = parsed(row.get("response_format"))
    return None if lenient and not isinstance(given, dict) else given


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


def _check_nothing_is_left_out(
    row: dict[str, Any], columns: tuple[str, ...], name: str, messages: list[Message]
) -> None:
    """`name` is the field that the `messages` came from."""
    rivals = [key for key in columns if key != name and _is_another_prompt(row, key, messages)]
    if columns == FIELDS and isinstance(row.get("body"), dict):
        rivals += ["body"] if _request(row["body"]).keys() & FIELDS else []
    if rivals:
        raise ValueError(
            f'"{name}" and "{rivals[0]}" could each be the prompt. Name one with --field or, if '
            'one is the text that the other is about, rename that one to "input"'
        )
    turns = _unpacked(row[name]) if name == "turns" else None
    if isinstance(turns, list) and turns[1:] and not isinstance(turns[0], dict):
        raise ValueError(
            'its later "turns" follow answers that the file does not hold. Keep only the first, '
            'or give the whole conversation as "messages"'
        )
    tools = parsed(_unpacked(row.get("tools", row.get("functions"))))
    if not isinstance(tools, dict | list | None):
        raise ValueError(f'"tools" must be a list of tools in JSON, not {tools!r:.40}')


def _is_another_prompt(row: dict[str, Any], key: str, messages: list[Message]) -> bool:
    """Many datasets repeat the prompt in a second form, or with its answer as `text`."""
    contents, texts = [message["content"] for message in messages], _texts_in(row, key)
    if all(text.strip() in "\n".join(contents) for text in texts):
        return False
    answers = [str(row[name]) for name in RESPONSE_FIELDS if name in row][:1]
    if key != "text" or not (answers or is_reply(messages[-1])):
        return True
    paragraphs = "\n\n".join([*contents, *answers]).split("\n\n")
    return not all(paragraph.strip() in texts[0] for paragraph in paragraphs)


def _texts_in(row: dict[str, Any], key: str) -> list[str]:
    """Those that a field would give the prompt. A number, such as a count of turns, gives none."""
    if not isinstance(items := parsed(row.get(key)), list):
        items = [] if key in _LISTS else [row.get(key)]
    texts = (
        item.get("content", item.get("value")) if isinstance(item, dict) else item for item in items
    )
    return [text for text in texts if isinstance(text, str)]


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
        if name == "turns":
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
