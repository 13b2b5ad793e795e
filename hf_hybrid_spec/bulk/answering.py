"""Answering prompts, so that one that fails does not take the others with it."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from hf_hybrid_spec.bulk.settings import checked_settings
from hf_hybrid_spec.data.batches import EncodedPrompt, decoding
from hf_hybrid_spec.data.prompts import Prompt
from hf_hybrid_spec.data.schemas import Schema, response_schema
from hf_hybrid_spec.generator.generator import HybridCandidateGenerator
from hf_hybrid_spec.hf.arguments import WARPERS, Arguments, sampling_settings
from hf_hybrid_spec.hf.batch import Output, run_batch
from hf_hybrid_spec.hf.constraint import answer_rule, grammar_of_rule, json_rule
from hf_hybrid_spec.hf.errors import blaming
from hf_hybrid_spec.hf.jobs import JobMaker
from hf_hybrid_spec.hf.prediction import encode
from hf_hybrid_spec.hf.text import AnswerText, StopTexts
from hf_hybrid_spec.hf.vocabulary import Vocabulary
from hf_hybrid_spec.policy.draft import TARGET
from hf_hybrid_spec.session.job import Job
from hf_hybrid_spec.target.model import position_limit

STOP, LENGTH, ERROR = "stop", "length", "error"


@dataclass(frozen=True)
class Answer:
    text: str = ""
    finish_reason: str = ERROR
    prompt_tokens: int = 0
    new_tokens: int = 0
    error: str = ""
    drafted_tokens: int = 0  # how many of the new ones came from a draft


def grammar_of(prompt: Prompt, schema: Schema | None, lenient: bool = False) -> str | None:
    """A row's own `response_format` wins over the job's `schema`.

    With `lenient`, a schema may constrain nothing, as it could in outputs up to version 2.
    """
    with blaming("response_format"):
        if prompt.response_format is not None:
            schema = response_schema(prompt.response_format)
        rule_of = json_rule if lenient else answer_rule
        return None if schema is None else grammar_of_rule(rule_of(schema))


class _UntilStop:
    """A stopping criterion for one row, which keeps the text before the stop text."""

    def __init__(self, text: AnswerText, special_tokens: Collection[int]) -> None:
        self._text, self._special_tokens = text, special_tokens
        self.released = ""

    @property
    def has_stopped(self) -> bool:
        return self._text.stop is not None

    def __call__(self, ids: Tensor, scores: Any) -> Tensor:
        token = int(ids[0, -1])
        self.released += self._text.add(token, is_hidden=token in self._special_tokens)
        return torch.tensor([self.has_stopped], device=ids.device)


@dataclass
class _Row:
    """A prompt on its way, with the arguments that it is answered under."""

    prompt: Prompt
    arguments: Arguments = field(default_factory=Arguments)


class Answerer:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        generator: HybridCandidateGenerator,
        max_new_tokens: int | None,
        temperature: float,
        schema: Schema | None = None,
        lenient: bool = False,
    ) -> None:
        """`lenient` is as in `grammar_of`."""
        self._lenient, self._temperature = lenient, temperature
        self._checkpoint = model.generation_config
        self._tokenizer, self._cap, self._schema = tokenizer, max_new_tokens, schema
        self._context = position_limit(model.config)
        self._vocabulary = Vocabulary(model, tokenizer)
        config = GenerationConfig(**decoding(temperature))
        self._maker = JobMaker(model, generator, config, tokenizer)

    def __call__(
        self, prompts: Iterable[Prompt], rows: int | None = None
    ) -> Iterator[list[tuple[Prompt, Answer]]]:
        """Answers in the prompts' order."""
        for outputs in run_batch(self._maker, map(_Row, prompts), self._job, rows):
            yield [(output.key.prompt, self._answer(output)) for output in outputs]

    def _job(self, row: _Row) -> Job:
        prompt, tokenizer = row.prompt, self._tokenizer
        settings = checked_settings(prompt.settings)
        _, ids, budget = EncodedPrompt.of(prompt, tokenizer, self._cap, self._context)
        row.arguments = self._arguments(prompt, settings)
        return self._maker(
            ids,
            min(budget, self._context - len(ids)),
            row.arguments,
            prediction=encode(prompt.prediction, tokenizer),
            seed=settings["seed"] % 2**64 if "seed" in settings else None,
        )

    def _arguments(self, prompt: Prompt, settings: dict[str, Any]) -> Arguments:
        """A row that has settings of its own is sampled as the server samples such a request."""
        arguments, vocabulary = Arguments(), self._vocabulary
        if "repetition_penalty" in settings:
            arguments.settings["repetition_penalty"] = settings["repetition_penalty"]
        if warpers := {name: settings[name] for name in WARPERS if name in settings}:
            warpers.setdefault("temperature", self._temperature or 1.0)
            arguments.settings |= sampling_settings(warpers, True, self._checkpoint)
        vocabulary.check_tokens("logit_bias", settings.get("logit_bias", {}))
        arguments.add_bias(settings.get("logit_bias", {}))
        arguments.add_penalties(settings.get("presence_penalty"), settings.get("frequency_penalty"))
        vocabulary.constrain(arguments, grammar_of(prompt, self._schema, self._lenient))
        if settings.get("stop"):
            stops = StopTexts(settings["stop"], vocabulary.special_tokens)
            text = AnswerText(self._tokenizer, stops)
            arguments.criteria.append(_UntilStop(text, vocabulary.special_tokens))
        return arguments

    def _answer(self, output: Output) -> Answer:
        if output.job is None:  # the prompt itself was at fault
            return Answer(error=str(output.error))
        prompt_tokens, tokens = len(output.job.tokens), output.tokens
        if output.error is not None:
            return Answer(prompt_tokens=prompt_tokens, error=f"{output.error!r:.500}")
        arguments = output.key.arguments
        has_stopped = tokens[-1] in self._vocabulary.eos_under(arguments.settings)
        text = self._tokenizer.decode(
            tokens[:-1] if has_stopped else tokens, skip_special_tokens=True
        )
        for criterion in arguments.criteria:
            if isinstance(criterion, _UntilStop) and criterion.has_stopped:
                text, has_stopped = criterion.released, True
        drafted = sum(source != TARGET for source in output.sources)
        reason = STOP if has_stopped else LENGTH
        return Answer(text, reason, prompt_tokens, len(tokens), drafted_tokens=drafted)
