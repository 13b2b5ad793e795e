"""Following texts that the output is expected to copy, and finding the place again after edits."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from hf_hybrid_spec.policy.draft import PREDICTION, Hint
from hf_hybrid_spec.policy.sources.suffix_index import DEPTH, END, Match, SuffixIndex

_HINTS, _MATCHES = 3, 8
_NEAR = 32  # an edit may drop this many tokens more than it writes
_FOUND = 3  # a match of this length marks the place
_MIN_CHANCE = 0.03
# The chance that a match goes on, by the bits of its length: elsewhere, and near the last place.
_PRIOR = (0.0, 0.1, 0.4, 0.75, 0.92), (0.2, 0.55, 0.8, 0.95, 0.98)
_TRUST = 4, 4, 6, 12, 40  # the tokens that each prior weighs


class _Place(NamedTuple):
    at: int  # in the joined texts
    length: int  # of the match before it
    near: bool

    def kind(self, depth: int = 0) -> tuple[bool, int]:
        return self.near, min((self.length + depth).bit_length(), len(_TRUST) - 1)


class Prediction:
    """Drafts from the texts that one request's output is expected to copy.

    It learns how closely the output follows them, so a poor prediction costs little.
    """

    def __init__(self, texts: Sequence[Sequence[int]]) -> None:
        self._text = [token for text in texts for token in (END, *text)] + [END]
        self._index = SuffixIndex(self._text)
        self._head_start = _FOUND // len(texts)  # added to a match from the start of a text
        self._counts = {  # hits, and tries
            (bool(near), bits): [chance * _TRUST[bits], _TRUST[bits]]
            for near, chances in enumerate(_PRIOR)
            for bits, chance in enumerate(chances)
        }
        self._left = 1, 0  # where the output last followed a text: there, and in the output
        self._asked = 0  # the length of the output at the last call of `hints`
        self._places: list[_Place] = []  # those that it then hinted from

    def hints(self, output: list[int], max_depth: int) -> list[Hint]:
        """What may follow `output`, which extends that of the last call. The likeliest is first."""
        self._learn(output[self._asked :])
        self._asked = len(output)
        self._places = []
        hints: list[Hint] = []
        firsts = {END}  # the tokens that no further hint may start with
        rest = 1.0  # the chance that all hints so far are wrong
        for place in sorted(self._find(output), key=self._rank, reverse=True):
            if len(hints) < _HINTS and self._text[place.at] not in firsts:
                firsts.add(self._text[place.at])
                self._places.append(place)
                hints.append(self._hint(place, rest, max_depth))
                rest *= 1 - self._chance(place.kind())
        return [hint for hint in hints if hint.tokens]

    def matches(self, tokens: list[int]) -> list[Match]:
        """The longest match of the end of `tokens` in the texts, if there is one."""
        return self._index.matches(tokens, 1)

    def _find(self, output: list[int]) -> list[_Place]:
        text = self._text
        context = [END, *output[-DEPTH:]]
        left, left_in_output = self._left
        missed = len(output) - left_in_output
        lengths = {left + missed: 0, left: 0} if missed <= _NEAR else {}  # a change, an insertion
        near = range(max(left - 1, 1), min(left + min(missed, DEPTH) + _NEAR, len(text)))
        for at in near:
            if text[at - 1] == context[-1]:
                backwards = zip(
                    reversed(text[max(at - DEPTH, 0) : at]), context[::-1], strict=False
                )
                lengths[at] = agreeing(backwards)
        for match in self._index.matches(context, _MATCHES):
            lengths[len(text) - match.age] = match.length
        return [
            _Place(at, length + self._head_start, True)
            if length > len(output)
            else _Place(at, length, at in near)
            for at, length in lengths.items()
            if at < len(text)
        ]

    def _rank(self, place: _Place) -> tuple[float, ...]:
        """A longer match wins, if by enough to make up for being elsewhere."""
        return (place.length + 0.5) * (1 + 2 * place.near), -abs(place.at - self._left[0])

    def _hint(self, place: _Place, share: float, max_depth: int) -> Hint:
        """The text from `place` on. `share` is the chance that the likelier hints leave to it."""
        hint = Hint([], [], PREDICTION)
        path_chance = share
        for depth, token in enumerate(self._text[place.at : place.at + max_depth]):
            chance = self._chance(place.kind(depth))
            path_chance *= chance
            if token == END or path_chance < _MIN_CHANCE:
                break
            hint.tokens.append(token)
            hint.chances.append(chance if depth else chance * share)
        return hint

    def _chance(self, kind: tuple[bool, int]) -> float:
        hits, tries = self._counts[kind]
        return hits / tries

    def _learn(self, new: list[int]) -> None:
        """Each place was a guess at what the output does if those before it are wrong."""
        for place in self._places:
            agreed = agreeing(zip(self._text[place.at : place.at + len(new)], new, strict=False))
            for depth in range(min(agreed + 1, len(new))):
                kind = place.kind(depth)
                hits, tries = self._counts[kind]
                self._counts[kind] = [hits + (depth < agreed), tries + 1]
            if agreed:
                if place.length + agreed >= _FOUND * (1 if place.near else 2):
                    self._left = place.at + agreed, self._asked + agreed
                break


def agreeing(pairs: Iterable[tuple[int, int]]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
