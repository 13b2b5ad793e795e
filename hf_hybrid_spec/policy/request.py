"""One row's text so far, and what can be copied or recycled after it."""

from collections.abc import Sequence

from hf_hybrid_spec.policy.draft import ROOT, Outcome, TopK
from hf_hybrid_spec.policy.sources.history import History
from hf_hybrid_spec.policy.sources.recycled import Context, RecycledTokens
from hf_hybrid_spec.policy.sources.suffix_index import END, Match, SuffixIndex


class Request:
    """The state of one row for the length of one call."""

    def __init__(self, prompt: Sequence[int], budget: int, history: History | None) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.budget = budget  # the most new tokens that the call allows
        self.recycled = RecycledTokens() if history is None else history._recycled
        self.tops: list[TopK] = []  # the target's likeliest tokens in each new token's place
        self._history = history
        self._index = SuffixIndex()

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def context(self) -> Context:
        first, second, third = (END, END, END, *self.tokens[-3:])[-3:]
        return first, second, third

    def matches(self, limit: int) -> tuple[list[Match], list[Match]]:
        """Matches in this request's own text, and in earlier outputs."""
        if len(self._index) < len(self.tokens):
            self._index = self._index.extended(self.tokens[len(self._index) :])
        earlier = [] if self._history is None else self._history._index.matches(self.tokens, limit)
        return self._index.matches(self.tokens, limit), earlier

    def advance(self, outcome: Outcome, recycle: bool) -> None:
        if recycle:
            self.recycled.update(self._tops_by_context(outcome))
        self.tokens += outcome.tokens
        nodes = [ROOT, *outcome.path][: len(outcome.tokens)]
        self.tops += [outcome.tops.get(node, {}) for node in nodes]

    def finish(self, length: int | None = None) -> None:
        """Hand the first `length` new tokens to the history, unless that was cleared meanwhile."""
        if self._history is not None and self._history._recycled is self.recycled:
            self._history.warm([self.tokens[self.prompt_length :][:length]])

    def _tops_by_context(self, outcome: Outcome) -> list[tuple[Context, TopK]]:
        contexts = {ROOT: self.context}
        draft = outcome.draft
        for node, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True)):
            contexts[node] = (*contexts[parent][1:], token)
        # The accepted nodes go last, so that text which was really written wins.
        accepted = [ROOT, *outcome.path]
        nodes = [*(outcome.tops.keys() - accepted), *accepted]
        return [(contexts[node], outcome.tops[node]) for node in nodes if node in outcome.tops]
