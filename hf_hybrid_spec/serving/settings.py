"""What a request may set through Transformers' `generation_config`.

All clients share one model, so only settings that belong to one row are admitted. Others, such as
`assistant_early_exit` or `cache_implementation`, change the model or choose what runs on it.
"""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from transformers import GenerationConfig

from hf_hybrid_spec.hf.errors import RequestError, blaming
from hf_hybrid_spec.serving import limits

FIELD = "generation_config"
# These are also fields of a request, and are checked as those.
AS_FIELDS = ("temperature", "top_p", "top_k", "min_p", "seed", "repetition_penalty", "stop_strings")
# A GenerationConfig that is saved as JSON has these, and they ask for nothing.
_BOOKKEEPING = ("transformers_version", "_from_model_config")
_HARMLESS = {"use_cache": True, "num_return_sequences": 1}

Length = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(ge=1, lt=2**31)]
Fraction = Annotated[float, Field(gt=0, le=1)]
Cutoff = Annotated[float, Field(ge=0, lt=1)]
Factor = Annotated[float, Field(ge=1e-3, le=1e3)]
Bias = Annotated[float, Field(ge=-1e30, le=1e30)]
NGram = Annotated[int, Field(ge=0, le=limits.NGRAM_TOKENS)]
Tokens = Annotated[list[int], Field(max_length=limits.LISTED_TOKENS)]
Phrase = Annotated[list[int], Field(min_length=1, max_length=limits.LISTED_TOKENS)]
_PHRASES = Field(min_length=1, max_length=limits.TOKEN_SEQUENCES)


class RowSettings(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="forbid")

    max_new_tokens: Positive | None = None
    max_length: Positive | None = None
    min_new_tokens: Length | None = None
    min_length: Length | None = None
    max_time: Annotated[float, Field(gt=0)] | None = None

    do_sample: bool | None = None
    top_h: Fraction | None = None
    typical_p: Fraction | None = None
    epsilon_cutoff: Cutoff | None = None
    eta_cutoff: Cutoff | None = None
    num_beams: Annotated[int, Field(ge=1, le=limits.BEAMS)] | None = None
    length_penalty: Annotated[float, Field(ge=-10, le=10)] | None = None
    early_stopping: bool | Literal["never"] | None = None

    encoder_repetition_penalty: Factor | None = None
    no_repeat_ngram_size: NGram | None = None
    encoder_no_repeat_ngram_size: NGram | None = None
    exponential_decay_length_penalty: tuple[Length, Factor] | None = None
    renormalize_logits: bool | None = None
    remove_invalid_values: bool | None = None
    sequence_bias: Annotated[list[tuple[Phrase, Bias]], _PHRASES] | None = None
    bad_words_ids: Annotated[list[Phrase], _PHRASES] | None = None
    suppress_tokens: Tokens | None = None
    begin_suppress_tokens: Tokens | None = None

    eos_token_id: int | Tokens | None = None
    forced_eos_token_id: int | Tokens | None = None
    bos_token_id: int | None = None
    forced_bos_token_id: int | None = None
    pad_token_id: int | None = None
    decoder_start_token_id: int | None = None

    def tokens(self) -> Iterator[int]:
        """Every token id that the settings name."""
        for name, value in self:
            if value is not None and name.endswith(("_token_id", "suppress_tokens")):
                yield from value if isinstance(value, list) else [value]
        for phrase in self.bad_words_ids or ():
            yield from phrase
        for phrase, _ in self.sequence_bias or ():
            yield from phrase

    def for_transformers(self) -> dict[str, Any]:
        settings = self.model_dump(exclude_none=True)
        if self.sequence_bias:
            settings["sequence_bias"] = {tuple(phrase): bias for phrase, bias in self.sequence_bias}
        return settings


def read_settings(given: Any, checkpoint: Any) -> tuple[RowSettings, dict[str, Any]]:
    """A request's settings, and apart from them those that stand for its fields.

    A setting that is not admitted may still repeat what the `checkpoint`'s GenerationConfig says,
    since some clients send all of that back.
    """
    with blaming(FIELD):
        settings = {**(json.loads(given) if isinstance(given, str) else given)}
    fields = {name: settings.pop(name, None) for name in AS_FIELDS}
    for name in settings.keys() - RowSettings.model_fields.keys():
        value = settings.pop(name)
        if name not in vars(GenerationConfig()):
            raise RequestError(FIELD, f"it has no setting `{name:.80}`")
        asks_nothing = value in (None, _HARMLESS.get(name, False), getattr(checkpoint, name, None))
        if not (asks_nothing or name in _BOOKKEEPING):
            raise RequestError(FIELD, f"`{name}` is not a setting that one request may make")
    try:
        return RowSettings.model_validate(settings), fields
    except ValidationError as error:
        first = error.errors()[0]
        raise RequestError(FIELD, f"`{first['loc'][0]}`: {first['msg']}") from None
