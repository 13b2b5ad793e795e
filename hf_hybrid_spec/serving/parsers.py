"""Telling a model's reasoning, its text and its tool calls apart, as they are written."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from hf_hybrid_spec.data.messages import parsed
from hf_hybrid_spec.hf.text import overlap
from hf_hybrid_spec.serving.tools import CLOSE, OPEN

TEXT, REASONING, CALL = "text", "reasoning", "call"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # of a response template


class Piece(NamedTuple):
    kind: str
    text: str  # of a call, all its arguments as JSON
    name: str = ""  # of a call's function


def _call(function: Any) -> Piece:
    arguments = parsed(function.get("arguments", function.get("parameters")) or {})
    if not (isinstance(function["name"], str) and isinstance(arguments, dict)):
        raise ValueError("this is no call")
    return Piece(CALL, json.dumps(arguments, ensure_ascii=False, allow_nan=False), function["name"])


class TagParser:
    """Parses reasoning between two tags, and calls in the general form. Broken calls stay text."""

    def __init__(self, reasoning: tuple[str, str] | None = None, has_tools: bool = False) -> None:
        """`reasoning` is as in `grammar_for`."""
        self._opening, self._closing = reasoning or ("", "")
        self._call_opening = OPEN if has_tools else ""
        self._held = ""
        self._kind = TEXT if reasoning is None else None  # None: reasoning may yet begin
        tags = list(reasoning or ())
        if has_tools:
            tags += [OPEN, CLOSE]
        self.tags = " ".join(tags)

    def feed(self, text: str, is_last: bool) -> Iterator[Piece]:
        self._held += text
        if self._kind is None:
            self._find_first_kind(is_last)
        while self._kind is not None and self._held:
            marker = self._closing if self._kind == REASONING else self._call_opening
            if not marker or marker not in self._held:
                kept = overlap(self._held, marker) if marker and not is_last else 0
                yield Piece(self._kind, self._take(len(self._held) - kept))
                return
            yield Piece(self._kind, self._take(self._held.index(marker)))
            if self._kind == REASONING:
                self._kind = TEXT
                self._held = self._held.removeprefix(marker)
            elif call := self._take_call(is_last):
                yield call
            elif is_last:
                yield Piece(TEXT, self._take(len(OPEN)))
            else:
                return

    def _find_first_kind(self, is_last: bool) -> None:
        """Settle whether the answer opens with reasoning, if the text so far shows that."""
        begun = self._held.lstrip()
        if begun.startswith(self._opening):
            self._kind = REASONING
            self._held = begun.removeprefix(self._opening)
        elif is_last or not self._opening.startswith(begun):
            self._kind = TEXT

    def _take(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        return text

    def _take_call(self, is_last: bool) -> Piece | None:
        """Take the call that the held text opens with, if it is whole and valid.

        The JSON says where it ends, since an argument may hold the closing tag.
        """
        if is_last or CLOSE in self._held:
            with suppress(ValueError, LookupError, AttributeError, RecursionError):
                body = self._held.removeprefix(OPEN).lstrip()
                function, end = json.JSONDecoder(strict=False).raw_decode(body)
                rest = body[end:].lstrip()
                if rest.startswith(CLOSE) or (is_last and not rest):
                    call = _call(function)
                    self._held = rest.removeprefix(CLOSE)
                    return call
        return None


class TemplateParser:
    """Transformers' parser, for a model that has a form of its own."""

    def __init__(self, tokenizer: Any, template: Any, prompt: str, tools: Any) -> None:
        self._parser = tokenizer.get_response_parser(template, prefix=prompt, tools=tools)
        self._has_tools = bool(tools)
        self._unparsed = ""
        self.tags = json.dumps(template, ensure_ascii=False).replace("\\", "")

    def feed(self, text: str, is_last: bool) -> Iterator[Piece]:
        """The pieces that `text` completes. After what cannot be parsed, the rest is text."""
        self._unparsed += text
        if self._parser is not None:
            try:
                events = self._parser.feed(text)
                if is_last:
                    _, last_events = self._parser.finalize()
                    events = events + last_events
                yield from [piece for event in events for piece in self._pieces(event)]
                return
            except (ValueError, LookupError, TypeError, AttributeError):
                self._parser = None
        yield Piece(TEXT, self._unparsed)
        self._unparsed = ""

    def _pieces(self, event: dict[str, Any]) -> Iterator[Piece]:
        if event["field"] != "tool_calls":
            if text := event.get("text"):
                self._unparsed = self._unparsed.partition(text)[2]
                yield Piece(REASONING if event["field"] in REASONING_FIELDS else TEXT, text)
        elif event["type"] == "region_close":
            calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
            if not self._has_tools:
                raise ValueError("no tool was offered")
            yield from [_call(call.get("function", call)) for call in calls]
            self._unparsed = ""
