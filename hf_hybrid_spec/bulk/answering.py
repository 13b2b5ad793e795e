"""Answering prompts, so that one that fails does not take the others with it."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from hf_hybrid_spec.bulk.settings import checked_settings
from hf_hybrid_spec.data.batches import EncodedPrompt, decoding
from hf_hybrid_spec.data.prompts import Prompt
from hf_hybrid_spec.data.schemas import Schema, response_schema
from hf_hybrid_spec.generator.generator import HybridCandidateGenerator
from hf_hybrid_spec.hf.batcher import Batcher, Task
from hf_hybrid_spec.hf.constraint import answer_rule, grammar_of_rule, json_rule
from hf_hybrid_spec.hf.requests import WARPERS, Request, TaskMaker, blaming, sampling_settings
from hf_hybrid_spec.hf.text import AnswerText, StopTexts
from hf_hybrid_spec.policy.draft import TARGET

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
        self._tasks = TaskMaker(model, tokenizer)
        self._batcher = Batcher(
            model, generator, GenerationConfig(**decoding(temperature)), tokenizer
        )

    def __call__(
        self, prompts: Iterable[Prompt], rows: int | None = None
    ) -> Iterator[list[tuple[Prompt, Answer]]]:
        """Answers in the prompts' order."""
        for tasks in self._batcher.run(map(self._task, prompts), rows):
            yield [(task.key, self._answer(task)) for task in tasks]

    def _task(self, prompt: Prompt) -> Task:
        try:
            settings = checked_settings(prompt.settings)
            task = self._tasks(self._request(prompt, settings), key=prompt)
        except ValueError as error:
            return Task(prompt, [], error=error)
        if settings.get("stop"):
            special = self._tasks.special_tokens
            text = AnswerText(self._tokenizer, StopTexts(settings["stop"], special))
            task.criteria.append(_UntilStop(text, special))
        return task

    def _request(self, prompt: Prompt, settings: dict[str, Any]) -> Request:
        """A row that has settings of its own is sampled as the server samples such a request."""
        _, ids, budget = EncodedPrompt.of(prompt, self._tokenizer, self._cap, self._tasks.context)
        changes = {name: settings[name] for name in ["repetition_penalty"] if name in settings}
        if warpers := {name: settings[name] for name in WARPERS if name in settings}:
            warpers.setdefault("temperature", self._temperature or 1.0)
            changes |= sampling_settings(warpers, True, self._checkpoint)
        return Request(
            ids,
            budget,
            changes,
            presence_penalty=settings.get("presence_penalty", 0.0),
            frequency_penalty=settings.get("frequency_penalty", 0.0),
            logit_bias=settings.get("logit_bias", {}),
            grammar=grammar_of(prompt, self._schema, self._lenient),
            prediction=prompt.prediction,
            seed=settings["seed"] % 2**64 if "seed" in settings else None,
        )

    def _answer(self, task: Task) -> Answer:
        output, length = task.tokens, len(task.ids)
        if task.error is not None:  # without ids, the prompt itself was at fault
            error = f"{task.error!r:.500}" if task.ids else str(task.error)
            return Answer(prompt_tokens=length, error=error)
        stopped = output[-1] in self._tasks.eos_under(task.settings)
        text = self._tokenizer.decode(output[: len(output) - stopped], skip_special_tokens=True)
        for criterion in task.criteria:
            if isinstance(criterion, _UntilStop) and criterion.has_stopped:
                text, stopped = criterion.released, True
        drafted = sum(source != TARGET for source in task.sources)
        return Answer(text, STOP if stopped else LENGTH, length, len(output), "", drafted)
