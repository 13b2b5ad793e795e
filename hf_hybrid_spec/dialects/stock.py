"""Transformers' parser, for a checkpoint whose `response_template` alone tells its form."""

import json
from typing import Any

from hf_hybrid_spec.data.messages import parsed
from hf_hybrid_spec.dialects.forms import Reasoning
from hf_hybrid_spec.dialects.marks import Marks
from hf_hybrid_spec.dialects.pieces import REASONING, TEXT, CallWriter, Piece
from hf_hybrid_spec.dialects.tools import Tools

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def markers_in(response_template: Any) -> str:
    """A text with all of its markers, some of which are in patterns."""
    return json.dumps(response_template, ensure_ascii=False).replace("\\", "")


def reasoning_in(response_template: Any) -> Reasoning | None:
    for name, region in response_template.get("fields", {}).items():
        opening, closing = region.get("open"), region.get("close")
        if name in REASONING_FIELDS and isinstance(opening, str) and isinstance(closing, str):
            return Reasoning(opening, closing, field=name)
    return None


class StockParser:
    """It gives what a `Parser` does, but each call only once it is whole."""

    held = ""
    is_in_call = False

    def __init__(self, tokenizer: Any, marks: Marks, prompt: str, tools: Tools) -> None:
        self._parser = tokenizer.get_response_parser(
            tokenizer.response_template, prefix=prompt, tools=tools.for_template
        )
        self._marks, self._tools = marks, tools
        self._unparsed = ""
        self._has_text = False  # the first may begin with space that belongs to the prompt

    def feed(self, text: str) -> list[Piece]:
        self._unparsed += self._marks.spelled(text)
        return self._parsed(lambda: self._parser.feed(self._marks.spelled(text)), has_ended=True)

    def close(self, is_whole: bool) -> list[Piece]:
        return self._parsed(lambda: self._parser.finalize()[1], has_ended=is_whole)

    def _parsed(self, events_of: Any, has_ended: bool) -> list[Piece]:
        """After what cannot be parsed, the rest is text."""
        pieces: list[Piece] = []
        if self._parser is not None:
            try:
                for event in events_of():
                    self._add(event, pieces, has_ended)
                return pieces
            except (ValueError, LookupError, TypeError, AttributeError):
                self._parser = None
        unparsed, self._unparsed = self._unparsed, ""
        return [*pieces, Piece(TEXT, unparsed)]

    def _add(self, event: dict[str, Any], pieces: list[Piece], has_ended: bool) -> None:
        if event["field"] != "tool_calls":
            kind = REASONING if event["field"] in REASONING_FIELDS else TEXT
            text = event.get("text", "")
            if kind == TEXT and not self._has_text:
                text = text.lstrip()
            if text:
                self._unparsed = self._unparsed.partition(text)[2]
                self._has_text |= kind == TEXT
                pieces.append(Piece(kind, text))
        elif event["type"] == "region_close":
            if not (self._tools.functions and has_ended):
                raise ValueError("no tool was offered, or the call was cut short")
            calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
            for call in calls:
                self._add_call(call.get("function", call), pieces)
            self._unparsed = ""

    def _add_call(self, function: Any, pieces: list[Piece]) -> None:
        name = function["name"]
        arguments = parsed(function.get("arguments", function.get("parameters")) or {})
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            raise ValueError("this is no call")
        writer = CallWriter(pieces, name, name in self._tools.custom, streams=False)
        writer.members(arguments)
        writer.finish()
