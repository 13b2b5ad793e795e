"""The prompt reader that all commands share."""

import json
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from hf_hybrid_spec.data.conversations import (
    check_nothing_is_left_out,
    read_conversation,
    with_other_parts,
)
from hf_hybrid_spec.data.fields import (
    BUDGET_FIELDS,
    FIELDS,
    ID_FIELDS,
    OTHER_FIELDS,
    SAMPLING_FIELDS,
    TOOL_FIELDS,
    either,
    filled,
    first_field,
    given_tools,
    request_fields,
    token_limit,
)
from hf_hybrid_spec.data.files import MAX_ROW_CHARACTERS, at_line, workload_name
from hf_hybrid_spec.data.messages import Message, calls_tools, is_reply, parsed, render
from hf_hybrid_spec.data.rows import is_table, read_rows
from hf_hybrid_spec.data.tables import column_name

MAX_BYTES = 256 * 2**20  # in a file whose prompts are all held at once
DEFAULT_BUDGET = 256
_LABELS = (*ID_FIELDS, "workload")  # they never reach the model
# Of a request's body, these are read here or say nothing of the answer.
_NOT_SETTINGS = {*FIELDS, *OTHER_FIELDS, "model", "user", "metadata", "store", "stream"}
_NOT_SETTINGS -= set(SAMPLING_FIELDS)


class EmptyPrompt(ValueError):
    def __init__(self) -> None:
        super().__init__("the prompt is empty")


class RowSource(NamedTuple):
    """Where in its row the parts of a prompt came from."""

    number: str  # the row's place in its file, which is its id if no field gives one
    id_field: str | None
    budget_field: str | None
    tools_field: str | None
    conversation: list[Message]  # before `with_other_parts` added to it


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
    sample: int | None = None  # which of a bulk job's several answers to it is meant
    source: RowSource | None = field(default=None, repr=False, compare=False)  # for `released.py`

    @classmethod
    def from_text(cls, text: str) -> "Prompt":
        return cls("1", "prompt", [{"role": "user", "content": text}])

    def encode(self, tokenizer: Any) -> list[int]:
        """The prompt's token ids, through the chat template if the tokenizer has one."""
        text = self._render(tokenizer)
        bare = tokenizer.chat_template is None
        return list(tokenizer(text, add_special_tokens=bare, verbose=False)["input_ids"])

    def response_text(self, tokenizer: Any) -> str:
        """The logged response as text. A tool call is spelt as the chat template spells it."""
        if self.reply is None:
            return self.response or ""
        opening = self._render(tokenizer)
        whole = self._render(tokenizer, self.reply)
        if not whole.startswith(opening):
            raise ValueError(
                f"{self.origin}: the chat template does not show how the model writes a tool call."
            )
        text = whole[len(opening) :]
        if tokenizer.chat_template is None:  # then a newline joins the messages
            text = text.removeprefix("\n")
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
    encoding: str | None = None,
) -> list[Prompt]:
    """The first `limit` prompts of each file.

    `column` names the field that holds them. With `responses`, each row must have an answer too:
    in one of these fields, or as its conversation's last message. `lenient` is as in
    `parse_prompt`.
    """
    streams = (_prompts_of(path, column, responses, lenient, encoding) for path in paths)
    return [prompt for stream in streams for prompt in islice(stream, limit)]


def _prompts_of(
    path: Path, column: str | None, responses: tuple[str, ...], lenient: bool, encoding: str | None
) -> Iterator[Prompt]:
    columns = FIELDS if column is None else (column_name(column),)
    responses = tuple(map(column_name, responses))
    for line, number, row in numbered_rows(path, columns, MAX_BYTES, encoding):
        with at_line(path, line):
            if column is not None and is_table(path) and not lenient:
                row = named_cells(row, (*columns, *responses))
            prompt = parse_prompt(row, columns, responses, number, workload_name(path), lenient)
        yield replace(prompt, origin=f"{path}, line {line}")


def numbered_rows(
    path: Path, columns: tuple[str, ...], most_bytes: float, encoding: str | None
) -> Iterator[tuple[int, str, Any]]:
    """A file's rows, each after its line and the number that is its id if it has no other."""
    last_line = 0
    rows_on_line = 0  # a whole JSON array may be one line
    for line, row in read_rows(path, columns, most_bytes, encoding):
        rows_on_line = rows_on_line + 1 if line == last_line else 1
        last_line = line
        yield line, str(line) if rows_on_line == 1 else f"{line}.{rows_on_line}", row
    if not last_line:
        raise ValueError(f"{path} has no rows.")


