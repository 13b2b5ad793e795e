"""The description of a dialect. All its texts are as the chat template writes them.

A parser passes over any white space in them, but for the layout around a raw value.
"""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from typing import Any

ANY = "\x00"  # stands in a text for a call's id or number
NAME = "\x01"  # and this for the tool's name, where a call repeats it


@dataclass(frozen=True)
class Bracketed:
    """Arguments as JSON, or in a notation that differs from it only in its punctuation."""

    opening: str = "{"
    assign: str = ":"
    closing: str = "}"
    quote: str | None = None  # around raw strings; None if they are quoted and escaped as in JSON


@dataclass(frozen=True)
class Wrapped:
    """A JSON object that holds both the name and the arguments."""

    before_name: str = '{"name": "'
    after_name: str = '", "arguments": '


@dataclass(frozen=True)
class Tagged:
    """Each argument between tags, where strings are raw and only the schema tells the types."""

    before_string: str  # after the key
    before_other: str  # likewise, for any other type
    after_value: str  # a single tag, with any layout before it
    before_next_key: str
    without_arguments: str  # from the name to the call's end


JSON, PYTHON = Bracketed(), Bracketed("(", "=", ")")


@dataclass(frozen=True)
class CallForm:
    opening: str  # up to the first call's name, or to the object that wraps it
    before_arguments: str  # from the name on; if they are tagged, up to the first key
    notation: Bracketed | Wrapped | Tagged
    after_arguments: str  # after which the call is whole
    between: str | None  # from there to the next call's name; None if a turn has only one call
    closing: str = ""  # after the last call
    after_text: str | None = None  # takes the place of `opening` there, if it is another


@dataclass(frozen=True)
class Reasoning:
    opening: str
    closing: str
    after: str = ""  # leads to where an answer without reasoning would begin
    field: str = "reasoning_content"  # of a message, in which the template takes it


GENERAL = CallForm("<tool_call>\n", "", Wrapped(), "\n</tool_call>", "\n<tool_call>\n")


@dataclass(frozen=True)
class Dialect:
    reasoning: Reasoning | None = None
    text_openings: tuple[str, ...] = ()  # a grammar asks for the first of these, and of the calls
    text_closing: str = ""
    calls: tuple[CallForm, ...] = ()
    ends: tuple[str, ...] = ()  # the tokens that end a turn
    shows_calls: bool = True  # whether the template writes those of earlier turns
    shows_tools: bool = True
    lack: str = ""  # why it has no `calls`

    @property
    def text_opening(self) -> str:
        return self.text_openings[0] if self.text_openings else ""

    def with_general_calls(self) -> "Dialect":
        """With calls in the form of Hermes, which any model can be shown. They lie in its text."""
        opening, closing = self.text_opening + GENERAL.opening, self.text_closing
        form = replace(GENERAL, opening=opening, closing=closing, after_text=GENERAL.opening)
        return replace(self, calls=(form,), shows_calls=False, shows_tools=False)

    def markers(self) -> tuple[str, ...]:
        """All the texts that give a turn its structure."""
        reasoning = self.reasoning and astuple(self.reasoning)
        calls = tuple(map(astuple, self.calls))
        return tuple(_texts((reasoning, self.text_openings, self.text_closing, calls)))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for part in value:
            yield from _texts(part)


def squeezed(text: str) -> str:
    return "".join(text.split())
