"""The tools that an answer may call, and what their schemas say of an argument."""

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
CUSTOM_ARGUMENT = "input"  # a model sees a custom tool as a function of this one string
_MAX_ALTERNATIVES = 256
_TYPE_NAMES: dict[type, str] = {
    **{str: "string", bool: "boolean", int: "integer", float: "number"},
    **{list: "array", dict: "object", type(None): "null"},
}


@dataclass(frozen=True)
class Tools:
    functions: list[dict[str, Any]] = field(default_factory=list)  # as OpenAI describes them
    required: bool = False  # whether the answer must call one
    allowed: list[str] | None = None  # the names that may be called, if not all
    parallel: bool = True  # whether it may make several calls
    # The functions that stand for custom tools, each with any Lark grammar for its text.
    custom: dict[str, str | None] = field(default_factory=dict)

    @property
    def need_grammar(self) -> bool:
        return any(map(self.is_held, self.functions))

    @property
    def for_template(self) -> list[dict[str, Any]] | None:
        return [{"type": "function", "function": function} for function in self.functions] or None

    def is_held(self, function: dict[str, Any]) -> bool:
        """Whether a call of this function must have arguments that fit."""
        is_chosen = self.required or self.allowed is not None
        return is_chosen or bool(function.get("strict") or self.custom.get(function["name"]))

    def parameters(self, name: str) -> Schema:
        named = (function for function in self.functions if function["name"] == name)
        return next(named, {}).get("parameters") or {}


def type_name(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Schemas of one type each, of which a value must fit any. One without a type takes anything.

    References, unions and lists of values are resolved. A constant has its `const`.
    """
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(_MAX_ALTERNATIVES):  # references may go round in a circle
        if not waiting:
            return found
        part = waiting.pop(0)
        if not isinstance(part, dict):
            found += [] if part is False else [{}]
        elif (parts := _unfolded(part, root)) is not None:
            waiting += parts
        elif "const" in part or isinstance(part.get("enum"), list):
            values = [part["const"]] if "const" in part else part["enum"]
            found += [{"type": type_name(value), "const": value} for value in values]
        else:
            found.append(part)
    return [*found, *([{"unresolved": True}] if waiting else [])]


def _unfolded(schema: Schema, root: Schema) -> list[Any] | None:
    """The schemas that one with a reference or a union stands for. None if it has neither."""

    def beside(keyword: str, parts: list[Any]) -> list[Any]:
        rest = {key: value for key, value in schema.items() if key != keyword}
        return [rest | part if isinstance(part, dict) else part for part in parts]

    if isinstance(schema.get("$ref"), str):
        return beside("$ref", [_referred(schema["$ref"], root)])
    for keyword in "anyOf", "oneOf", "allOf":
        parts = schema.get(keyword)
        if isinstance(parts, list) and (keyword != "allOf" or len(parts) == 1):
            return beside(keyword, parts)
    if isinstance(schema.get("type"), list) and not schema.keys() & {"enum", "const"}:
        return beside("type", [{"type": name} for name in schema["type"]])
    return None


def _referred(reference: str, root: Schema) -> Any:
    home, *steps = reference.split("/")
    target: Any = root if home == "#" else None
    for step in steps:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return {"unresolved": True} if target is None else target


def properties_of(schema: Schema, root: Schema) -> dict[str, Any]:
    """Those of all the objects that `schema` allows."""
    listed = (part.get("properties") for part in alternatives(schema, root))
    return {key: value for part in listed if isinstance(part, dict) for key, value in part.items()}
