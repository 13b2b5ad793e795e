"""Reading a request's tools, and its choice among them."""

from typing import Any

from hf_hybrid_spec.dialects.tools import CUSTOM_ARGUMENT, Tools
from hf_hybrid_spec.hf.constraint import lark_rule, regex_rule
from hf_hybrid_spec.hf.errors import RequestError, blaming
from hf_hybrid_spec.serving import limits

_OURS_TO_CALL = ("function", "custom")  # OpenAI runs the other types itself


def chosen_tools(
    functions: list[Any],
    mode: str,
    allowed: list[str] | None,
    parallel: bool,
    custom: dict[str, str | None] | None = None,
) -> Tools:
    """Check a request's functions and its choice. `mode` is "none", "auto" or "required"."""
    if len(functions) > limits.TOOLS:
        raise RequestError("tools", f"there may be at most {limits.TOOLS:,}")
    if not all(
        isinstance(function.get("name"), str) and function["name"] for function in functions
    ):
        raise RequestError("tools", "each function needs a name")
    if not all(isinstance(function.get("parameters") or {}, dict) for function in functions):
        raise RequestError("tools", "a function's parameters must be a JSON schema")
    if mode not in ("none", "auto", "required"):
        raise RequestError("tool_choice", f"{mode!r:.40} is not supported")
    if unknown := set(allowed or ()) - {function["name"] for function in functions}:
        raise RequestError("tool_choice", f"`tools` has no function {min(unknown)!r:.80}")
    if mode == "required" and (not functions or allowed == []):
        raise RequestError("tool_choice", "a call is required, but there is no function")
    if mode == "none" or allowed == []:
        return Tools()
    return Tools(functions, mode == "required", allowed, parallel, custom or {})


def openai_tools(tools: list[Any] | None, choice: Any, parallel: bool) -> Tools:
    """Read the tools from the fields of chat completions, or the flatter ones of responses."""
    functions, custom = [], {}
    with blaming("tools"):
        for tool in (member for given in tools or () for member in given.get("tools", [given])):
            if tool.get("type") == "custom":
                function, grammar = _as_function(_named_fields(tool))
                functions.append(function)
                custom[function["name"]] = grammar
            elif tool.get("type", "function") == "function":
                functions.append(_named_fields(tool))
    with blaming("tool_choice"):
        if isinstance(choice, str):
            return chosen_tools(functions, choice, None, parallel, custom)
        if choice["type"] in _OURS_TO_CALL:
            return chosen_tools(
                functions, "required", [_named_fields(choice)["name"]], False, custom
            )
        if choice["type"] != "allowed_tools":
            raise ValueError(f"the type {choice['type']!r:.40} is not supported")
        choice = choice.get("allowed_tools", choice)
        names = [
            _named_fields(tool)["name"] for tool in choice["tools"] if tool["type"] in _OURS_TO_CALL
        ]
        return chosen_tools(functions, choice["mode"], names, parallel, custom)


def custom_call(id: Any, name: str, text: str) -> dict[str, Any]:
    """An earlier call of a custom tool, as the model is shown it."""
    function = {"name": name, "arguments": {CUSTOM_ARGUMENT: text}}
    return {"id": id, "type": "function", "function": function}


def _named_fields(tool: dict[str, Any]) -> dict[str, Any]:
    """A copy of a tool's fields, which are either nested under its type or beside that."""
    if nested := tool.get(tool.get("type", "function")):
        return {**nested}
    return {name: value for name, value in tool.items() if name != "type"}


def _as_function(custom: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    """A custom tool as a function of one string, and any Lark grammar for that."""
    description, grammar = "The tool's raw input.", None
    format = custom.get("format") or {}
    if format.get("type", "text") != "text":
        given = format.get("grammar", format)
        syntax, definition = given["syntax"], given["definition"]
        if syntax not in ("lark", "regex"):
            raise ValueError(f'a grammar\'s syntax must be "lark" or "regex", not {syntax!r:.40}')
        if len(definition) > limits.GRAMMAR_CHARACTERS:
            raise ValueError(f"a grammar may have at most {limits.GRAMMAR_CHARACTERS:,} characters")
        grammar = definition if syntax == "lark" else f"start: {regex_rule(definition)}"
        lark_rule(grammar)
        description += f" It follows this {syntax} grammar:\n{definition}"
    properties = {CUSTOM_ARGUMENT: {"type": "string", "description": description}}
    parameters = {"type": "object", "properties": properties, "required": [CUSTOM_ARGUMENT]}
    named = {"name": custom["name"], "description": custom.get("description") or ""}
    return named | {"parameters": parameters | {"additionalProperties": False}}, grammar
