"""What requests need to know of a model's tokens: which exist, and which end an answer."""

from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any

import torch

from hf_hybrid_spec.hf.arguments import Arguments
from hf_hybrid_spec.hf.constraint import Constraint, new_matcher, read_vocabulary
from hf_hybrid_spec.hf.errors import RequestError
from hf_hybrid_spec.hf.plain import eos_ids


class Vocabulary:
    def __init__(self, model: Any, tokenizer: Any, turn_ends: Iterable[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._size = model.config.get_text_config(decoder=True).vocab_size
        self._eos = eos_ids(model.generation_config)
        # A grammar must allow the token with which a chat model ends its turn.
        self._grammar_ends = sorted(self._eos | {tokenizer.eos_token_id, *turn_ends} - {None})
        self._matcher = lru_cache(8)(lambda grammar: new_matcher(self.spellings, grammar))

    @cached_property
    def spellings(self) -> Any:
        """The bytes of each token, as llguidance's tokenizer."""
        return read_vocabulary(self._tokenizer, self._size, self._grammar_ends)

    def eos_under(self, settings: dict[str, Any]) -> set[int]:
        """The tokens that end an answer, where these settings change the generation config."""
        given = settings.get("eos_token_id")
        return self._eos if given is None else set(torch.as_tensor(given).flatten().tolist())

    def end_also_at(self, settings: dict[str, Any], tokens: Iterable[int]) -> None:
        ends = self.eos_under(settings)
        if not ends.issuperset(tokens):
            settings["eos_token_id"] = sorted({*ends, *tokens})

    def check_tokens(self, name: str, tokens: Iterable[int]) -> None:
        if not all(0 <= token < self._size for token in tokens):
            raise RequestError(name, f"token ids run from 0 to {self._size - 1}")

    def constrain(self, arguments: Arguments, grammar: str | None) -> None:
        """Hold an answer to a grammar in Lark's syntax, if there is one."""
        if grammar is None:
            return
        if not self._grammar_ends:
            raise ValueError("this model has no token with which to end an answer")
        arguments.processors.append(Constraint(self._matcher(grammar)))
        ends = sorted({*self._grammar_ends, *self.eos_under(arguments.settings)})
        # `min_new_tokens` wins over a checkpoint's `min_length`, which would forbid the end.
        arguments.settings |= {"eos_token_id": ends, "min_new_tokens": 0}
