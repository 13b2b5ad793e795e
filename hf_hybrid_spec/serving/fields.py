"""The fields that all protocols share, and what each protocol has to supply."""

import json
import secrets
from collections.abc import Iterator
from itertools import product
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from hf_hybrid_spec.data.prompts import prediction_texts
from hf_hybrid_spec.data.schemas import response_schema
from hf_hybrid_spec.dialects.reader import AnswerReader
from hf_hybrid_spec.engine.sampler import sample_seed
from hf_hybrid_spec.hf.arguments import WARPERS, Arguments, sampling_settings
from hf_hybrid_spec.hf.constraint import answer_rule
from hf_hybrid_spec.hf.errors import RequestError, blaming
from hf_hybrid_spec.hf.jobs import JobMaker
from hf_hybrid_spec.hf.prediction import encode
from hf_hybrid_spec.hf.vocabulary import Vocabulary
from hf_hybrid_spec.serving import extensions, limits
from hf_hybrid_spec.serving.logprobs import Logprob
from hf_hybrid_spec.serving.prompts import ServedPrompt
from hf_hybrid_spec.serving.reply import Bounds, Event, Reply
from hf_hybrid_spec.serving.served import Served
from hf_hybrid_spec.serving.settings import FIELD, Bias, Length, RowSettings, Tokens, read_settings

Json = dict[str, Any]
Budget = Annotated[int, Field(ge=1)]
BudgetFromZero = Annotated[int, Field(ge=0)]  # with 0, the prompt is only read
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
Stops = Annotated[list[Stop], Field(max_length=limits.STOPS)]
Messages = Annotated[list[Json], Field(min_length=1, max_length=limits.MESSAGES)]
_LONG_FIELDS = (
    "response_format",
    "text",
    "output_config",
    "output_format",
    "tool_choice",
    "chat_template_kwargs",
    "reasoning",
    "reasoning_effort",
    *extensions.CONSTRAINTS,
)
_MOST_CHARACTERS = {
    "tools": limits.TOOLS_CHARACTERS,
    **dict.fromkeys(_LONG_FIELDS, limits.FIELD_CHARACTERS),
}


