"""Following a request's grammar: which tokens it forbids, and which text it asks for next."""

import re
from collections.abc import Callable, Sequence
from typing import Protocol

from hf_hybrid_spec.policy.draft import GRAMMAR, Hint, Path

_TAIL = 64  # the tokens that show how the output is laid out
_STRETCHES = 24  # of forced or guessed text, in one hint
_MARKS = ':,"{[}]'  # JSON's, of which the first that is allowed is guessed
# A token's chance, by the most doubtful thing in it. Each prior weighs as much as _TRUST tokens.
_PRIOR = {"forced": 0.93, "only mark": 0.85, "last": 0.75, "mark": 0.5, "end of text": 0.35}
_TRUST = 5


class Matcher(Protocol):
    """A place in a grammar."""

    def accept(self, token: int) -> bool:
        """Go on by `token`, or stay if it is forbidden."""

    def rollback(self, count: int) -> None: ...

    def forced(self) -> str:
        """The text that must come next."""


class Spelling(Protocol):
    def tokens_with_ends(self, text: str) -> Sequence[tuple[int, int]]:
        """The tokens of `text` within a longer text, each with the offset at which it ends."""

    def decode(self, tokens: list[int]) -> str: ...


class Grammar:
    """Follows one output through its grammar, and looks ahead of it for the drafts.

    `fork` copies the matcher that constrains the output, which has yet to see the last token.
    Without a `spelling` there are no hints.
    """

    def __init__(self, fork: Callable[[], Matcher | None], spelling: Spelling | None) -> None:
        self._fork, self._spelling = fork, spelling
        self._matcher: Matcher | None = None
        self._seen = 0  # how many of the output's tokens it has followed
        self._tail: list[int] = []  # the last of those
        self._path: list[int] = []  # the tokens that it has looked ahead by
        self._counts = {kind: [chance * _TRUST, _TRUST] for kind, chance in _PRIOR.items()}
        self._guesses: dict[Path, tuple[int, str]] = {}  # since the last token: a token, its kind

    def catch_up(self, output: list[int]) -> bool:
        """Go to the end of `output`. Returns whether the grammar holds there."""
        new = output[self._seen :]
        self._seen = len(output)
        self._tail = output[-_TAIL:]
        for depth, token in enumerate(new):
            if guess := self._guesses.get(tuple(new[:depth])):
                guessed, kind = guess
                hits, tries = self._counts[kind]
                self._counts[kind] = [hits + (token == guessed), tries + 1]
        self._guesses = {}
        if self._matcher is None or not all(map(self._matcher.accept, new)):
            # A processor may switch its grammar on late, or change it.
            matcher = self._fork() if output else None
            self._matcher = matcher if matcher and matcher.accept(output[-1]) else None
        return self._matcher is not None

    def accept(self, token: int) -> bool:
        """Look ahead by `token`, if it is allowed."""
        assert self._matcher is not None
        if accepted := self._matcher.accept(token):
            self._path.append(token)
        return accepted

    def return_to(self, depth: int) -> None:
        """Keep only so many of the tokens looked ahead by. Whoever looks ahead returns to 0."""
        if self._matcher is not None and len(self._path) > depth:
            self._matcher.rollback(len(self._path) - depth)
            del self._path[depth:]

    def allowed(self, tokens: Sequence[int]) -> int:
        """How many of `tokens` may follow in a row."""
        start = len(self._path)
        for token in tokens:
            if not self.accept(token):
                break
        count = len(self._path) - start
        self.return_to(start)
        return count

    def hint(self, max_depth: int) -> Hint:
        """The forced text, carried on through JSON's marks up to the next open value."""
        hint = Hint([], [], GRAMMAR)
        path = tuple(self._path)
        if self._spelling is None or path in self._guesses:
            return hint
        text, kinds = self._walk(self._spelling.decode(self._tail + self._path))
        self.return_to(len(path))
        spelled = self._spelling.tokens_with_ends(text)[:max_depth]
        start = 0
        for token, end in spelled[: self.allowed([token for token, _ in spelled])]:
            token_kinds = ["forced", *kinds[start:end]]
            if end == len(text) and start > 0:
                token_kinds.append("last")
            kind = min(token_kinds, key=_PRIOR.__getitem__)
            self._guesses[(*path, *hint.tokens)] = token, kind
            hits, tries = self._counts[kind]
            hint.tokens.append(token)
            hint.chances.append(hits / tries)
            start = end
        return hint

    def _walk(self, before: str) -> tuple[str, list[str]]:
        """The forced and guessed text that follows `before`, and the kind of each character."""
        assert self._matcher is not None
        text, kinds = "", list[str]()
        for _ in range(_STRETCHES):
            stretch, kind = self._matcher.forced(), "forced"
            if not stretch:
                stretch, kind = self._guess(before + text, first=not text)
            tokens = self._spell(stretch)
            if not (tokens and all(map(self.accept, tokens))):
                break
            text += stretch
            later_kind = "forced" if kind == "forced" else "only mark"
            kinds += [kind] + [later_kind] * (len(stretch) - 1)
        return text, kinds

    def _guess(self, before: str, first: bool) -> tuple[str, str]:
        """The likely next mark, with the space before it, and the kind of that guess.

        Schemas leave the space around each mark open, so little of JSON is strictly forced.
        """
        if self._allows("~"):  # in open text
            quote = '"' if first and not before.endswith('"') else ""
            return quote, "end of text"
        marks = [mark for mark in _MARKS if self._allows(mark)]
        mark = marks[0] if marks else ""
        gap = _gap(before, mark)
        if gap and not self._allows(gap):
            gap = " " if self._allows(" ") else ""
        is_only = len(marks) < 2 and not (marks and self._allows("1"))
        return gap + mark, "only mark" if is_only else "mark"

    def _allows(self, text: str) -> bool:
        tokens = self._spell(text)
        return bool(tokens) and self.allowed(tokens) == len(tokens)

    def _spell(self, text: str) -> list[int]:
        assert self._spelling is not None
        return [token for token, _ in self._spelling.tokens_with_ends(text)]


def _gap(before: str, mark: str) -> str:
    """The space that is still to come before `mark`, if the text goes on in its own style."""
    body = before.rstrip()
    last = body[-1:]
    indents = ["  "] if body.lstrip() == "{" else re.findall(r"\n([ \t]+)", body)
    if last == ":" or (last == "," and not indents):
        gap = "" if re.search(r'":\S', body) else " "
    elif not indents:
        gap = ""
    else:
        step = min(indents, key=len)
        indent = re.findall(r"(?:^|\n)([ \t]*)", body)[-1]  # of the last line
        opens, closes = last in ("{", "["), mark in ("}", "]")
        if opens:
            indent += step
        elif closes:
            indent = indent.removeprefix(step)
        gap = f"\n{indent}" if opens != closes or last == "," else ""
    return gap[len(before) - len(body) :]
