"""A model that a server runs, and what is known of it."""

import copy
import functools
import json
from typing import Any

from transformers import AutoProcessor, PreTrainedTokenizerBase

from hf_hybrid_spec.backends.cpu.loading import load_for_decoding
from hf_hybrid_spec.dialects.forms import Dialect
from hf_hybrid_spec.dialects.learning import THINKING_ON, learn
from hf_hybrid_spec.dialects.marks import AddedTokens
from hf_hybrid_spec.hf.vocabulary import Vocabulary
from hf_hybrid_spec.serving.template import Template
from hf_hybrid_spec.target.adapters import adapted_twin
from hf_hybrid_spec.target.loading import base_of, loading, with_generation_config
from hf_hybrid_spec.target.model import position_limit
from hf_hybrid_spec.target.notices import warn

_ABOUT_THINKING = {*THINKING_ON, "reasoning_effort", "thinking_budget"}


class Served:
    def __init__(self, name: str, tokenizer: Any, dtype: str | None, device: str | None) -> None:
        self.name = name  # by which requests ask for it
        self.tokenizer, self.added = tokenizer, AddedTokens(tokenizer)
        with loading("--model", name):
            # None if the model takes only text.
            self.processor = _load_processor(base_of(name) or name)
        self._learned = functools.lru_cache(16)(self._learn)
        self._take(load_for_decoding(name, "--model", dtype, device))

    @property
    def response_template(self) -> Any:
        return getattr(self.tokenizer, "response_template", None)

    def with_adapter(self, name: str, folder: str) -> "Served":
        """The model with a PEFT adapter, under another name. The two share their weights."""
        adapted = copy.copy(self)
        adapted.name = name
        with loading("--adapter", folder):
            adapted._take(with_generation_config(adapted_twin(self.model, folder), folder))
        return adapted

    def template(self, options: dict[str, Any]) -> Template:
        return Template(self.tokenizer, self.processor, options)

    def dialect(self, options: dict[str, Any]) -> Dialect:
        """That of the chat template under these variables, which may change the form of a call."""
        others = {name: value for name, value in options.items() if name not in _ABOUT_THINKING}
        return self._learned(self.template({}).chat_template, json.dumps(others, sort_keys=True))

    def _learn(self, source: str, options: str) -> Dialect:
        template = self.template(json.loads(options) | THINKING_ON)
        return learn(template.render, source, self.added, self.response_template)

    def _take(self, model: Any) -> None:
        self.model = model
        self.vocabulary = Vocabulary(model, self.tokenizer, self.added.among(self.dialect({}).ends))
        self.context = position_limit(model.config)  # the most tokens of a prompt and answer


def _load_processor(name: str) -> Any:
    try:
        processor = AutoProcessor.from_pretrained(name, trust_remote_code=False)
    except (ImportError, OSError, ValueError) as error:
        warn(f"Only text can be served, as the model's processor does not load: {error}")
        return None
    return None if isinstance(processor, PreTrainedTokenizerBase) else processor
