"""A place in a text that is still being written.

Parsers are generators that yield when they must wait for more. So each reads from top to bottom,
and its result cannot depend on the pieces in which the text comes.
"""

import functools
import re
from collections.abc import Generator
from typing import TypeVar

from hf_hybrid_spec.dialects.forms import ANY, NAME
from hf_hybrid_spec.dialects.marks import Marks

_T = TypeVar("_T")
Waiting = Generator[None, None, _T]
_LONGEST_GAP = 160  # that `ANY` or `NAME` stands for


class Malformed(Exception):
    """What was taken for a call is none."""


class Cursor:
    def __init__(self, marks: Marks, text: str = "", is_closed: bool = False) -> None:
        self.marks, self.text, self.place = marks, text, 0
        self.is_closed = is_closed  # whether no more will come
        self.is_whole = is_closed  # and whether that is because the model ended its turn

    def peek(self) -> Waiting[str]:
        """The next character, which is empty at the end."""
        while self.place == len(self.text) and not self.is_closed:
            yield
        return self.text[self.place : self.place + 1]

    def next(self) -> Waiting[str]:
        character = yield from self.peek()
        if not character:
            raise Malformed
        self.place += 1
        return character

    def skip_space(self) -> Waiting[str]:
        """Move on to the next character that is no white space, and return it."""
        while (character := (yield from self.peek())).isspace():
            self.place += 1
        return character

    def skip_layout(self, layout: str) -> Waiting[None]:
        """Move past as much of this white space as is there."""
        for wanted in layout:
            if (yield from self.peek()) != wanted:
                return
            self.place += 1

    def take_before(self, characters: str) -> str:
        """What is there up to the first of these characters. This does not wait."""
        found = _any_of(characters).search(self.text, self.place)
        start, self.place = self.place, found.start() if found else len(self.text)
        return self.text[start : self.place]

    def take_run(self, allowed: re.Pattern[str], longest: int) -> Waiting[str]:
        start = self.place
        while allowed.match((yield from self.peek())):
            self.place += 1
            if self.place - start > longest:
                raise Malformed
        return self.text[start : self.place]

    def takes(self, marker: str, may_end: bool = False) -> Waiting[bool]:
        """Move past `marker` if it comes next. With `may_end`, the turn may end inside it."""
        start = self.place
        if (yield from self._matches(self.marks.pattern(marker), may_end)):
            return True
        self.place = start
        return False

    def expect(self, marker: str, may_end: bool = False) -> Waiting[None]:
        if not (yield from self.takes(marker, may_end)):
            raise Malformed

    def _matches(self, pattern: str, may_end: bool) -> Waiting[bool]:
        for index, wanted in enumerate(pattern):
            if wanted in (ANY, NAME):
                return (yield from self._matches_after_gap(pattern[index + 1 :]))
            character = yield from self.skip_space()
            if character != wanted:
                return may_end and index > 0 and self.is_whole and not character
            self.place += 1
        return True

    def _matches_after_gap(self, pattern: str) -> Waiting[bool]:
        for start in range(self.place, self.place + _LONGEST_GAP):
            self.place = start
            if (yield from self._matches(pattern, may_end=False)):
                return True
            if self.text[start : start + 1] in '"{\n':  # or at the end
                break
        return False


@functools.lru_cache(256)
def _any_of(characters: str) -> re.Pattern[str]:
    return re.compile(f"[{re.escape(characters)}]" if characters else "(?!)")
