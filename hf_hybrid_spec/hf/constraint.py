"""Holding an answer to a grammar with llguidance. Drafts follow it through hf/grammars.py."""

import functools
import json
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.storage.extras import import_extra

# JSON is written on one line. Where space is free, a small model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: dict[str, Any], is_strict: bool = True) -> str:
    """In Lark's syntax. Unless it is strict, keywords that cannot be enforced are passed over."""
    options = _LAYOUT | {"lenient": not is_strict, "coerce_one_of": not is_strict}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def schema_grammar(schema: dict[str, Any], is_strict: bool = True) -> str:
    """It is checked without a tokenizer, so that a mistake shows before a model is loaded."""
    return _checked(f"start: {json_rule(schema, is_strict)}")


@functools.lru_cache(128)  # agents send the same tools, and rows the same schema, again and again
def _checked(grammar: str) -> str:
    if error := import_extra("llguidance", "schema").LLMatcher.validate_grammar(grammar):
        raise _unenforceable(error)
    return grammar


def _unenforceable(error: str) -> ValueError:
    return ValueError(f"the schema cannot be enforced: {error.splitlines()[0]:.300}")


def read_vocabulary(tokenizer: Any, size: int, eos: list[int]) -> Any:
    """llguidance's own view of the tokens' bytes, which takes about a second to make."""
    library, size = import_extra("llguidance", "schema"), max(size, len(tokenizer))
    try:
        return import_extra("llguidance.hf", "schema").from_tokenizer(tokenizer, size, eos or None)
    except ValueError:  # it reads only byte-level and SentencePiece vocabularies by itself
        spelled = library.TokenizerWrapper(_Spelled(tokenizer, eos))
        return library.LLTokenizer(spelled, size, eos or None)


class _Spelled:
    """Any tokenizer, as llguidance wraps it. A part of a character is never chosen."""

    def __init__(self, tokenizer: Any, eos: list[int]) -> None:
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        broken = (token for token, text in enumerate(texts) if "\ufffd" in text)
        self.tokens, self._tokenizer = [text.encode() for text in texts], tokenizer
        self.special_token_ids = [*tokenizer.all_special_ids, *broken]
        self.eos_token_id, self.bos_token_id = next(iter(eos), 0), None

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


class Constraint:
    """A logits processor for one row."""

    def __init__(self, vocabulary: Any, grammar: str) -> None:
        library = import_extra("llguidance", "schema")
        self.matcher = library.LLMatcher(vocabulary, grammar, log_level=0)
        self._columns: int | None = None  # that the matcher has seen
        self._check()

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if self._columns is not None:
            self.matcher.consume_tokens(ids[0, self._columns :].tolist())
        self._columns = ids.shape[1]
        allowed = torch.frombuffer(bytearray(self.matcher.compute_logit_bias()), dtype=torch.uint8)
        self._check()
        return scores.masked_fill(allowed[: scores.shape[1]].to(scores.device) == 0, -torch.inf)

    def _check(self) -> None:
        if self.matcher.is_error():
            raise _unenforceable(self.matcher.get_error())
