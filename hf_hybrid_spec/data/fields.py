"""The fields that a row of a prompt file may have, and the reading of their values."""

import json
import re
import warnings
from collections.abc import Iterable
from typing import Any

from hf_hybrid_spec.data.messages import parsed
from hf_hybrid_spec.data.tables import column_name

# Where a row has several fields of one kind, the first that is listed here counts.
LIST_FIELDS = ("messages", "conversations", "turns")
FIELDS = (*LIST_FIELDS, "prompt", "text", "instruction")  # those that may hold the prompt
RESPONSE_FIELDS = ("response", "completion", "output", "answer")
ID_FIELDS = ("id", "question_id", "custom_id", "task_id")
BUDGET_FIELDS = ("max_new_tokens", "max_completion_tokens", "max_output_tokens", "max_tokens")
TOOL_FIELDS = ("tools", "functions")

INPUT_FIELDS = ("input", "context")  # what an instruction is about
SYSTEM_FIELDS = ("system", "system_prompt")
SAMPLING_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
OTHER_FIELDS = (
    *("body", "history", "instances", "prediction", "response_format"),
    *(*TOOL_FIELDS, *SYSTEM_FIELDS, *INPUT_FIELDS, *BUDGET_FIELDS, *SAMPLING_FIELDS),
)


def filled(row: dict[str, Any]) -> dict[str, Any]:
    """The fields that are not empty, under names that `column_name` has normalized."""
    return {column_name(key): value for key, value in row.items() if value not in (None, "", [])}


def first_field(row: dict[str, Any], names: Iterable[str]) -> str | None:
    """The first of `names` that the row has."""
    return next((name for name in names if name in row), None)


def request_fields(body: dict[str, Any]) -> dict[str, Any]:
    """The body of a request in an OpenAI batch file, as the fields of a row."""
    names = {"input": "prompt", "instructions": "system"}  # those of the Responses API
    row = {names.get(key, key): value for key, value in filled(body).items()}
    if isinstance(row.get("text"), dict):
        row["response_format"] = row.pop("text").get("format")
    return row


def unpacked(value: Any) -> Any:
    """Parse a list that is given as JSON text, as in a table's cell. Other values are kept."""
    return json.loads(value) if isinstance(value, str) and value.lstrip().startswith("[") else value


def given_tools(row: dict[str, Any]) -> Any:
    """What the row gives as its tools, parsed if it is JSON text. It may be of any type."""
    name = first_field(row, TOOL_FIELDS)
    return None if name is None else parsed(unpacked(row[name]))


def token_limit(row: dict[str, Any]) -> int | None:
    """The most new tokens that the row allows, or None if it sets no limit."""
    name = first_field(row, BUDGET_FIELDS)
    if name is None:
        return None
    value = row[name]
    # A spreadsheet may write 64 as 64.0 or 64,00. Three zeros could be thousands, and are refused.
    if whole := re.fullmatch(r"0*([1-9]\d{0,8})([.,]00?)?", str(value).strip()):
        return int(whole[1])
    if name == "max_new_tokens":
        raise ValueError(f'"{name}" must be a positive integer, not {value!r}')
    # Other tools give such a column other uses, and have these ways to say "no limit".
    if str(value).lower() not in ("0", "-1", "nan", "inf"):
        warnings.warn(f'"{name}" is no limit here, as it is not a positive integer.', stacklevel=2)
    return None


def either(names: Iterable[str]) -> str:
    return " or ".join(f'"{name}"' for name in names)
