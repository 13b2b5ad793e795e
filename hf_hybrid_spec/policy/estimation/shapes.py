"""What kind of text a token is, in terms that hold for any vocabulary."""

import string
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

_KINDS: dict[str, Callable[[str], bool]] = {
    "whitespace": str.isspace,
    "newline": lambda text: "\n" in text,
    "punctuation": lambda text: any(char in string.punctuation for char in text),
    "bracket": lambda text: any(char in "()[]{}<>" for char in text),
    "delimiter": lambda text: any(char in ",:;\"'=" for char in text),
    "digit": lambda text: any(char.isdigit() for char in text),
    "word_start": lambda text: text[:1] == " " and text[1:2].isalpha(),
    "word_part": lambda text: text[:1].isalpha(),
    "capital": lambda text: text.lstrip()[:1].isupper(),
    "long": lambda text: len(text.strip()) > 4,
}
SHAPES = tuple(_KINDS)
_BITS = (np.arange(1 << len(SHAPES))[:, None] >> np.arange(len(SHAPES)) & 1).astype(np.float32)
_TABULATED = 1 << 20  # ids from here on have no shape in native code
_KNOWN = 1 << len(SHAPES)


class TokenShapes(dict[int, int]):
    """Maps a token to its shape bits, decoding it on first sight. Without `decode`, all are 0."""

    def __init__(self, decode: Callable[[int], str] | None = None) -> None:
        self._decode = decode
        self.table = np.zeros(_TABULATED if decode else 0, np.uint16)  # for native code

    def __missing__(self, token: int) -> int:
        text = self._decode(token) if self._decode and token >= 0 else ""
        self[token] = sum(test(text) << bit for bit, test in enumerate(_KINDS.values()))
        return self[token]

    def tabulate(self, tokens: Iterable[int]) -> None:
        """Enter in `table` those of the tokens that it has room for."""
        for token in tokens:
            if 0 <= token < len(self.table):
                self.table[token] = self[token] | _KNOWN

    def of(self, tokens: Iterable[int]) -> np.ndarray:
        """Whether each token has each shape, as [tokens, shapes] of zeros and ones."""
        return _BITS[[self[token] for token in tokens]]


def shapes_of(tokenizer: Any) -> TokenShapes:
    if tokenizer is None:
        return TokenShapes()
    size = len(tokenizer)

    def decode(token: int) -> str:
        if token >= size:
            return ""
        text = tokenizer.decode([token])
        # SentencePiece drops the space that starts a text.
        starts_word = str(tokenizer.convert_ids_to_tokens([token])[0]).startswith("\u2581")
        return f" {text}" if starts_word and not text.startswith(" ") else text

    return TokenShapes(decode)
