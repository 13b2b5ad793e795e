"""The fields that all protocols share, and what each protocol has to supply."""

import json
import secrets
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field
from transformers import GenerationConfig

from hf_hybrid_spec.data.prompts import prediction_texts, response_schema
from hf_hybrid_spec.hf.constraint import schema_grammar
from hf_hybrid_spec.hf.requests import Request, RequestError, blaming
from hf_hybrid_spec.serving import limits
from hf_hybrid_spec.serving.prompts import Prompt
from hf_hybrid_spec.serving.reply import Event, Reply
from hf_hybrid_spec.serving.served import Served

Json = dict[str, Any]
Budget = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
Stops = Annotated[list[Stop], Field(max_length=limits.STOPS)]
Messages = Annotated[list[Json], Field(min_length=1, max_length=limits.MESSAGES)]
_COLDEST = 1e-5  # a lower temperature is greedy
_WARPERS = ("temperature", "top_p", "top_k", "min_p")
_NOT_SETTINGS = (
    "num_return_sequences",
    "return_dict_in_generate",
)  # they shape generate()'s result


class Call(BaseModel):
    """The body of a request. Fields that it does not list are passed over."""

    model_config = ConfigDict(allow_inf_nan=False)
    # Fields that cannot be honoured, each with the values that ask for nothing, besides null.
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {}
    id_prefix: ClassVar[str]
    default_budget: ClassVar[int] = 8192
    continues_prompt: ClassVar[bool] = False

    model: str | None = None
    stream: bool | None = None
    temperature: Annotated[float, Field(ge=0, le=1e30)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1, le=2**31)] | None = None
    min_p: Share | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-1e30, le=1e30)]] | None = None
    stop: Stops | Stop | None = None
    prediction: Any = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    chat_template_kwargs: Json | None = None
    generation_config: str | Json | None = None  # any settings of Transformers, as JSON
    _asks_to_sample: bool = False

    def prompts(self, served: Served) -> list[Prompt]:
        raise NotImplementedError

    def whole(self, head: Json, replies: list[Reply]) -> Json:
        """`head` has the response's `id`, `created` and `model`."""
        raise NotImplementedError

    def chunks(self, head: Json, replies: list[Reply], event: Event | str) -> Iterator[Json | str]:
        """What a stream sends for an event, or as it "begins" or is "done"."""
        raise NotImplementedError

    def failure(self, head: Json, body: Json) -> Json:
        """What a stream that has begun sends in place of an error response with this body."""
        return body

    def budget(self) -> int | None:
        raise NotImplementedError

    def choices(self) -> int:
        """For each prompt."""
        return 1

    def alternatives(self) -> int | None:
        """How many other tokens to report beside each log probability; None for no report."""
        return None

    def stops(self) -> list[str]:
        return [*filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or [])]

    @classmethod
    def read(cls, body: Json) -> "Call":
        """A setting of `generation_config` that is also a field is checked as that field."""
        for name, harmless in cls.refused.items():
            if body.get(name) not in (None, *harmless):
                raise RequestError(name, "this server does not support it")
        for name in "tools", "response_format", "text", "output_config", "output_format":
            most = limits.TOOLS_CHARACTERS if name == "tools" else limits.SCHEMA_CHARACTERS
            if len(json.dumps(body.get(name), ensure_ascii=False)) > most:
                raise RequestError(name, f"it may have at most {most:,} characters")
        with blaming("generation_config"):
            given = body.get("generation_config") or {}
            settings = {**(json.loads(given) if isinstance(given, str) else given)}
            if unknown := settings.keys() - vars(GenerationConfig()).keys() - {"seed"}:
                raise ValueError(f"it has no setting `{min(unknown)}`")
        fields = {name: settings.pop(name, None) for name in (*_WARPERS, "seed")}
        fields |= {"stop": settings.pop("stop_strings", None)}
        fields |= {"repetition_penalty": settings.pop("repetition_penalty", None)}
        fields |= {name: value for name, value in body.items() if value is not None}
        call = cls.model_validate(fields | {"generation_config": settings})
        call._asks_to_sample = any(body.get(name) is not None for name in _WARPERS)
        return call

    def requests(self, served: Served, prompt: Prompt) -> Iterator[Request]:
        """One for each choice."""
        with blaming("prediction"):
            prediction = () if self.prediction is None else prediction_texts(self.prediction)
            if sum(map(len, prediction)) > limits.PREDICTION_CHARACTERS:
                raise ValueError(f"it may have at most {limits.PREDICTION_CHARACTERS:,} characters")
        settings, own = self._settings(served), served.model.generation_config.max_new_tokens
        budget = settings.pop("max_new_tokens", None)
        if not (budget is None or (type(budget) is int and budget > 0)):
            raise RequestError("generation_config", "`max_new_tokens` must be 1 or more")
        budget = self.budget() or budget or max(own or 0, self.default_budget)
        penalties = self.presence_penalty or 0.0, self.frequency_penalty or 0.0
        has_state = any(penalties) or prompt.grammar or self.alternatives() is not None
        if has_state and (
            settings.get("num_beams", 1) != 1 or "prompt_lookup_num_tokens" in settings
        ):
            reason = "its decoding method does not go with penalties, logprobs or grammars"
            raise RequestError("generation_config", reason)
        request = Request(prompt.ids, budget, settings, *penalties, self.logit_bias or {})
        request = replace(request, grammar=prompt.grammar, media=prompt.media)
        seed = secrets.randbits(63) if self.seed is None else self.seed
        for choice in range(self.choices()):
            own_seed = (seed + choice * 0x9E3779B97F4A7C15) % 2**64  # far from the next `seed`'s
            yield replace(request, prediction=prediction, seed=own_seed, salt=self.cache_salt)

    def _settings(self, served: Served) -> Json:
        """Any field of sampling turns it on, whatever the checkpoint's default is."""
        assert isinstance(self.generation_config, dict)
        config = served.model.generation_config
        given = self.generation_config | self.model_dump(include={"repetition_penalty"})
        settings = {k: v for k, v in given.items() if v is not None and k not in _NOT_SETTINGS}
        warpers = self.model_dump(include=set(_WARPERS), exclude_none=True)
        samples = settings.get("do_sample", self._asks_to_sample or config.do_sample)
        if not samples or warpers.get("temperature", 1) < _COLDEST:
            return settings | {"do_sample": False}
        top_k = max(warpers.get("top_k", config.top_k or 0), 0)  # Transformers would take 50
        return settings | warpers | {"do_sample": True, "top_k": top_k}


def checked_schema(response_format: Any, name: str) -> Json | None:
    with blaming(name):
        if (schema := response_schema(response_format)) is not None:
            schema_grammar(schema)
        return schema


def effort_options(effort: str | None) -> Json:
    """Chat templates know one or the other of these."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
