"""An answer's tokens as pieces of reasoning, text and calls, up to the text's first stop text."""

from collections.abc import Sequence

from hf_hybrid_spec.dialects.marks import ANY_MARK
from hf_hybrid_spec.dialects.pieces import CALL, REASONING, TEXT, Piece
from hf_hybrid_spec.dialects.turn import Turn
from hf_hybrid_spec.hf.text import Detokenizer, overlap


class AnswerReader:
    """It gives only text that is sure to come before any stop text.

    A special token that is no marker is left out, except in a call. It can still be part of a stop.
    """

    def __init__(
        self, turn: Turn, stops: Sequence[str], before: Sequence[int] = (), streams: bool = False
    ) -> None:
        """`before` are the tokens of a text that it goes on with. `streams` is a `Parser`'s."""
        self._special = turn.added.special
        self._marks = marks = turn.marks(stops)
        self._parser = turn.new_parser(marks, streams)
        self._detokenizer = Detokenizer(turn.tokenizer, before)
        self._stops = {stop: stop for stop in stops}  # by their spelling, with marks or without
        self._stops |= {marks.shown(marks.marked(stop)): stop for stop in stops}
        self._held = ""  # text that may begin a stop text
        self.stop: str | None = None  # the stop text that has ended the answer
        self.decoded = 0  # in characters

    @property
    def released(self) -> int:
        """How many of the decoded characters are no longer held back."""
        return self.decoded - len(self._visible(self._held + self._parser.held))

    def add(self, token: int, may_stop: bool = True) -> list[Piece]:
        if token in self._marks.by_token:
            is_marker = bool(self._visible(self._marks.by_token[token]))
            text = (self._detokenizer.flush() if is_marker else "") + self._marks.by_token[token]
        elif token in self._special:
            text = self._special[token] if self._parser.is_in_call else ""
        else:
            text = self._detokenizer.add(token)
        return self._stopped(self._feed(text), may_stop)

    def end(self, is_whole: bool) -> list[Piece]:
        """`is_whole` says that the model has ended its turn, and was not cut short."""
        if self.stop is not None:
            return []
        pieces = self._feed(self._detokenizer.flush()) + self._parser.close(is_whole)
        return self._stopped(pieces, may_stop=False) + self._release(len(self._held))

    def _feed(self, text: str) -> list[Piece]:
        self.decoded += len(self._visible(text))
        return self._parser.feed(text)

    def _stopped(self, pieces: list[Piece], may_stop: bool) -> list[Piece]:
        given = []
        for piece in pieces:
            if self.stop is not None:
                self._held += piece.text  # it is never released
            elif piece.kind == TEXT:
                self._held += self._marks.shown(piece.text)
                given += self._release(self._sure_length(may_stop))
            elif piece.kind == REASONING:
                given += (
                    *self._release(len(self._held)),
                    Piece(REASONING, self._visible(piece.text)),
                )
            elif piece.kind == CALL:
                given += *self._release(len(self._held)), piece
            else:
                given.append(piece)
        return given

    def _sure_length(self, may_stop: bool) -> int:
        """How much of the held text comes before any stop text. This notes one that it finds."""
        held = self._held
        found = [(held.index(each), stop) for each, stop in self._stops.items() if each in held]
        if found and may_stop:
            start, self.stop = min(found)
            return start
        return len(held) - max((overlap(held, spelling) for spelling in self._stops), default=0)

    def _release(self, count: int) -> list[Piece]:
        text, self._held = self._visible(self._held[:count]), self._held[count:]
        return [Piece(TEXT, text)] if text else []

    def _visible(self, text: str) -> str:
        return ANY_MARK.sub("", self._marks.shown(text)) if self._marks.by_token else text