class Body(BaseModel):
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
    logit_bias: Annotated[dict[int, Bias], Field(max_length=limits.LISTED_TOKENS)] | None = None
    stop: Stops | Stop | None = None
    prediction: Any = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    chat_template_kwargs: Json | None = None
    generation_config: RowSettings = RowSettings()
    stop_strings: Stops | Stop | None = None  # those of the `generation_config`
    # These are vLLM's and llama.cpp's.
    min_tokens: Length | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Tokens | None = None
    n_predict: Annotated[int, Field(ge=-1)] | None = None
    thinking_token_budget: Length | None = None
    _asks_to_sample: bool = False
    _rules: dict[str, str]  # for the answer, by the field that asks for each

    def prompts(self, served: Served) -> list[ServedPrompt]:
        raise NotImplementedError

    def whole(self, head: Json, replies: list[Reply]) -> Json:
        """The response, when it is not streamed. `head` has its `id`, `created` and `model`."""
        raise NotImplementedError

    def chunks(self, head: Json, replies: list[Reply], event: Event | str) -> Iterator[Json | str]:
        """What a stream sends for an event, or as it "begins" or is "done"."""
        raise NotImplementedError

    def failure(self, head: Json, body: Json) -> Json:
        """What a stream that has begun sends in place of an error response with this body."""
        return body

    def keep_alive(self, head: Json) -> Json | None:
        """What a stream sends while it has nothing to tell. None stands for a comment."""
        return None

    def budget(self) -> int | None:
        """The most new tokens that the protocol's field for it allows, if that is set."""
        raise NotImplementedError

    def choices(self) -> int:
        """How many answers each prompt gets."""
        return 1

    def alternatives(self) -> int | None:
        """How many other tokens to report beside each log probability; None for no report."""
        return None

    def scores_prompts(self) -> bool:
        """Whether the report covers the prompts' own tokens too, which `take_scores` is given."""
        return False

    def take_scores(self, logprobs: list[Logprob]) -> None:
        raise NotImplementedError

    def stops(self) -> list[str]:
        texts: list[str] = []
        for given in self.stop, self.stop_strings:
            if isinstance(given, str):
                texts.append(given)
            elif given is not None:
                texts += given
        return [text for text in texts if text]

    @classmethod
    def read(cls, given: Json, served: Served) -> "Body":
        """Check a request's JSON, and make a body of it.

        A setting of `generation_config` that is also a field is checked as that field.
        """
        for name, harmless in (extensions.REFUSED | cls.refused).items():
            if given.get(name) not in (None, *harmless):
                raise RequestError(name, "this server does not support it")
        for name, most in _MOST_CHARACTERS.items():
            if len(json.dumps(given.get(name), ensure_ascii=False)) > most:
                raise RequestError(name, f"it may have at most {most:,} characters")
        settings, fields = read_settings(given.get(FIELD) or {}, served.model.generation_config)
        fields |= {name: value for name, value in given.items() if value is not None}
        body = cls.model_validate(fields | {FIELD: settings})
        served.vocabulary.check_tokens(FIELD, settings.tokens())
        served.vocabulary.check_tokens("stop_token_ids", body.stop_token_ids or ())
        body._asks_to_sample = any(given.get(name) is not None for name in WARPERS)
        body._rules = extensions.constraint_rules(given)
        return body

    def answer_rule(self, response_format: Any, name: str, is_strict: bool = False) -> str | None:
        """The rule that the answer must follow, if any. `name` is the field of the format.

        Unless the format or `is_strict` says so, what cannot be enforced of a schema is left out.
        """
        rules = dict(self._rules)
        with blaming(name):
            schema = response_schema(response_format)
            if schema is not None:
                named = response_format.get("json_schema") or response_format
                rules[name] = answer_rule(schema, is_strict or bool(named.get("strict")))
        if len(set(rules.values())) > 1:
            first, *others = rules
            raise RequestError(first, f"an answer can have one constraint, so leave out {others}")
        return next(iter(rules.values()), None)

    def replies(
        self, served: Served, make_job: JobMaker, prompts: list[ServedPrompt]
    ) -> list[Reply]:
        """A reply, with its job, for each choice of each prompt."""
        answers = len(prompts) * self.choices()
        vocabulary = served.vocabulary
        self._check_multiples(answers)
        vocabulary.check_tokens("logit_bias", self.logit_bias or ())
        prediction = self._prediction(served, answers)
        settings = self._settings(served, prompts[0].turn.ends)
        seed = secrets.randbits(63) if self.seed is None else self.seed
        replies = list[Reply]()
        for prompt, choice in product(prompts, range(self.choices())):
            budget = self._budget_after(served, prompt)
            self._check_combination(prompt, budget, answers)
            with blaming(None):
                arguments = self._arguments(vocabulary, prompt, settings)
                job = make_job(
                    prompt.ids,
                    max(budget, 1),
                    arguments,
                    prediction=prediction,
                    seed=sample_seed(seed, choice),
                    salt=self.cache_salt,
                    alternatives=self.alternatives(),
                )
            before = prompt.ids if self.continues_prompt else ()
            reader = AnswerReader(prompt.turn, self.stops(), before, streams=bool(self.stream))
            bounds = Bounds(
                vocabulary.eos_under(arguments.settings),
                arguments.settings.get("min_new_tokens", 0),
                budget,
                is_context=len(prompt.ids) + budget == served.context,
            )
            replies.append(Reply(len(replies), job, reader, prompt.turn.tools, bounds, vocabulary))
        return replies

    def _arguments(self, vocabulary: Vocabulary, prompt: ServedPrompt, settings: Json) -> Arguments:
        """generate()'s arguments for one answer."""
        arguments = Arguments(dict(settings), media=prompt.media)
        arguments.add_bias(self.logit_bias or {})
        arguments.add_penalties(self.presence_penalty, self.frequency_penalty)
        if prompt.thinking_budget is not None:
            closer = prompt.turn.thinking_budget(len(prompt.ids), prompt.thinking_budget)
            arguments.processors += filter(None, [closer])
        vocabulary.constrain(arguments, prompt.grammar)
        return arguments

    def _check_multiples(self, answers: int) -> None:
        """Check the limits on beams and listed tokens, which count once for each answer."""
        if answers * (self.generation_config.num_beams or 1) > limits.CHOICES:
            reason = f"`num_beams`, times the answers, may be at most {limits.CHOICES}"
            raise RequestError(FIELD, reason)
        listed = {
            "logit_bias": len(self.logit_bias or ()),
            "stop_token_ids": len(self.stop_token_ids or ()),
            FIELD: sum(1 for _ in self.generation_config.tokens()),
        }
        if answers * sum(listed.values()) > limits.LISTED_TOKENS:
            reason = f"its tokens, times the answers, may be at most {limits.LISTED_TOKENS:,}"
            raise RequestError(max(listed, key=listed.__getitem__), reason)

    def _prediction(self, served: Served, answers: int) -> list[list[int]]:
        with blaming("prediction"):
            texts = () if self.prediction is None else prediction_texts(self.prediction)
            sizes = {"characters": sum(map(len, texts)), "texts": len(texts)}
            most = {"characters": limits.PREDICTION_CHARACTERS, "texts": limits.PREDICTION_TEXTS}
            for unit, size in sizes.items():
                if answers * size > most[unit]:
                    raise ValueError(
                        f"its {unit}, times the answers, may be at most {most[unit]:,}"
                    )
            return encode(texts, served.tokenizer)

    def _budget_after(self, served: Served, prompt: ServedPrompt) -> int:
        """The first limit that the request gives, or else the default, within the context."""
        if self.budget() == 0:
            return 0
        settings = self.generation_config
        budget = self.budget() or settings.max_new_tokens or max(self.n_predict or 0, 0)
        if not budget and settings.max_length is not None:
            budget = settings.max_length - len(prompt.ids)
            if budget < 1:
                raise RequestError(FIELD, "`max_length` must be more than the prompt's tokens")
        default = max(served.model.generation_config.max_new_tokens or 0, self.default_budget)
        return min(budget or default, served.context - len(prompt.ids))

    def _check_combination(self, prompt: ServedPrompt, budget: int, answers: int) -> None:
        """Refuse fields that are each valid but do not go together."""
        settings = self.generation_config
        alternatives = self.alternatives()
        has_penalty = self.presence_penalty or self.frequency_penalty
        has_state = has_penalty or prompt.grammar or alternatives is not None
        if has_state and (settings.num_beams or 1) > 1:
            raise RequestError(FIELD, "beams do not go with penalties, logprobs or grammars")
        if (self.min_tokens or 0) > budget:
            raise RequestError("min_tokens", f"this answer may have at most {budget} tokens")
        delays = {
            "min_tokens": self.min_tokens,
            "ignore_eos": self.ignore_eos,
            FIELD: settings.min_new_tokens or settings.min_length,
        }
        for name, is_asked in delays.items():
            if is_asked and prompt.grammar:
                raise RequestError(name, "an answer with a constraint ends when that is met")
        reported = budget + len(prompt.ids) * self.scores_prompts()
        if alternatives is not None and answers * reported * (1 + alternatives) > limits.LOGPROBS:
            reason = f"a request may get at most {limits.LOGPROBS:,}; lower its limit of tokens"
            raise RequestError("logprobs", reason)

    def _settings(self, served: Served, turn_ends: set[int]) -> Json:
        """The request's settings under generate()'s names, without a limit of tokens.

        Any field of sampling turns it on, whatever the checkpoint's default is. So do several
        choices, which would otherwise all be the same.
        """
        checkpoint = served.model.generation_config
        settings = self.generation_config.for_transformers()
        for budget in "max_new_tokens", "max_length":
            settings.pop(budget, None)
        if self.repetition_penalty is not None:
            settings["repetition_penalty"] = self.repetition_penalty
        if self.min_tokens:
            settings["min_new_tokens"] = self.min_tokens
        if "eos_token_id" not in settings:
            served.vocabulary.end_also_at(settings, turn_ends)
        if self.ignore_eos or self.stop_token_ids:
            ends = set() if self.ignore_eos else served.vocabulary.eos_under(settings)
            settings["eos_token_id"] = sorted({*ends, *(self.stop_token_ids or ())})
        warpers = self.model_dump(include=set(WARPERS), exclude_none=True)
        varies = self.choices() > 1 and settings.get("num_beams", 1) == 1
        samples = settings.get("do_sample", self._asks_to_sample or varies or checkpoint.do_sample)
        return settings | sampling_settings(warpers, samples, checkpoint)
