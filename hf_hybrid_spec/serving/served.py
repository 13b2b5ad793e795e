"""The one model that a server runs, and what is known of it."""

from typing import Any

import transformers
from transformers import AutoProcessor, PreTrainedTokenizerBase

from hf_hybrid_spec.hf.requests import RequestError, TaskMaker
from hf_hybrid_spec.runners.loading import load_for_decoding
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.loading import base_of, loading, stored_config
from hf_hybrid_spec.target.notices import warn


class Served:
    def __init__(self, name: str, tokenizer: Any, dtype: str | None, device: str | None) -> None:
        self.name, self.tokenizer = name, tokenizer
        with loading("--model", name):
            home = base_of(name) or name
            self.processor = _load_processor(home)  # None if the model takes only text
            named = next(iter(stored_config(home).get("architectures") or ()), "")
        kind = compat.decision_model(home) or getattr(transformers, named, None)
        self.model = load_for_decoding(name, "--model", dtype, device, kind)
        self.tasks = TaskMaker(self.model, tokenizer)
        # How the model's tool calls and reasoning are written, if Transformers knows.
        self.response_template = getattr(
            tokenizer, "response_template", None
        ) or compat.response_template(self.model.config.model_type)
        added = getattr(tokenizer, "added_tokens_decoder", {}).items()
        special = {*tokenizer.all_special_ids, *(token for token, own in added if own.special)}
        self.special_tokens = {token: tokenizer.decode([token]) for token in special}

    def is_named(self, name: Any) -> bool:
        """Earlier releases echoed a Hub id with its revision, and clients send that back."""
        return name in (self.name, f"{self.name}@main")

    def check_name(self, name: Any) -> None:
        if name and not self.is_named(name):
            raise RequestError("model", f"this server has only {self.name!r}", "model_not_found")


def _load_processor(name: str) -> Any:
    try:
        processor = AutoProcessor.from_pretrained(name, trust_remote_code=False)
    except (ImportError, OSError, ValueError) as error:
        warn(f"Only text can be served, as the model's processor does not load: {error}")
        return None
    return None if isinstance(processor, PreTrainedTokenizerBase) else processor
