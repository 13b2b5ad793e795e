"""Drafting from the other answers to the same prompt, while those are still being written.

An answer that has ended goes to the history, where the suffix cache finds it.
"""

from typing import NamedTuple

from hf_hybrid_spec.policy.draft import SUFFIX, Hint
from hf_hybrid_spec.policy.sources.prediction import agreeing

_KEY = 8  # the last tokens by which a place is looked up; recycled tokens cover shorter matches
_LONGEST = 32  # match that is told apart
_MOST_SIBLINGS = 16  # that a row looks at
_MIN_CHANCE = 0.05
_PRIOR = {4: 0.6, 5: 0.7, 6: 0.75}  # that a match goes on, by the bits of its length
_TRUST = 16  # the tokens that each prior weighs


class _Guess(NamedTuple):
    start: int  # the length of the text that it follows
    matched: int  # of that text's last tokens, in the sibling's
    tokens: list[int]


class Family:
    """The running answers to one prompt, and how well they have predicted each other."""

    def __init__(self) -> None:
        self.members: list[Sibling] = []
        self._hits = {bits: chance * _TRUST for bits, chance in _PRIOR.items()}
        self._tries = dict.fromkeys(_PRIOR, _TRUST)

    def chance(self, matched: int) -> float:
        bits = min(matched, _LONGEST).bit_length()
        return self._hits[bits] / self._tries[bits]

    def observe(self, matched: int, went_on: bool) -> None:
        bits = min(matched, _LONGEST).bit_length()
        self._hits[bits] += went_on
        self._tries[bits] += 1


class Sibling:
    def __init__(self, family: Family, tokens: list[int]) -> None:
        """`tokens` is the prompt, and its owner goes on to append the answer."""
        self._family, self._tokens = family, tokens
        self._places: dict[tuple[int, ...], int] = {}  # the last one after each key
        self._indexed = max(len(tokens), _KEY)
        self._guess: _Guess | None = None
        family.members.append(self)

    def leave(self) -> None:
        self._family.members = [member for member in self._family.members if member is not self]

    def hints(self, max_depth: int) -> list[Hint]:
        """What followed the longest match in another answer."""
        if len(self._family.members) < 2:
            return []
        self._learn()
        self._index()
        guess = self._guess = self._best_guess(max_depth)
        if guess is None:
            return []
        hint, path_chance = Hint([], [], SUFFIX), 1.0
        for matched, token in enumerate(guess.tokens, guess.matched):
            chance = self._family.chance(matched)
            path_chance *= chance
            if path_chance < _MIN_CHANCE:
                break
            hint.tokens.append(token)
            hint.chances.append(chance)
        return [hint] if hint.tokens else []

    def _index(self) -> None:
        tokens = self._tokens
        for place in range(self._indexed, len(tokens)):
            self._places[tuple(tokens[place - _KEY : place])] = place
        self._indexed = max(self._indexed, len(tokens))

    def _best_guess(self, max_depth: int) -> _Guess | None:
        tail, best = self._tokens[-_LONGEST:], None
        key = tuple(tail[-_KEY:])
        for other in self._family.members[:_MOST_SIBLINGS]:
            place = other._places.get(key)
            if place is None or other is self:
                continue
            before = other._tokens[max(place - _LONGEST, 0) : place]
            matched = agreeing(zip(reversed(tail), reversed(before), strict=False))
            if matched >= _KEY and (best is None or matched > best.matched):
                best = _Guess(len(self._tokens), matched, other._tokens[place : place + max_depth])
        return best

    def _learn(self) -> None:
        guess = self._guess
        if guess is None:
            return
        pairs = zip(guess.tokens, self._tokens[guess.start :], strict=False)
        for matched, (guessed, written) in enumerate(pairs, guess.matched):
            self._family.observe(matched, guessed == written)
            if guessed != written:
                break
