"""The one model that a server runs, and what is known of it."""

from typing import Any

from transformers import AutoProcessor, PreTrainedTokenizerBase

from hf_hybrid_spec.backends.cpu.loading import load_for_decoding
from hf_hybrid_spec.hf.errors import RequestError
from hf_hybrid_spec.hf.vocabulary import Vocabulary
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.loading import base_of, loading
from hf_hybrid_spec.target.model import position_limit
from hf_hybrid_spec.target.notices import warn


class Served:
    def __init__(self, name: str, tokenizer: Any, dtype: str | None, device: str | None) -> None:
        self.name = name
        self.tokenizer = tokenizer
        with loading("--model", name):
            # None if the model takes only text.
            self.processor = _load_processor(base_of(name) or name)
        self.model = load_for_decoding(name, "--model", dtype, device)
        self.vocabulary = Vocabulary(self.model, tokenizer)
        self.context = position_limit(self.model.config)  # the most tokens of a prompt and answer
        # How the model's tool calls and reasoning are written, if Transformers knows.
        self.response_template: Any = getattr(tokenizer, "response_template", None)
        if not self.response_template:
            self.response_template = compat.response_template(self.model.config.model_type)

    def check_name(self, name: Any) -> None:
        if name and name != self.name:
            raise RequestError("model", f"this server has only {self.name!r}", "model_not_found")


def _load_processor(name: str) -> Any:
    try:
        processor = AutoProcessor.from_pretrained(name, trust_remote_code=False)
    except (ImportError, OSError, ValueError) as error:
        warn(f"Only text can be served, as the model's processor does not load: {error}")
        return None
    return None if isinstance(processor, PreTrainedTokenizerBase) else processor
