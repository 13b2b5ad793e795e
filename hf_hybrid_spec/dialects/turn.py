"""One answer that a model is about to write: its dialect, its tools, and where the prompt ends."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hf_hybrid_spec.dialects import stock
from hf_hybrid_spec.dialects.forms import Dialect, squeezed
from hf_hybrid_spec.dialects.grammar import grammar_for
from hf_hybrid_spec.dialects.marks import AddedTokens, Marks
from hf_hybrid_spec.dialects.parser import Parser
from hf_hybrid_spec.dialects.tools import Tools
from hf_hybrid_spec.hf.thinking import ThinkingBudget

_TAIL = 400  # characters, which hold any markers that a prompt ends with


@dataclass(frozen=True)
class Turn:
    """Without a dialect, the answer is plain text."""

    tokenizer: Any
    added: AddedTokens
    dialect: Dialect = field(default_factory=Dialect)
    tools: Tools = field(default_factory=Tools)
    prompt: str = ""
    is_stock: bool = False  # whether the tokenizer's `response_template` is to parse it

    @property
    def is_reasoning(self) -> bool:
        """Whether the prompt has opened the reasoning."""
        reasoning = self.dialect.reasoning
        return reasoning is not None and self.may_reason and self._follows(reasoning.opening)

    @property
    def may_reason(self) -> bool:
        """Some closing tags end any message, and so say nothing when a prompt ends with them."""
        reasoning = self.dialect.reasoning
        if reasoning is None or self._follows(self.dialect.text_opening):
            return False
        is_paired = "/" in reasoning.closing
        return not self._follows(("" if is_paired else reasoning.opening) + reasoning.closing)

    @property
    def ends(self) -> set[int]:
        return self.added.among(self.dialect.ends)

    def marks(self, stops: Sequence[str] = ()) -> Marks:
        markers = self._rest.markers()
        if self.is_stock:
            markers = (stock.markers_in(self.tokenizer.response_template),)
        return Marks(self.added, markers, stops)

    def new_parser(self, marks: Marks, streams: bool) -> Parser | stock.StockParser:
        if self.is_stock:
            return stock.StockParser(self.tokenizer, marks, self.prompt, self.tools)
        return Parser(self._rest, marks, self.tools, self.is_reasoning, streams)

    def grammar(self, answer_rule: str | None) -> str:
        """In Lark's syntax: any reasoning, and then calls, or text that follows the rule if any.

        It raises `Inexpressible` if the dialect's calls cannot be held to a strict schema.
        """
        return grammar_for(self._rest, self.marks(), self.tools, answer_rule, self.is_reasoning)

    def thinking_budget(self, prompt_length: int, tokens: int) -> ThinkingBudget | None:
        """The processor that closes the reasoning after so many tokens, if there can be any."""
        reasoning = self._rest.reasoning
        if reasoning is None:
            return None
        opening = "" if self.is_reasoning else reasoning.opening
        return ThinkingBudget(self.tokenizer, prompt_length, tokens, opening, reasoning.closing)

    @property
    def _rest(self) -> Dialect:
        """The dialect without what the prompt has settled, or has written already."""
        dialect, written = self.dialect, self.dialect.text_opening
        if not self.may_reason:
            dialect = replace(dialect, reasoning=None)
        if self._follows(written):
            calls = (replace(f, opening=f.opening.removeprefix(written)) for f in dialect.calls)
            dialect = replace(dialect, text_openings=(), calls=tuple(calls))
        return dialect

    def _follows(self, marker: str) -> bool:
        return bool(marker.strip()) and squeezed(self.prompt[-_TAIL:]).endswith(squeezed(marker))
