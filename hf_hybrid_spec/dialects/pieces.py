"""What a parser gives: stretches of text and of reasoning, and calls as they are written."""

import json
from typing import Any, NamedTuple

TEXT, REASONING = "text", "reasoning"
# A call opens with its name. Its arguments follow in pieces, and then one of the last three kinds.
CALL, ARGUMENTS = "call", "arguments"
WHOLE, CUT, BROKEN = "whole", "cut", "broken"


class Piece(NamedTuple):
    kind: str
    text: str = ""


def text_of(pieces: list[Piece], kind: str) -> str:
    return "".join(piece.text for piece in pieces if piece.kind == kind)


class JsonWriter:
    """Writes JSON piece by piece, in the layout of `json.dumps`."""

    def __init__(self) -> None:
        self.text = ""

    def syntax(self, text: str) -> None:
        self.text += text

    def key(self, key: str, is_first: bool) -> None:
        self.syntax(f"{'' if is_first else ', '}{json.dumps(key, ensure_ascii=False)}: ")

    def characters(self, text: str) -> None:
        """A part of a string, between the quotes that `syntax` writes."""
        self.syntax(json.dumps(text, ensure_ascii=False)[1:-1])

    def string(self, text: str) -> None:
        self.syntax('"')
        self.characters(text)
        self.syntax('"')

    def members(self, values: dict[str, Any]) -> None:
        for index, (key, value) in enumerate(values.items()):
            self.key(key, index == 0)
            if isinstance(value, str):
                self.string(value)
            else:
                self.syntax(json.dumps(value, ensure_ascii=False, allow_nan=False))


class CallWriter(JsonWriter):
    """One call's pieces. Its closing brace comes last of all, so a part of it is never valid JSON.

    The arguments of a custom tool are the raw text of its one string.
    """

    def __init__(self, pieces: list[Piece], name: str, is_custom: bool, streams: bool) -> None:
        """With `streams`, it is sent from its first argument on, and otherwise once it is whole."""
        super().__init__()
        self.name, self.has_begun = name, False
        self._pieces, self._is_custom, self._streams = pieces, is_custom, streams
        self.syntax("{")

    def syntax(self, text: str) -> None:
        if not self._is_custom:
            self._write(text)

    def key(self, key: str, is_first: bool) -> None:
        super().key(key, is_first)
        if self._streams:
            self._begin()

    def characters(self, text: str) -> None:
        if self._is_custom:
            self._write(text)
        else:
            super().characters(text)

    def finish(self) -> None:
        self.syntax("}")
        self._begin()
        self._pieces.append(Piece(WHOLE))

    def _begin(self) -> None:
        if not self.has_begun:
            self.has_begun = True
            self._pieces.append(Piece(CALL, self.name))
            self._write(self.text)

    def _write(self, text: str) -> None:
        if not self.has_begun:
            self.text += text
        elif text and self._pieces and self._pieces[-1].kind == ARGUMENTS:
            self._pieces[-1] = Piece(ARGUMENTS, self._pieces[-1].text + text)
        elif text:
            self._pieces.append(Piece(ARGUMENTS, text))
