"""How much a model is to reason, as its chat template or a budget of tokens can tell it."""

from dataclasses import dataclass
from typing import Any

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096}  # where the template knows no effort


@dataclass(frozen=True)
class Thinking:
    """What a request asks for. None leaves each to the model."""

    is_on: bool | None = None
    effort: str | None = None
    budget: int | None = None  # in tokens

    @classmethod
    def of_effort(cls, effort: str | None, budget: int | None) -> "Thinking":
        return cls(effort != "none" if effort else None, effort or None, budget)

    def variables(self) -> dict[str, Any]:
        """For a chat template, which may know any of them."""
        named = {
            "enable_thinking": self.is_on,
            "thinking": self.is_on,
            "reasoning_effort": self.effort,
            "thinking_budget": self.budget,
        }
        return {name: value for name, value in named.items() if value is not None}

    def most_tokens(self, template_source: str) -> int | None:
        if self.effort == "none":
            return 0
        if self.budget is not None or "reasoning_effort" in template_source:
            return self.budget
        return _BUDGETS.get(self.effort or "")
