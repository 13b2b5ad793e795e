"""The prompt reader that all commands share."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_hybrid_spec.training.files import read_rows, workload_name


@dataclass(frozen=True)
class Prompt:
    id: str
    workload: str
    messages: list[dict[str, Any]]
    max_new_tokens: int | None = None

    @classmethod
    def from_text(cls, text: str) -> "Prompt":
        return cls("1", "prompt", [{"role": "user", "content": text}])

    def encode(self, tokenizer: Any) -> list[int]:
        """Token ids, through the chat template if the tokenizer has one."""
        if tokenizer.chat_template is None:
            text = "\n".join(message.get("content") or "" for message in self.messages)
            return list(tokenizer(text)["input_ids"])
        encoded = tokenizer.apply_chat_template(
            self.messages, add_generation_prompt=True, return_dict=True
        )
        return list(encoded["input_ids"])

    def budget(self, cap: int | None) -> int:
        """New tokens to generate: the lower of the prompt's own limit and `cap`, or else 256."""
        return min((limit for limit in (self.max_new_tokens, cap) if limit), default=256)


def read_prompts(paths: Iterable[Path], limit: int | None = None) -> list[Prompt]:
    """The first `limit` prompts of each JSON Lines file."""
    return [prompt for path in paths for prompt in _read(path)[:limit]]


def _is_message(message: object) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and isinstance(message.get("content"), str | None)  # a tool call may have none
    )


def _read(path: Path) -> list[Prompt]:
    def parse(row: dict[str, Any], line: int) -> Prompt:
        messages = row.get("messages")
        if messages is None and isinstance(row.get("prompt"), str) and row["prompt"]:
            messages = Prompt.from_text(row["prompt"]).messages
        if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
            raise ValueError('give "prompt" (text) or "messages" (a list of role and content)')
        budget = row.get("max_new_tokens")
        if budget is not None and (type(budget) is not int or budget < 1):
            raise ValueError(f'"max_new_tokens" must be a positive integer, not {budget!r}')
        workload = str(row.get("workload", workload_name(path)))
        return Prompt(str(row.get("id", line)), workload, messages, budget)

    return list(read_rows(path, parse))
