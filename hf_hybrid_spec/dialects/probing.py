"""Rendering known replies with a chat template, and taking the results apart at their tags."""

import re
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from typing import Any

from hf_hybrid_spec.data.messages import Message
from hf_hybrid_spec.dialects.marks import AddedTokens

# From turns, tools, and whether to open a reply. A template is a program, and may raise anything.
Render = Callable[[list[Message], Any, bool], str]
ANSWER = "Zqanswer"
_QUESTION = "Zqquestion"
_TAGS = r"<[^<>\n]{1,60}>|\[/?[A-Z_ ]{2,40}\]"


class Probe:
    def __init__(self, render: Render, added: AddedTokens) -> None:
        self._render, self.added = render, added
        self._atoms = re.compile(f"{added.pattern.pattern}|{_TAGS}|.", re.DOTALL)

    def prompt(self, tools: Any = None) -> str:
        """That of a short question. It is empty if the template refuses."""
        with suppress(Exception):
            return self._render([{"role": "user", "content": _QUESTION}], tools, True)
        return ""

    def header(self, tools: Any = None) -> str:
        """What the prompt has after the question."""
        return self.prompt(tools).rpartition(_QUESTION)[2]

    def reply(self, message: Message, tools: Any = None) -> str:
        """What the model would write for this message. It is empty if the template refuses."""
        turns = [{"role": "user", "content": _QUESTION}, {"role": "assistant", **message}]
        try:
            whole = self._render(turns, tools, False).rpartition(_QUESTION)[2]
        except Exception:
            return ""
        header = self.header(tools)
        reply = whole[len(self.common_start(header, whole)) :]
        if header.strip() and reply.endswith(header):  # it opens another reply, asked or not
            return reply.removesuffix(header) + self.first_tag(header)
        return reply

    def atoms(self, text: str) -> list[str]:
        """Its tags and added tokens, and the single characters between them."""
        return self._atoms.findall(text)

    def common_start(self, first: str, second: str) -> str:
        return "".join(_shared(self.atoms(first), self.atoms(second)))

    def common_end(self, first: str, second: str) -> str:
        return "".join(_shared(self.atoms(first)[::-1], self.atoms(second)[::-1])[::-1])

    def first_tag(self, text: str) -> str:
        """The text up to the end of its first tag, or nothing if it has none."""
        atoms = self.atoms(text)
        ends = (index + 1 for index, atom in enumerate(atoms) if len(atom) > 1)
        return "".join(atoms[: next(ends, 0)])

    def from_last_tag(self, text: str) -> str:
        atoms = self.atoms(text)
        starts = [index for index, atom in enumerate(atoms) if len(atom) > 1]
        return "".join(atoms[starts[-1] :]) if starts else ""

    def without_end(self, text: str) -> tuple[str, str]:
        """The text before the special token that it ends with, and that token, if it does."""
        *before, last = self.atoms(text.rstrip()) or [""]
        return ("".join(before), last) if self.added.is_special(last) else (text, "")


def between(text: str, first: str, second: str) -> str:
    """It raises a `ValueError` unless both are there, in this order."""
    start = text.index(first) + len(first)
    return text[start : text.index(second, start)]


def _shared(first: list[str], second: list[str]) -> list[str]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return [atom for atom, _ in pairs]
