"""One row's text so far, and what can be copied or recycled after it."""

from collections.abc import Sequence

from hf_hybrid_spec.policy.draft import ROOT, Hint, Id, Outcome, TopK
from hf_hybrid_spec.policy.sources.grammar import Grammar
from hf_hybrid_spec.policy.sources.history import History, store_of
from hf_hybrid_spec.policy.sources.prediction import Prediction
from hf_hybrid_spec.policy.sources.recycled import Context, RecycledTokens
from hf_hybrid_spec.policy.sources.siblings import Sibling
from hf_hybrid_spec.policy.sources.suffix_index import END, Match, Storage, SuffixIndex


class Request:
    """One prompt and its output so far. Whoever runs the target appends to `tokens`."""

    def __init__(
        self,
        id: Id,
        prompt: Sequence[int],
        budget: int,
        history: History | None,
        prediction: Sequence[Sequence[int]] = (),
        grammar: Grammar | None = None,
    ) -> None:
        """`prediction` holds texts that the output may copy, likeliest from their start."""
        self.id = id
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.budget = budget  # the most new tokens that the call allows
        self._tops: list[TopK] = []
        self._unread: Outcome | None = None  # whose likeliest tokens have yet to join `_tops`
        self._history = None if history is None else store_of(history)
        self._index = SuffixIndex()
        self._prediction = Prediction(prediction) if any(map(len, prediction)) else None
        self._grammar = grammar
        self.recycled = RecycledTokens() if self._history is None else self._history.recycled
        self._sibling: Sibling | None = None
        if self._history is not None:
            self._sibling = Sibling(self._history.family_of(prompt), self.tokens)

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def tops(self) -> list[TopK]:
        """The target's likeliest tokens in each new token's place."""
        self.unpack_tops()
        return self._tops

    @property
    def context(self) -> Context:
        return self._context_at(len(self.tokens))

    def index_text(self) -> None:
        """Index the text so far and the history, which the first draft would otherwise have to."""
        self._updated_index().sort()
        if self._history is not None:
            self._history.index.sort()

    def matches(self, limit: int) -> tuple[list[Match], list[Match]]:
        """Matches in this request's own text, and in earlier outputs."""
        earlier = [] if self._history is None else self._history.index.matches(self.tokens, limit)
        return self._updated_index().matches(self.tokens, limit), earlier

    def copied(self) -> int:
        """How many of the output's last tokens follow a text that drafts could go on with."""
        in_request, earlier = self.matches(1)
        predicted = [] if self._prediction is None else self._prediction.matches(self.tokens)
        lengths = (match.length for match in (*in_request, *earlier, *predicted))
        return min(max(lengths, default=0), self.generated)

    def storages(self) -> tuple[Storage, Storage | None]:
        """The indexes of this request's text and of earlier outputs, for native code."""
        earlier = None if self._history is None else self._history.index.storage
        return self._updated_index().storage, earlier

    def hints(self, max_depth: int) -> list[Hint]:
        return [] if self._prediction is None else self._prediction.hints(self.output, max_depth)

    def hints_of_siblings(self, max_depth: int) -> list[Hint]:
        return [] if self._sibling is None else self._sibling.hints(max_depth)

    def grammar(self) -> Grammar | None:
        """The request's grammar, moved to the end of the output, or None if none holds there."""
        return self._grammar if self._grammar and self._grammar.catch_up(self.output) else None

    def learn(self, outcome: Outcome, recycle: bool) -> None:
        """Keep the target's likeliest tokens from the pass that emitted the last `tokens`."""
        if recycle:
            self.recycled.update(self._context_at(len(self.tokens) - len(outcome.tokens)), outcome)
        self.unpack_tops()
        self._unread = outcome

    def unpack_tops(self) -> None:
        """Bring `tops` up to date, which reading it or the next `learn` would otherwise do."""
        outcome = self._unread
        if outcome is not None:
            nodes = [ROOT, *outcome.path][: len(outcome.tokens)]
            self._tops += [outcome.tops.get(node, {}) for node in nodes]
            self._unread = None

    def finish(self, length: int | None = None) -> None:
        """Hand the first `length` new tokens to the history, unless that was cleared meanwhile."""
        if self._sibling is not None:
            self._sibling.leave()
        if self._history is not None:
            self._history.add([self.output[:length]], self.recycled)

    def _context_at(self, end: int) -> Context:
        first, second, third = (END, END, END, *self.tokens[max(end - 3, 0) : end])[-3:]
        return first, second, third

    def _updated_index(self) -> SuffixIndex:
        self._index.extend(self.tokens[len(self._index) :])
        return self._index
