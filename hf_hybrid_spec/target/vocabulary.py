"""Finding a model's tokenizer, comparing two, and spelling the middle of a text."""

import functools
import logging
from typing import Any

from transformers import AutoTokenizer

MAX_PADDING = 1024  # rows by which embeddings for one tokenizer are known to differ
_logger = logging.getLogger(__name__)


@functools.lru_cache(maxsize=8)
def find_tokenizer(name_or_path: str) -> Any:
    """The tokenizer stored with a model, if it is on this machine. Nothing is downloaded."""
    if not name_or_path:
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name_or_path, local_files_only=True, trust_remote_code=False
        )
    except Exception:  # whatever the cause, a tokenizer only refines the estimates
        _logger.debug("No tokenizer found for %s.", name_or_path, exc_info=True)
        return None
    return tokenizer if has_vocabulary(tokenizer) else None


def has_vocabulary(tokenizer: Any) -> bool:
    """With no tokenizer files, Transformers may build one that has only special tokens."""
    return len(tokenizer) > len(tokenizer.all_special_ids) + 1


@functools.lru_cache(maxsize=8)
def same_tokens(tokenizer: Any, other: Any) -> bool:
    shared = min(tokenizer.vocab_size, other.vocab_size)
    sample = list(range(0, shared, max(shared // 500, 1)))
    ours, theirs = tokenizer.convert_ids_to_tokens(sample), other.convert_ids_to_tokens(sample)
    # A base model and its chat model may name a few special tokens differently.
    return sum(a != b for a, b in zip(ours, theirs, strict=True)) <= len(sample) // 50


def check_same_tokens(tokenizer: Any, small: Any, argument: str) -> None:
    theirs = find_tokenizer(small.name_or_path)
    if theirs is not None and not same_tokens(tokenizer, theirs):
        raise mismatch(small, argument)


def mismatch(small: Any, argument: str, advice: str | None = None) -> ValueError:
    advice = advice or f"Choose a model from the target's family, or leave `{argument}` out."
    return ValueError(
        f"`{argument}` ({small.name_or_path or type(small).__name__}) has another tokenizer than "
        f"the target. {advice}"
    )


class Speller:
    """Converts the middle of a text. Tokenizers treat a start otherwise, so a lead goes first.

    A text is spelled after the first of `leads` that it does not merge with.
    """

    def __init__(self, tokenizer: Any, *leads: str) -> None:
        self._tokenizer = tokenizer
        self._size = len(tokenizer)
        self._leads = {lead: self._ids(lead) for lead in leads}
        self._lead = self._leads[leads[0]]
        self._skip = len(tokenizer.decode(self._lead))
        self._known: dict[str, list[tuple[int, int]]] = {}

    def encode(self, text: str) -> list[int]:
        for lead, lead_ids in self._leads.items():
            tokens = self._ids(lead + text)
            if tokens[: len(lead_ids)] == lead_ids:
                return tokens[len(lead_ids) :]
        return self._ids(text)

    def decode(self, tokens: list[int]) -> str:
        known = self._lead + [token for token in tokens if token < self._size]
        return self._tokenizer.decode(known, clean_up_tokenization_spaces=False)[self._skip :]

    def tokens_with_ends(self, text: str) -> list[tuple[int, int]]:
        """Each token of a short `text`, with the number of characters spelled by its end."""
        if text not in self._known:
            ids = self.encode(text)
            self._known[text] = [
                (token, len(self.decode(ids[:count]))) for count, token in enumerate(ids, 1)
            ]
        return self._known[text]

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
