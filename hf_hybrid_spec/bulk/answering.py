"""Answering prompts, so that one that fails does not take the others with it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from hf_hybrid_spec.bulk.settings import checked_settings
from hf_hybrid_spec.data.batches import EncodedPrompt, decoding
from hf_hybrid_spec.data.prompts import Prompt
from hf_hybrid_spec.data.schemas import Schema, response_schema
from hf_hybrid_spec.dialects.learning import dialect_of
from hf_hybrid_spec.dialects.marks import AddedTokens
from hf_hybrid_spec.dialects.pieces import REASONING, TEXT, text_of
from hf_hybrid_spec.dialects.reader import AnswerReader
from hf_hybrid_spec.dialects.turn import Turn
from hf_hybrid_spec.engine.reports import IMPOSSIBLE
from hf_hybrid_spec.engine.sampler import hashed_seed, sample_seed
from hf_hybrid_spec.generator.generator import HybridCandidateGenerator
from hf_hybrid_spec.hf.arguments import WARPERS, Arguments, sampling_settings
from hf_hybrid_spec.hf.batch import Output, run_batch
from hf_hybrid_spec.hf.constraint import answer_rule, json_rule
from hf_hybrid_spec.hf.errors import blaming
from hf_hybrid_spec.hf.jobs import JobMaker
from hf_hybrid_spec.hf.prediction import encode
from hf_hybrid_spec.hf.vocabulary import Vocabulary
from hf_hybrid_spec.policy.draft import TARGET
from hf_hybrid_spec.session.job import Job
from hf_hybrid_spec.target.model import position_limit

STOP, LENGTH, ERROR = "stop", "length", "error"
_PROMPT_ENDING = 128  # tokens, which show whether it has opened or closed the reasoning


@dataclass(frozen=True)
class Answer:
    text: str = ""
    finish_reason: str = ERROR
    prompt_tokens: int = 0
    new_tokens: int = 0
    error: str = ""
    drafted_tokens: int = 0  # how many of the new ones came from a draft
    reasoning: str = ""  # that came before an answer with a schema; any other is in the `text`
    token_ids: list[int] | None = None  # these two are there if the job asks for the second
    logprobs: list[float] | None = None


def rule_of(prompt: Prompt, schema: Schema | None, lenient: bool = False) -> str | None:
    """The rule for a row's answer. Its own `response_format` wins over the job's `schema`.

    With `lenient`, a schema may constrain nothing, as it could in outputs up to version 2.
    """
    with blaming("response_format"):
        if prompt.response_format is not None:
            schema = response_schema(prompt.response_format)
        return None if schema is None else (json_rule if lenient else answer_rule)(schema)


class _UntilStop:
    """A stopping criterion for one row. Only the answer counts, and not the reasoning."""

    def __init__(self, reader: AnswerReader) -> None:
        self.reader = reader

    def __call__(self, ids: Tensor, scores: Any) -> Tensor:
        self.reader.add(int(ids[0, -1]))
        return torch.tensor([self.reader.stop is not None], device=ids.device)


@dataclass
class _Row:
    """A prompt on its way, with what it is answered under."""

    prompt: Prompt
    arguments: Arguments = field(default_factory=Arguments)
    stops: list[str] = field(default_factory=list)
    has_schema: bool = False
    turn: Turn | None = None  # only with a schema or stop texts, which need the answer parsed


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
        seed: int | None = None,
        has_logprobs: bool = False,
    ) -> None:
        """`lenient` is as in `rule_of`."""
        self._seed, self._has_logprobs = seed, has_logprobs
        self._lenient, self._temperature = lenient, temperature
        self._checkpoint = model.generation_config
        self._tokenizer, self._cap, self._schema = tokenizer, max_new_tokens, schema
        self._context = position_limit(model.config)
        self._added = AddedTokens(tokenizer)
        self._dialect = dialect_of(tokenizer, self._added)
        self._ends = self._added.among(self._dialect.ends)
        self._vocabulary = Vocabulary(model, tokenizer, self._ends)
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
        if not prompt.messages:
            raise ValueError(f"{prompt.origin}: the prompt is empty.")
        settings = checked_settings(prompt.settings)
        _, ids, budget = EncodedPrompt.of(prompt, tokenizer, self._cap, self._context)
        row.arguments, row.stops = self._arguments(settings), settings.get("stop", [])
        rule = rule_of(prompt, self._schema, self._lenient)
        row.has_schema = rule is not None
        if row.has_schema or row.stops:
            ending = tokenizer.decode(ids[-_PROMPT_ENDING:])
            row.turn = Turn(tokenizer, self._added, self._dialect, prompt=ending)
            if row.has_schema:
                self._vocabulary.constrain(row.arguments, row.turn.grammar(rule))
            if row.stops:
                row.arguments.criteria.append(_UntilStop(AnswerReader(row.turn, row.stops)))
        return self._maker(
            ids,
            min(budget, self._context - len(ids)),
            row.arguments,
            prediction=encode(prompt.prediction, tokenizer),
            seed=self._seed_of(prompt, settings.get("seed")),
            alternatives=0 if self._has_logprobs else None,
        )

    def _seed_of(self, prompt: Prompt, row_seed: int | None) -> int | None:
        """It follows from the row alone, and not from when or where that runs."""
        sample = prompt.sample or 0
        if row_seed is not None:
            return sample_seed(row_seed, sample)
        return None if self._seed is None else hashed_seed(self._seed, prompt.id, sample)

    def _arguments(self, settings: dict[str, Any]) -> Arguments:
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
        vocabulary.end_also_at(arguments.settings, self._ends)
        return arguments

    def _answer(self, output: Output) -> Answer:
        if output.job is None:  # the prompt itself was at fault
            return Answer(error=str(output.error))
        prompt_tokens, tokens = len(output.job.tokens), output.tokens
        if output.error is not None:
            return Answer(prompt_tokens=prompt_tokens, error=f"{output.error!r:.500}")
        row: _Row = output.key
        has_ended = tokens[-1] in self._vocabulary.eos_under(row.arguments.settings)
        written = tokens[:-1] if has_ended else tokens
        text, reasoning, stop = self._tokenizer.decode(written, skip_special_tokens=True), "", None
        if row.turn is not None:
            reader = AnswerReader(row.turn, row.stops)
            pieces = [piece for token in written for piece in reader.add(token)]
            pieces += reader.end(has_ended)
            answer, stop = text_of(pieces, TEXT), reader.stop
            if row.has_schema:
                text, reasoning = answer, text_of(pieces, REASONING).strip()
            elif stop is not None:
                unwanted = reader.decoded - reader.released
                text = text[: len(text) - unwanted] if text_of(pieces, REASONING) else answer
        drafted = sum(source != TARGET for source in output.sources)
        reason = STOP if has_ended or stop is not None else LENGTH
        result = Answer(text, reason, prompt_tokens, len(tokens), "", drafted, reasoning)
        if not self._has_logprobs:
            return result
        logprobs = [max(IMPOSSIBLE, value) for ((_, value),) in output.logprobs]
        return replace(result, token_ids=tokens, logprobs=logprobs)
