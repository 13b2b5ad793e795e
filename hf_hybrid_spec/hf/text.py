"""An answer's text as its tokens arrive: whole characters only."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
LONGEST_CHARACTER = 4  # in bytes, and so in tokens


def special_tokens_of(tokenizer: Any) -> dict[int, str]:
    """The tokens that are left out of an answer, each with its text."""
    added = getattr(tokenizer, "added_tokens_decoder", {})
    tokens = {*tokenizer.all_special_ids, *(token for token in added if added[token].special)}
    return {token: tokenizer.decode([token]) for token in tokens}


def overlap(text: str, marker: str) -> int:
    """How many of the text's last characters might turn out to begin the marker."""
    earliest = max(len(text) - len(marker) + 1, 0)
    start = text.find(marker[0], earliest)
    while start >= 0:
        if marker.startswith(text[start:]):
            return len(text) - start
        start = text.find(marker[0], start + 1)
    return 0


class Detokenizer:
    """Turns tokens into text, one at a time.

    How a token is spelled depends on those before it, and a character may take several.
    """

    def __init__(self, tokenizer: Any, before: Sequence[int] = ()) -> None:
        """`before` are the tokens of a text that the answer goes on with."""
        self._tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._pending: list[int] = []  # the tokens that have yet to make a whole character
        self._stream: Any = None
        self._restart(before)

    def add(self, token: int) -> str:
        """The characters that this token completes."""
        self._pending.append(token)
        if self._backend is None:
            return self._add_in_python()
        try:
            text = self._stream.step(self._backend, token)
        except Exception:  # a byte that is no UTF-8 has spoilt the run of bytes before it
            return self.flush()
        if text is not None:
            self._pending = []
        return text or ""

    def flush(self) -> str:
        """The text of the tokens that have made no whole character, as plain decoding gives it."""
        pending = self._pending
        if pending:
            self._restart(pending)
        return self._decode(pending)

    def _add_in_python(self) -> str:
        """Do `add` for a tokenizer that is not the `tokenizers` library's, and so has no stream."""
        known = self._decode(self._context)
        text = self._decode(self._context + self._pending)
        if text == known or text.endswith(_REPLACEMENT):
            return ""
        self._restart(self._pending)
        return text[len(known) :]

    def _restart(self, before: Sequence[int]) -> None:
        self._context = self._whole_ending(before) if before else []
        self._pending = []
        self._stream = DecodeStream(self._context or None, skip_special_tokens=False)

    def _whole_ending(self, tokens: Sequence[int]) -> list[int]:
        """The last few tokens, cut between characters, or else those of any whole character."""
        for count in range(1, LONGEST_CHARACTER + 1):
            text = self._decode(tokens[-count:])
            if text and not text.endswith(_REPLACEMENT):
                return list(tokens[-count:])
        return self._tokenizer.encode(".", add_special_tokens=False)

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)
