"""The prompt reader that all commands share."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from hf_hybrid_spec.training.files import at_line, workload_name
from hf_hybrid_spec.training.rows import column_name, read_rows

MAX_BYTES = 256 * 2**20  # in a file whose prompts are all held at once
MAX_CHARACTERS = 2_000_000  # in a row: more than most contexts hold, and slow to tokenize
DEFAULT_BUDGET = 256
FIELDS = ("messages", "conversations", "turns", "prompt", "text")
RESPONSE_FIELDS = ("response", "completion", "output", "answer")
_LISTS = FIELDS[:3]
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant"}

Message = dict[str, Any]


@dataclass(frozen=True)
class Prompt:
    id: str
    workload: str
    messages: list[Message]
    max_new_tokens: int | None = None
    tools: list[Any] | None = None
    response: str | None = None  # read only from logs
    origin: str = field(default="The prompt", repr=False, compare=False)  # for error messages

    @classmethod
    def from_text(cls, text: str) -> "Prompt":
        return cls("1", "prompt", [{"role": "user", "content": text}])

    def encode(self, tokenizer: Any) -> list[int]:
        """Token ids, through the chat template if the tokenizer has one."""
        if tokenizer.chat_template is None:
            text = "\n".join(message["content"] for message in self.messages)
            return list(tokenizer(text, verbose=False)["input_ids"])
        try:
            text = tokenizer.apply_chat_template(
                self.messages, tools=self.tools, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"{self.origin}: the chat template refuses it ({error}).") from None
        return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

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
    if len(flat := json.dumps(row, ensure_ascii=False)) > MAX_CHARACTERS:
        raise ValueError(f"a row may have at most {MAX_CHARACTERS:,} characters")
    if re.search("[\ud800-\udfff]", flat):
        raise ValueError("it holds half of a Unicode surrogate pair")
    row = {column_name(key): value for key, value in row.items() if value not in (None, "", [])}
    name = next((name for name in columns if name in row), None)
    if name is None:
        raise ValueError(f"no prompt in {_either(columns)}; --field names another field")
    messages = _messages(name, row[name])
    if isinstance(row.get("system"), str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": row["system"]})
    response = next((row[name] for name in responses if name in row), None)
    if response is None and messages[-1]["role"] == "assistant":
        response = messages.pop()["content"]
    if not any(message["content"].strip() for message in messages):
        raise ValueError("the prompt is empty")
    if responses and not (response and isinstance(response, str)):
        raise ValueError(f"no response: give text in {_either(responses)}, or as the last message")
    tools = _unpacked(row.get("tools"))
    return Prompt(
        id=str(row.get("id", row.get("question_id", number))),
        workload=str(row.get("workload", workload)),
        messages=messages,
        max_new_tokens=_budget(row.get("max_new_tokens")),
        tools=tools if isinstance(tools, list) else None,
        response=response if responses else None,
    )


def _either(names: Iterable[str]) -> str:
    return " or ".join(f'"{name}"' for name in names)


def _unpacked(value: Any) -> Any:
    """A table's cell holds a list as JSON text."""
    return json.loads(value) if isinstance(value, str) and value.startswith("[") else value


def _messages(name: str, value: Any) -> list[Message]:
    value = _unpacked(value) if name in _LISTS else value
    if isinstance(value, list) and value:
        if all(isinstance(item, dict) for item in value):
            return [_message(item) for item in value]
        if name == "turns":  # the later turns follow answers that the file does not hold
            value = value[0]
    if not isinstance(value, str):
        raise ValueError(f'"{name}" must be text or a list of messages, not {value!r:.40}')
    return Prompt.from_text(value).messages


def _message(item: Message) -> Message:
    """From OpenAI's form or ShareGPT's. Other keys, such as `tool_calls`, go to the template."""
    role, content = item.get("role", item.get("from")), item.get("content", item.get("value"))
    if content is None and "tool_calls" in item:
        content = ""
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else None for part in content]
        content = "\n".join(map(str, parts)) if all(isinstance(p, str) for p in parts) else None
    if not (isinstance(role, str) and isinstance(content, str)):
        raise ValueError(f'a message needs a "role", and a "content" that is text: {item!r:.60}')
    others = {key: value for key, value in item.items() if key not in ("from", "value")}
    role = role.strip().lower()
    return others | {"role": _ROLES.get(role, role), "content": content}


def _budget(value: Any) -> int | None:
    if value is None:
        return None
    # A spreadsheet may write 64 as 64.0 or 64,00. Three zeros could be thousands, and are refused.
    whole = re.fullmatch(r"0*([1-9]\d{0,8})([.,]00?)?", str(value).strip())
    if whole is None:
        raise ValueError(f'"max_new_tokens" must be a positive integer, not {value!r}')
    return int(whole[1])
