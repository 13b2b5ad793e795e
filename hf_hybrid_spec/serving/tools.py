"""Tools in a general form that any model can be shown, and grammars for calls in that form.

The form is that of Hermes, which Qwen and SmolLM3 also use: a JSON object between two tags.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hf_hybrid_spec.data.messages import Message, parsed
from hf_hybrid_spec.hf.constraint import Unenforceable, json_rule
from hf_hybrid_spec.hf.errors import RequestError, blaming
from hf_hybrid_spec.serving import limits

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_INSTRUCTION = f"""You can call these tools:
%s

To call a tool, write this, with nothing after it but other calls:
{OPEN}
{{"name": <the tool's name>, "arguments": <a JSON object>}}
{CLOSE}"""


@dataclass(frozen=True)
class Tools:
    functions: list[dict[str, Any]] = field(default_factory=list)  # as OpenAI describes them
    required: bool = False  # whether the answer must call one
    allowed: list[str] | None = None  # the names that may be called, if not all
    parallel: bool = True  # whether it may make several calls

    @classmethod
    def chosen(
        cls, functions: list[Any], mode: str, allowed: list[str] | None, parallel: bool
    ) -> "Tools":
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
        is_off = mode == "none" or allowed == []
        return cls() if is_off else cls(functions, mode == "required", allowed, parallel)

    @property
    def need_grammar(self) -> bool:
        is_strict = any(function.get("strict") for function in self.functions)
        return self.required or self.allowed is not None or is_strict

    @property
    def for_template(self) -> list[dict[str, Any]] | None:
        return [{"type": "function", "function": function} for function in self.functions] or None


def openai_tools(tools: list[Any] | None, choice: Any, parallel: bool) -> Tools:
    """Read the tools from the fields of chat completions, or the flatter ones of responses.

    Tools that OpenAI runs itself, such as its web search, are passed over.
    """
    with blaming("tools"):
        flat = [member for tool in tools or () for member in tool.get("tools", [tool])]
        if any(tool.get("type") == "custom" for tool in flat):
            raise ValueError('those of type "custom" are not supported; describe it as a function')
        functions = [_function(tool) for tool in flat if tool.get("type", "function") == "function"]
    with blaming("tool_choice"):
        if isinstance(choice, str):
            return Tools.chosen(functions, choice, None, parallel)
        if choice["type"] == "function":
            return Tools.chosen(functions, "required", [_function(choice)["name"]], parallel=False)
        if choice["type"] != "allowed_tools":
            raise ValueError(f"the type {choice['type']!r:.40} is not supported")
        choice = choice.get("allowed_tools", choice)
        names = [_function(tool)["name"] for tool in choice["tools"] if tool["type"] == "function"]
        return Tools.chosen(functions, choice["mode"], names, parallel)


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    """A copy of a tool's function, whose fields are either nested in it or beside its type."""
    if nested := tool.get("function"):
        return {**nested}
    return {name: value for name, value in tool.items() if name != "type"}


def in_general_form(messages: list[Message], tools: Tools) -> list[Message]:
    """The conversation with its tools, calls and results as text in the usual three roles."""
    turns = list[Message]()
    for message in messages:
        turn = dict(message)
        calls = map(_spelled, turn.pop("tool_calls", None) or ())
        turn["content"] = "\n".join(filter(None, [turn["content"], *calls]))
        if turn["role"] in ("tool", "function"):
            result = f"<tool_response>\n{turn['content']}\n</tool_response>"
            turn = {"role": "user", "content": result}
        turns.append(turn)
    if tools.functions:
        listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in tools.functions)
        place = 1 if turns[0]["role"] in ("system", "developer") else 0
        turns.insert(place, {"role": "system", "content": _INSTRUCTION % listed})
    return turns


def _spelled(call: dict[str, Any]) -> str:
    function = call["function"]
    fields = {"name": function["name"], "arguments": parsed(function.get("arguments") or "{}")}
    return f"{OPEN}\n{json.dumps(fields, ensure_ascii=False)}\n{CLOSE}"


def grammar_for(
    tools: Tools,
    answer_rule: str | None,
    reasoning: tuple[str, str] | None,
    special: Callable[[str], int | None],
) -> str:
    """A Lark grammar for reasoning, followed by calls or an answer.

    The answer is free text if there is no `answer_rule`.
    `reasoning` has the tags around it; the first is empty if the prompt has opened it already.
    `special` gives a tag's token, if that is a special one, which no text matches.
    """
    rules = ["TEXT: /(?s:.*)/", "SPACE: /[ \\n]{1,2}/"]

    def tag(text: str) -> str:
        return json.dumps(text) if (token := special(text)) is None else f"<[{token}]>"

    def text_until(name: str, end: str) -> None:
        lazy = "[lazy]" if special(end) is None else ""
        rules.append(f"{name}{lazy}: TEXT {tag(end)}")

    answers = [] if tools.required else [answer_rule or "TEXT"]
    offered = tools.functions
    if tools.allowed:
        offered = [function for function in offered if function["name"] in tools.allowed]
    if offered:
        rules.append(f"call: {' | '.join(map(_call_rule, offered))}")
        rest = f'"\\n" call "\\n" {tag(CLOSE)}'
        if answers == ["TEXT"]:
            text_until("opening", OPEN)
        else:
            rules.append(f"opening: {tag(OPEN)}")
        calls = f"opening {rest}"
        if tools.parallel:
            calls += f' ("\\n" {tag(OPEN)} {rest})*'
        answers.append(calls)
    rules.append(f"answer: {' | '.join(answers)}")
    if reasoning is None:
        return "\n".join(["start: answer", *rules])
    text_until("thought", reasoning[1])
    first = f"({tag(reasoning[0])} thought SPACE?)?" if reasoning[0] else "thought SPACE?"
    return "\n".join([f"start: {first} answer", *rules])


def _call_rule(function: dict[str, Any]) -> str:
    """The grammar's rule for a call of `function`.

    A function that is not strict, and whose schema cannot be compiled, takes any object.
    One whose schema is past a limit is refused.
    """
    schema = function.get("parameters") or {"properties": {}, "additionalProperties": False}
    schema = {"type": "object"} | schema
    is_strict = bool(function.get("strict"))
    try:
        arguments = json_rule(schema, is_strict)
    except ValueError as error:
        if is_strict or not isinstance(error, Unenforceable):
            raise RequestError("tools", f"in {function['name']!r:.80}, {error}") from None
        arguments = json_rule({"type": "object"})
    opening = f'{{"name": {json.dumps(function["name"])}, "arguments": '
    return f'{json.dumps(opening)} {arguments} "}}"'