def named_cells(row: dict[str, Any], named: tuple[str, ...]) -> dict[str, Any]:
    """Only the `named` cells of a table's row, and its labels.

    An exported table may have any columns, such as the `system` that a ticket is about.
    """
    cells = filled(row)
    if unused := sorted((cells.keys() - named) & {*OTHER_FIELDS}):
        warnings.warn(f"With --field, a table's column {either(unused)} is not used.", stacklevel=2)
    return {name: cell for name, cell in cells.items() if name in (*named, *_LABELS)}


def parse_prompt(
    row: Any,
    columns: tuple[str, ...],
    responses: tuple[str, ...] = (),
    number: str = "",
    workload: str = "",
    lenient: bool = False,
) -> Prompt:
    """The prompt that a row holds in one of `columns`. `number` and `workload` are defaults.

    With `lenient`, a row's settings and whatever else has no place in the prompt are left out.
    Bulk outputs up to version 2 began so, and go on so.
    """
    row = _checked_row(row, columns)
    settings = {key: row[key] for key in SAMPLING_FIELDS if key in row and key not in columns}
    if isinstance(row.get("body"), dict) and row.keys().isdisjoint(set(columns) - {"body"}):
        request = request_fields(row.pop("body"))
        row |= request
        settings |= {key: value for key, value in request.items() if key not in _NOT_SETTINGS}
        if columns == ("body",):
            columns = FIELDS

    prompt_field, conversation = read_conversation(row, columns)
    if not lenient:
        check_nothing_is_left_out(row, columns, prompt_field, conversation)
    response = next((row[name] for name in responses if name in row), None)
    reply = None
    if response is None and is_reply(conversation[-1]):
        last = conversation.pop()
        response = last["content"]
        reply = last if calls_tools(last) else None
    if not any(message["content"].strip() for message in conversation):
        raise EmptyPrompt
    messages = with_other_parts(row, prompt_field, conversation, (*columns, *responses))
    if responses and not (reply or (response and isinstance(response, str))):
        raise ValueError(f"no response: give text in {either(responses)}, or as the last message")

    tools = _tools(row)
    id_field = first_field(row, ID_FIELDS)
    return Prompt(
        id=number if id_field is None else str(row[id_field]),
        workload=str(row.get("workload", workload)),
        messages=messages,
        max_new_tokens=token_limit(row),
        tools=tools,
        response=response if responses else None,
        reply=reply if responses else None,
        prediction=_prediction(row),
        response_format=_response_format(row, lenient),
        settings={} if lenient else settings,
        source=RowSource(
            number=number,
            id_field=id_field,
            budget_field=first_field(row, BUDGET_FIELDS),
            tools_field=first_field(row, TOOL_FIELDS),
            conversation=conversation,
        ),
    )


def _checked_row(row: Any, columns: tuple[str, ...]) -> dict[str, Any]:
    """The row's filled fields, once it is known to be an object of valid text within the limit."""
    if isinstance(row, str) and columns == FIELDS:
        row = {"prompt": row}
    if not isinstance(row, dict):
        raise ValueError(f"expected an object with {either(columns)}, not {row!r:.40}")
    flat = json.dumps(row, ensure_ascii=False, default=lambda _: None)  # a picture does not count
    if len(flat) > MAX_ROW_CHARACTERS:
        raise ValueError(f"a row may have at most {MAX_ROW_CHARACTERS:,} characters")
    if re.search("[\ud800-\udfff]", flat):
        raise ValueError("it holds half of a Unicode surrogate pair")
    return filled(row)


def _tools(row: dict[str, Any]) -> list[Any] | None:
    tools = given_tools(row)
    if isinstance(tools, dict):
        return [tools]
    return tools if isinstance(tools, list) else None


def prediction_texts(value: Any) -> tuple[str, ...]:
    """The texts of a prediction: a text, a list of them, or OpenAI's object of one in parts."""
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
    given = parsed(row.get("response_format"))
    # One that is no JSON object is left for a bulk job to refuse, since only that reads it.
    return None if lenient and not isinstance(given, dict) else given
