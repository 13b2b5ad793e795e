"""Earlier outputs: the part of the suffix cache that outlives a call."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hf_hybrid_spec.drafting.recycled import RecycledTokens
from hf_hybrid_spec.drafting.suffix_index import END, SuffixIndex


class History:
    """What earlier calls wrote, for later calls to draft from. Threads may share one.

    It holds at most `max_tokens` tokens, counting one more for each text, and forgets the oldest
    texts first.
    """

    def __init__(self, max_tokens: int = 1_000_000) -> None:
        if not isinstance(max_tokens, int | np.integer) or max_tokens < 2:
            raise ValueError(
                f"`max_tokens` must be an integer of at least 2, not {max_tokens!r}. "
                "To keep no history, give the generator `history=False`."
            )
        self.max_tokens = max_tokens
        self._lock = threading.Lock()
        self.clear()

    def __len__(self) -> int:
        return len(self._index)

    def __bool__(self) -> bool:
        return True

    def clear(self) -> None:
        """Forget everything, including what calls that are still running go on to write."""
        with self._lock:
            self._index = SuffixIndex()
            self._recycled = RecycledTokens(self.max_tokens)

    def warm(self, texts: str | Iterable[str | Sequence[int]], tokenizer: Any = None) -> None:
        """Add texts, or lists of token ids, as if the model had written them."""
        tokens: list[int] = []
        for text in [texts] if isinstance(texts, str) else texts:
            ids = _token_ids(text, tokenizer)
            if ids:
                tokens += [*ids[1 - self.max_tokens :], END]
        with self._lock:
            index = self._index.extended(tokens)
            excess = len(index) - self.max_tokens
            if excess > 0:
                longest = index.tokens[excess - 1 :]
                index = index.without_first(excess + int(np.argmax(longest == END)))
            self._index = index


def _token_ids(text: Any, tokenizer: Any) -> list[int]:
    if isinstance(text, str):
        if tokenizer is None:
            raise ValueError("Warming with text needs a `tokenizer`: warm(texts, tokenizer).")
        return list(tokenizer.encode(text, add_special_tokens=False))
    ids = text.tolist() if hasattr(text, "tolist") else text
    if not isinstance(ids, Sequence) or not all(
        isinstance(token, int | np.integer) and 0 <= token < 2**31 for token in ids
    ):
        raise ValueError(
            f"Each item of `texts` must be a string or a list of token ids, not {text!r:.60}. "
            "Put a single list of ids inside a list."
        )
    return list(ids)
