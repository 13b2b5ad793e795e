"""Finding the matcher that a logits processor holds, and driving a copy of it.

None of the libraries is imported here: a processor that uses one has done so.
"""

import string
import sys
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

from hf_hybrid_spec.policy.sources.grammar import Grammar, Matcher
from hf_hybrid_spec.target.vocabulary import Speller

_ANCHOR = "\x01"  # it joins with no text, and takes the space that SentencePiece puts first
_MOST_FORCED = 256


def grammar_of(processors: Sequence[Any], row: int, rows: int, tokenizer: Any) -> Grammar:
    """The grammar that `processors` hold one of `rows` rows to, for drafts to follow.

    Processors make their matchers in their first call, so these are looked for later.
    """
    spelling = None if tokenizer is None else Speller(tokenizer, _ANCHOR)

    def fork() -> Matcher | None:
        for processor in processors:
            held = partial(_held, processor, row, rows)
            matcher = held("xgrammar", "GrammarMatcher")
            if hasattr(matcher, "fork"):
                return _XGrammar(matcher)
            if matcher := held("llguidance", "LLMatcher"):
                return _LLGuidance(matcher)
            guide, index = held("outlines_core", "Guide"), held("outlines_core", "Index")
            if guide and index and spelling:
                return _OutlinesCore(guide, index, spelling)
        return None

    return Grammar(fork, spelling)


def _held(processor: Any, row: int, rows: int, library: str, name: str) -> Any:
    """The processor's attribute of class `library.name`, or this row's entry in a list of such."""
    kind = getattr(sys.modules.get(library), name, ())
    for value in getattr(processor, "__dict__", {}).values():
        if isinstance(value, list | tuple) and len(value) == rows:
            value = value[row]
        if isinstance(value, kind):
            return value
    return None


class _XGrammar:
    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher.fork()
        self._stops = set(matcher.stop_token_ids)
        self.rollback = self._matcher.rollback

    def accept(self, token: int) -> bool:
        # A matcher that has stopped would log a warning for each token that it is asked about.
        ends = token in self._stops or self._matcher.is_terminated()
        return not ends and self._matcher.accept_token(token)

    def forced(self) -> str:
        return self._matcher.find_jump_forward_string()[:_MOST_FORCED]


class _LLGuidance:
    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher.deep_copy()
        self.rollback = self._matcher.rollback

    def accept(self, token: int) -> bool:
        return self._matcher.try_consume_tokens([token]) == 1

    def forced(self) -> str:
        return self._matcher.compute_ff_bytes().decode(errors="ignore")[:_MOST_FORCED]


class _OutlinesCore:
    """A matcher for the default backend of outlines.

    Its automaton knows only tokens, so characters are tried in turn.
    """

    def __init__(self, guide: Any, index: Any, spelling: Speller) -> None:
        self._states = [guide.get_state()]
        self._next = index.get_next_state
        spelled = {char: spelling.encode(char) for char in string.printable}
        self._chars = {char: tokens[0] for char, tokens in spelled.items() if len(tokens) == 1}

    def accept(self, token: int) -> bool:
        if (state := self._next(self._states[-1], token)) is not None:
            self._states.append(state)
        return state is not None

    def rollback(self, count: int) -> None:
        del self._states[-count:]

    def forced(self) -> str:
        text = ""
        state = self._states[-1]
        while len(text) < _MOST_FORCED:
            steps = ((char, self._next(state, token)) for char, token in self._chars.items())
            allowed = ((char, after) for char, after in steps if after is not None)
            first_two = list(islice(allowed, 2))
            if len(first_two) != 1:
                break
            char, state = first_two[0]
            text += char
        return text
