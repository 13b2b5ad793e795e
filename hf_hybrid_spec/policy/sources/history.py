"""Earlier outputs: the part of the suffix cache that outlives a call."""

import hashlib
import json
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import numpy as np

from hf_hybrid_spec.policy.sources.history_file import Contents
from hf_hybrid_spec.policy.sources.recycled import RecycledTokens, records_of
from hf_hybrid_spec.policy.sources.siblings import Family
from hf_hybrid_spec.policy.sources.suffix_index import END, SuffixIndex
from hf_hybrid_spec.storage.files import PathLike, write_file


class HistoryStore:
    """What a History holds."""

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self._lock = threading.Lock()
        self.dependents = WeakSet[Any]()  # cleared with it, for as long as they live
        self.folders: dict[Path, Any] = {}  # that hold its text. They may outlive their generators.
        self.clear()

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            state = vars(self) | {"index": self.index.copy()}
        del state["_lock"], state["dependents"], state["folders"], state["_families"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock(), dependents=WeakSet(), folders={})
        self._families = WeakValueDictionary[int, Family]()
        self.index.sort()

    def load(self, contents: Contents) -> None:
        self.index = SuffixIndex(contents.tokens)
        self.index.sort()
        self.recycled = RecycledTokens(contents.max_tokens, records_of(contents.recycled))
        self._tokenizers = frozenset(contents.tokenizers)
        self._loaded = True

    def to_bytes(self, tokenizer: Any) -> bytes:
        with self._lock:
            names = sorted(self._tokenizers or filter(None, [fingerprint(tokenizer)]))
            contents = Contents(self.max_tokens, names, self.index.tokens, self.recycled.entries())
        return contents.to_bytes()

    def clear(self) -> None:
        with self._lock:
            self.index = SuffixIndex()
            self.recycled = RecycledTokens(self.max_tokens)
            self._tokenizers = frozenset[str]()  # fingerprints of those that wrote it
            self._loaded = False
            self._families = WeakValueDictionary[int, Family]()  # by the hash of their prompt
        for dependent in [*self.dependents, *self.folders.values()]:
            dependent.clear()

    def add(self, texts: Iterable[list[int]], since: RecycledTokens | None = None) -> None:
        """Add `texts`, unless the store has been cleared after `since` was its `recycled`."""
        tokens: list[int] = []
        for ids in filter(None, texts):
            tokens += ids[1 - self.max_tokens :]
            tokens.append(END)
        with self._lock:
            if since is not None and since is not self.recycled:
                return
            # Room is made first, so that an interruption cannot leave it over its cap.
            if (excess := len(self.index) + len(tokens) - self.max_tokens) > 0:
                self.index.forget(excess)
            if (excess := len(tokens) - self.max_tokens) > 0:
                del tokens[: tokens.index(END, excess - 1) + 1]
            self.index.extend(tokens)

    def family_of(self, prompt: Sequence[int]) -> Family:
        """The answers to this prompt that are being written now."""
        key = hash(tuple(prompt))
        with self._lock:
            return self._families.setdefault(key, Family())

    def admit(self, tokenizer: str | None) -> None:
        """Note a tokenizer's fingerprint. Only a history that was never stored may mix them."""
        if tokenizer is None or tokenizer in self._tokenizers:
            return
        with self._lock:
            if self._loaded and self._tokenizers - {tokenizer}:
                raise ValueError(
                    "This `history` was saved with another tokenizer, so its ids mean nothing to "
                    "this model. Start a new History, or clear() this one."
                )
            self._tokenizers |= {tokenizer}


class History:
    """What earlier calls wrote, for later calls to draft from. Threads may share one.

    It holds at most `max_tokens` tokens, counting one more for each text, and forgets the oldest
    texts first.
    """

    def __init__(self, max_tokens: int = 1_000_000) -> None:
        self._store = HistoryStore(_checked_size(max_tokens))

    @property
    def max_tokens(self) -> int:
        return self._store.max_tokens

    @max_tokens.setter
    def max_tokens(self, value: int) -> None:
        self._store.max_tokens = _checked_size(value)
        self._store.add([])  # which forgets what no longer fits

    def __len__(self) -> int:
        return len(self._store.index)

    def __bool__(self) -> bool:
        return True

    def clear(self) -> None:
        """Forget everything, including what calls that are still running go on to write."""
        self._store.clear()

    def warm(self, texts: str | Iterable[str | Sequence[int]], tokenizer: Any = None) -> None:
        """Add texts, or lists of token ids, as if the model had written them."""
        if isinstance(texts, str):
            texts = [texts]
        ids = [_token_ids(text, tokenizer) for text in texts]
        self._store.admit(fingerprint(tokenizer))
        self._store.add(ids)
        self._store.index.sort()

    def save(self, path: PathLike, tokenizer: Any = None) -> None:
        """Write one safetensors file, whole or not at all. It holds the text of the outputs.

        The file names the tokenizer that the history was used with, or else the one given here.
        """
        path = Path(path)
        if path.exists():
            try:
                Contents.read(path)
            except (OSError, ValueError):
                raise ValueError(
                    f"{path} exists and is not a history; delete it, or choose another `path`."
                ) from None
        write_file(path, self._store.to_bytes(tokenizer))

    @classmethod
    def load(cls, path: PathLike, tokenizer: Any = None) -> "History":
        """Read what `save` wrote. Another tokenizer is refused: here if given, or on first use."""
        try:
            contents = Contents.read(Path(path))
            history = cls(contents.max_tokens)
        except ValueError as error:
            raise ValueError(f"Cannot load a `history` from {path}: {error}.") from error
        history._store.load(contents)
        history._store.admit(fingerprint(tokenizer))
        return history


def store_of(history: History) -> HistoryStore:
    return history._store


def fingerprint(tokenizer: Any) -> str | None:
    """A hash of a sample of the vocabulary. Tokens added to it later do not count."""
    if tokenizer is None:
        return None
    ids = list(range(0, tokenizer.vocab_size, max(tokenizer.vocab_size // 2000, 1)))
    tokens = json.dumps([tokenizer.vocab_size, tokenizer.convert_ids_to_tokens(ids)])
    return hashlib.sha256(tokens.encode()).hexdigest()[:16]


def _checked_size(max_tokens: Any) -> int:
    if not isinstance(max_tokens, int | np.integer) or max_tokens < 2:
        raise ValueError(
            f"`max_tokens` must be an integer of at least 2, not {max_tokens!r}. "
            "To keep no history, give the generator `history=False`."
        )
    return int(max_tokens)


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
