"""Holding an answer to a grammar with llguidance. Drafts follow it through hf/grammars.py."""

import functools
import json
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.data import schemas
from hf_hybrid_spec.engine.sampler import only_allowed
from hf_hybrid_spec.policy.draft import Path
from hf_hybrid_spec.storage.extras import import_extra

# JSON is written on one line. Where space is free, a small model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Unenforceable(ValueError):
    """A schema or pattern that llguidance cannot compile, or that leaves an answer no way on."""

    def __init__(self, error: str) -> None:
        super().__init__(f"the constraint cannot be enforced: {error.splitlines()[0]:.300}")


def answer_rule(schema: Any, is_strict: bool = True) -> str:
    """The rule for a whole answer that must fit a schema."""
    schemas.check_constrains(schema)
    return json_rule(schema, is_strict)


def json_rule(schema: dict[str, Any], is_strict: bool = True) -> str:
    """The rule, in Lark's syntax, for JSON that fits `schema`.

    Unless it is strict, keywords that cannot be enforced are passed over.
    """
    schemas.check_limits(schema)
    options = _LAYOUT | {"lenient": not is_strict, "coerce_one_of": not is_strict}
    return _checked(f"%json {json.dumps(schema | {'x-guidance': options})}")


def regex_rule(pattern: Any) -> str:
    if not (isinstance(pattern, str) and pattern):
        raise ValueError("it must be a regular expression, as text")
    return _checked(f"/{import_extra('llguidance', 'schema').regex_to_lark(pattern)}/")


def lark_rule(grammar: str) -> str:
    """A whole grammar in Lark's syntax, as a part of another."""
    return _checked(f"%lark {{\n{grammar}\n}}")


def choice_rule(choices: Any) -> str:
    if not (isinstance(choices, list) and choices and all(isinstance(c, str) for c in choices)):
        raise ValueError("it must be a list of texts")
    spelled = ("".join(f"\\x{{{ord(character):x}}}" for character in text) for text in choices)
    return _checked(f"/(?:{'|'.join(spelled)})/")


def grammar_of_rule(rule: str | None) -> str | None:
    return None if rule is None else f"start: {rule}"


@functools.lru_cache(128)  # agents send the same tools, and rows the same schema, again and again
def _checked(rule: str) -> str:
    """Return `rule` if it compiles. With no tokenizer, a mistake shows before a model is loaded."""
    if error := import_extra("llguidance", "schema").LLMatcher.validate_grammar(f"start: {rule}"):
        raise Unenforceable(error)
    return rule


def read_vocabulary(tokenizer: Any, size: int, eos: list[int]) -> Any:
    """llguidance's own view of the tokens' bytes, which takes about a second to make."""
    library = import_extra("llguidance", "schema")
    size = max(size, len(tokenizer))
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
        self._tokenizer = tokenizer
        self.tokens = [text.encode() for text in texts]
        self.special_token_ids = [*tokenizer.all_special_ids, *broken]
        self.eos_token_id = eos[0] if eos else 0
        self.bos_token_id = None

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


def new_matcher(vocabulary: Any, grammar: str) -> Any:
    return import_extra("llguidance", "schema").LLMatcher(vocabulary, grammar, log_level=0)


class Constraint:
    """A logits processor, and a `Masker`, that leaves one row only what its grammar allows."""

    def __init__(self, fresh_matcher: Any) -> None:
        """The rows that have one grammar copy one matcher, so that it is compiled once."""
        self.matcher = fresh_matcher.deep_copy()
        self.start = math.inf  # the prompt's length; the first call shows it, if it is not set
        self._consumed = 0  # how many tokens of the answer the matcher has seen
        self._check()

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self.start = min(self.start, ids.shape[1])
        self._consume(ids[0, int(self.start) + self._consumed :].tolist())
        mask = torch.frombuffer(bytearray(self.matcher.compute_bitmask()), dtype=torch.uint8)
        self._check()
        return only_allowed(mask[None].to(scores.device), scores)

    def masks(self, output: list[int], paths: list[Path]) -> np.ndarray | None:
        """A path that the grammar forbids is never reached, so anything may follow it."""
        self._consume(output[self._consumed :])
        scout, masks = self.matcher.deep_copy(), {}
        taken: Path = ()  # the tokens by which the scout is ahead
        for path in sorted(paths):  # so each follows its parent or a sibling's subtree
            if path and path[:-1] not in masks:
                continue
            if extra := len(taken) - len(path[:-1]):
                scout.rollback(extra)
            taken = path[:-1]
            if not path or scout.try_consume_tokens([path[-1]]):
                taken = path
                masks[path] = scout.compute_bitmask()
        if scout.is_error():  # the row will meet the error in a call, if it does come that far
            return None
        size = len(masks[()])
        anything, padding = b"\xff" * size, bytes(-size % 8)
        joined = b"".join(masks.get(path, anything) + padding for path in paths)
        return np.frombuffer(joined, np.int64).reshape(len(paths), -1)

    def _consume(self, tokens: list[int]) -> None:
        if tokens:
            self.matcher.consume_tokens(tokens)
            self._consumed += len(tokens)

    def _check(self) -> None:
        if self.matcher.is_error():
            raise Unenforceable(self.matcher.get_error())
