"""Tokens as markers. In a text that is being parsed, such a token is one character, its mark.

Marks are lone surrogates, which no tokenizer decodes to. So a marker that has a token of its own is
mere text wherever other tokens spell it.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from hf_hybrid_spec.dialects.forms import squeezed
from hf_hybrid_spec.hf.text import special_tokens_of

_MARKS = [chr(code) for code in range(0xD800, 0xE000)]
ANY_MARK = re.compile("([\ud800-\udfff])")
_SHORTEST = 3  # some tokenizers add line breaks and the like


class AddedTokens:
    """A tokenizer's added tokens, which it finds in any text before it splits the rest."""

    def __init__(self, tokenizer: Any) -> None:
        self.special = special_tokens_of(tokenizer)
        added = getattr(tokenizer, "added_tokens_decoder", {})
        plain = {id: token.content for id, token in added.items()}
        plain = {id: text for id, text in plain.items() if len(text.strip()) >= _SHORTEST}
        self.ids = {text: id for id, text in (plain | self.special).items() if text}
        longest_first = sorted(self.ids, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def within(self, texts: Iterable[str]) -> dict[int, str]:
        return {self.ids[found]: found for text in texts for found in self.pattern.findall(text)}

    def among(self, texts: Iterable[str]) -> set[int]:
        return {self.ids[text] for text in texts if text in self.ids}

    def is_special(self, text: str) -> bool:
        return self.ids.get(text) in self.special


class Marks:
    def __init__(
        self, added: AddedTokens, markers: Iterable[str], stops: Iterable[str] = ()
    ) -> None:
        """The special tokens of `stops` get marks too, but stay out of the answer's text."""
        self._pattern = added.pattern
        shown = added.within(markers)
        hidden = {id: text for id, text in added.within(stops).items() if id in added.special}
        texts = shown | hidden
        self.by_token = dict(zip(texts, _MARKS, strict=False))
        self.tokens = {mark: token for token, mark in self.by_token.items()}
        self._by_text = {texts[token]: mark for token, mark in self.by_token.items()}
        self._all = {ord(mark): text for text, mark in self._by_text.items()}
        self._shown = {ord(self.by_token[token]): text for token, text in shown.items()}
        self._squeezed: dict[str, str] = {}

    def marked(self, text: str) -> str:
        return self._pattern.sub(lambda found: self._by_text.get(found[0], found[0]), text)

    def pattern(self, marker: str) -> str:
        """What a parser looks for: the marker with its marks, and without its white space."""
        if marker not in self._squeezed:
            self._squeezed[marker] = squeezed(self.marked(marker))
        return self._squeezed[marker]

    def spelled(self, text: str) -> str:
        return _translated(text, self._all)

    def shown(self, text: str) -> str:
        """`text` with the markers spelled out, and marks only for the tokens that are hidden."""
        return _translated(text, self._shown)


def _translated(text: str, table: Mapping[int, str]) -> str:
    return text.translate(table) if table else text
