"""Answering prompts, so that one that fails does not take the others with it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from transformers import GenerationConfig

from hf_hybrid_spec.data.batches import EncodedPrompt, decoding
from hf_hybrid_spec.data.prompts import Prompt, response_schema
from hf_hybrid_spec.generator.generator import HybridCandidateGenerator
from hf_hybrid_spec.hf.batcher import Batcher, Task
from hf_hybrid_spec.hf.constraint import schema_grammar
from hf_hybrid_spec.hf.requests import Request, TaskMaker, blaming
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


def grammar_of(prompt: Prompt, schema: dict[str, Any] | None) -> str | None:
    """A row's own `response_format` wins over the job's `schema`."""
    with blaming("response_format"):
        if prompt.response_format is not None:
            schema = response_schema(prompt.response_format)
        return None if schema is None else schema_grammar(schema)


class Answerer:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        generator: HybridCandidateGenerator,
        max_new_tokens: int | None,
        temperature: float,
        schema: dict[str, Any] | None = None,
    ) -> None:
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
            _, ids, budget = EncodedPrompt.of(
                prompt, self._tokenizer, self._cap, self._tasks.context
            )
            grammar = grammar_of(prompt, self._schema)
            request = Request(ids, budget, grammar=grammar, prediction=prompt.prediction)
            return self._tasks(request, key=prompt)
        except ValueError as error:
            return Task(prompt, [], error=error)

    def _answer(self, task: Task) -> Answer:
        output, length = task.tokens, len(task.ids)
        if task.error is not None:  # without ids, the prompt itself was at fault
            error = f"{task.error!r:.500}" if task.ids else str(task.error)
            return Answer(prompt_tokens=length, error=error)
        stopped = output[-1] in self._tasks.eos_of(task)
        text = self._tokenizer.decode(output[: len(output) - stopped], skip_special_tokens=True)
        drafted = sum(source != TARGET for source in task.sources)
        return Answer(text, STOP if stopped else LENGTH, length, len(output), "", drafted)
