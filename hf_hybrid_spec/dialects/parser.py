"""Telling a turn's reasoning, text and calls apart, as they are written."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from hf_hybrid_spec.dialects.calls import CallReader
from hf_hybrid_spec.dialects.cursor import Cursor, Malformed, Waiting
from hf_hybrid_spec.dialects.forms import CallForm, Dialect, Reasoning, Tagged
from hf_hybrid_spec.dialects.marks import ANY_MARK, Marks
from hf_hybrid_spec.dialects.pieces import BROKEN, CUT, REASONING, TEXT, Piece
from hf_hybrid_spec.dialects.tools import Tools

_TAG = re.compile(r"[\ud800-\udfff<]|\[[A-Z]")


class _Opening(NamedTuple):
    marker: str
    form: CallForm
    announces: bool  # whether what follows is a call, whichever tool it names


def is_tag(marker: str, marks: Marks) -> bool:
    """Whether it can be told from text. Any other counts only where a block begins."""
    return bool(_TAG.match(marks.pattern(marker)))


class Parser:
    """Its pieces of text and of reasoning still hold their marks."""

    def __init__(
        self, dialect: Dialect, marks: Marks, tools: Tools, is_reasoning: bool, streams: bool
    ) -> None:
        """`is_reasoning` says that the prompt has opened the reasoning.

        With `streams`, a call is given out before it is whole, and may then end as cut or broken.
        """
        self._dialect, self._tools, self._streams = dialect, tools, streams
        self._cursor = Cursor(marks)
        self._openings = list(_openings(dialect, marks)) if tools.functions else []
        self._tags = [opening for opening in self._openings if is_tag(opening.marker, marks)]
        self._pieces: list[Piece] = []
        self._given = 0  # the place up to which the text has gone into pieces
        self._failed_at = 0  # where the last broken call did; none that starts earlier streams
        self.is_in_call = False
        self._turn = self._read_turn(is_reasoning)

    @property
    def held(self) -> str:
        """The text that has come, and is in no piece yet."""
        return "" if self.is_in_call and self._streams else self._cursor.text[self._given :]

    def feed(self, text: str) -> list[Piece]:
        self._cursor.text += text
        next(self._turn, None)
        pieces = self._pieces.copy()
        self._pieces.clear()
        return pieces

    def close(self, is_whole: bool) -> list[Piece]:
        """`is_whole` says that the model has ended its turn, and was not cut short."""
        self._cursor.is_closed, self._cursor.is_whole = True, is_whole
        return self.feed("")

    def _read_turn(self, is_reasoning: bool) -> Waiting[None]:
        cursor, dialect = self._cursor, self._dialect
        if is_reasoning and dialect.reasoning is not None:
            yield from self._read_reasoning(dialect.reasoning)
        closing = [dialect.text_closing] if dialect.text_closing else []
        starts = self._first_characters([*closing, *(opening.marker for opening in self._tags)])
        begins_block = True
        while (yield from cursor.peek()):
            if begins_block:
                begins_block = yield from self._read_block_opening()
            elif (yield from cursor.peek()) in starts:
                begins_block = yield from self._read_end_of_text()
            if begins_block:
                yield from cursor.skip_space()
                self._given = cursor.place
            else:
                self._give(TEXT, (yield from cursor.next()) + cursor.take_before(starts))

    def _read_block_opening(self) -> Waiting[bool]:
        """Read whatever can stand only where no text has begun. Returns whether there was any."""
        cursor, reasoning = self._cursor, self._dialect.reasoning
        if reasoning is not None and (yield from cursor.takes(reasoning.opening)):
            yield from self._read_reasoning(reasoning)
            return True
        if (yield from self._read_calls(self._openings, self._pieces, self._streams)):
            return True
        for marker in *self._dialect.text_openings, reasoning.after if reasoning else "":
            if marker.strip() and (yield from cursor.takes(marker)):
                return True
        return (yield from self._read_text_closing())

    def _read_end_of_text(self) -> Waiting[bool]:
        if (yield from self._read_calls(self._tags, self._pieces, self._streams)):
            return True
        return (yield from self._read_text_closing())

    def _read_text_closing(self) -> Waiting[bool]:
        """One that is no token may be a part of the text, so it counts only at the turn's end."""
        cursor, closing = self._cursor, self._dialect.text_closing
        start = cursor.place
        if closing and (yield from cursor.takes(closing, may_end=True)):
            is_token = ANY_MARK.match(cursor.marks.pattern(closing))
            if is_token or not (yield from cursor.skip_space()):
                return True
        cursor.place = start
        return False

    def _read_reasoning(self, reasoning: Reasoning) -> Waiting[None]:
        cursor = self._cursor
        starts = self._first_characters([reasoning.closing, *(tag.marker for tag in self._tags)])
        while character := (yield from cursor.peek()):
            if character in starts:
                if (yield from cursor.takes(reasoning.closing)):
                    break
                if (yield from self._read_last_calls(reasoning)):
                    break
            self._give(REASONING, (yield from cursor.next()) + cursor.take_before(starts))
        yield from cursor.skip_space()
        self._given = cursor.place

    def _read_last_calls(self, reasoning: Reasoning) -> Waiting[bool]:
        """Calls within the reasoning count if the turn ends with them. Others are only thoughts."""
        cursor, pieces = self._cursor, list[Piece]()
        start = cursor.place
        if (yield from self._read_calls(self._tags, pieces, streams=False)):
            yield from cursor.takes(reasoning.closing)
            if not (yield from cursor.skip_space()) and cursor.is_whole:
                self._pieces += pieces
                return True
        cursor.place = start
        return False

    def _read_calls(
        self, openings: list[_Opening], pieces: list[Piece], streams: bool
    ) -> Waiting[bool]:
        """Read a run of calls, if one comes next. Returns whether it has moved on."""
        cursor = self._cursor
        start = cursor.place
        for opening in openings:
            if (yield from cursor.takes(opening.marker)):
                self.is_in_call = True
                end = yield from self._read_run(opening, pieces, streams, start)
                self.is_in_call = False
                cursor.place = end
                if end > start:
                    return True
        return False

    def _read_run(
        self, opening: _Opening, pieces: list[Piece], streams: bool, start: int
    ) -> Waiting[int]:
        """Returns the place up to which the text has become calls."""
        cursor, form = self._cursor, opening.form
        while True:
            may_stream = streams and start >= self._failed_at
            call = CallReader(cursor, self._tools, pieces, opening.announces, may_stream)
            try:
                yield from call.read(form)
            except Malformed:
                if not call.has_begun:
                    return start
                is_cut = not (yield from cursor.skip_space()) and not cursor.is_whole
                pieces.append(Piece(CUT if is_cut else BROKEN))
                self._failed_at = cursor.place
                return cursor.place if is_cut else start
            start = cursor.place
            if form.between is None or not (yield from self._takes_between(form)):
                yield from cursor.takes(form.closing, may_end=True)
                return cursor.place

    def _takes_between(self, form: CallForm) -> Waiting[bool]:
        """Where only white space lies between two calls, there is another unless they close."""
        cursor = self._cursor
        assert form.between is not None
        if form.between.strip():
            return (yield from cursor.takes(form.between))
        start = cursor.place
        closes = form.closing.strip() and (yield from cursor.takes(form.closing, may_end=True))
        cursor.place = start
        return not closes

    def _give(self, kind: str, text: str) -> None:
        self._pieces.append(Piece(kind, text))
        self._given = self._cursor.place

    def _first_characters(self, markers: list[str]) -> str:
        return "".join(sorted({self._cursor.marks.pattern(marker)[:1] for marker in markers}))


def _openings(dialect: Dialect, marks: Marks) -> Iterator[_Opening]:
    for form in dialect.calls:
        for marker in dict.fromkeys([form.after_text or form.opening, form.opening]):
            yield _Opening(marker, form, announces=is_tag(marker, marks))
        _, _, inner = form.opening.strip().partition("\n")
        if isinstance(form.notation, Tagged) and is_tag(inner, marks):
            yield _Opening(inner, form, announces=False)  # Qwen3-Coder may leave out the outer tag
