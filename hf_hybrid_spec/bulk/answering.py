"""Answering batches of prompts, so that one that fails does not take the others with it."""

from dataclasses import dataclass
from typing import Any

import torch

from hf_hybrid_spec.integration.assembly import learned_about, small_models
from hf_hybrid_spec.integration.generators import HybridCandidateGenerator
from hf_hybrid_spec.models.causal_lm import position_limit
from hf_hybrid_spec.policy.draft import TARGET
from hf_hybrid_spec.training.batches import Job, batched, decoding, eos_ids, left_padded, until_eos
from hf_hybrid_spec.training.prompts import Prompt

STOP, LENGTH, ERROR = "stop", "length", "error"


@dataclass(frozen=True)
class Answer:
    text: str = ""
    finish_reason: str = ERROR
    prompt_tokens: int = 0
    new_tokens: int = 0
    error: str = ""
    drafted_tokens: int = 0  # how many of the new ones came from a draft


@dataclass
class Answerer:
    model: Any
    tokenizer: Any
    generator: HybridCandidateGenerator
    max_new_tokens: int | None
    temperature: float

    def __post_init__(self) -> None:
        """A mistake in the set-up, such as another model's head, must not fail prompt by prompt."""
        history, settings = self.generator.history, self.generator._settings
        config = self.model.generation_config
        if config.pad_token_id is None:  # as generate() would, but with a warning for every batch
            config.pad_token_id = eos_ids(self.model)[0]
        small_models(settings, self.model)
        learned = learned_about(settings, self.model, bool(self.temperature), self.tokenizer)
        if history is not None:
            history._admit(learned.tokenizer)

    def __call__(self, prompts: list[Prompt]) -> list[Answer]:
        limit, answers, jobs = position_limit(self.model.config), {}, {}
        for index, prompt in enumerate(prompts):
            try:
                jobs[index] = Job.of(prompt, self.tokenizer, self.max_new_tokens, limit)
            except ValueError as error:
                answers[index] = Answer(error=str(error))
        done = (a for batch in batched(jobs.values(), len(jobs), limit) for a in self._try(batch))
        answers.update(zip(jobs, done, strict=True))
        return [answers[index] for index in range(len(prompts))]

    def _try(self, batch: list[Job]) -> list[Answer]:
        try:
            return self._generate(batch)
        except Exception as error:  # such as running out of memory, which one row may not
            if len(batch) == 1:
                return [Answer(prompt_tokens=len(batch[0].ids), error=f"{error!r:.500}")]
        return [answer for job in batch for answer in self._try([job])]

    def _generate(self, batch: list[Job]) -> list[Answer]:
        inputs = left_padded([job.ids for job in batch], self.model.device)
        start, budgets = inputs["input_ids"].shape[1], [job.budget for job in batch]
        ends = start + torch.tensor(budgets, device=self.model.device)
        criteria = [lambda ids, _, **__: ids.shape[1] >= ends] if len(set(budgets)) > 1 else []
        rows = self.model.generate(
            **inputs,
            **decoding(self.temperature),
            max_new_tokens=max(budgets),
            num_beams=1,
            stopping_criteria=criteria,
            candidate_generator=self.generator,
        )
        stats, answers = self.generator.last_stats, []
        sources = (stats and stats.token_sources) or [[]] * len(batch)
        for job, tokens, own in zip(batch, rows[:, start:].tolist(), sources, strict=True):
            output = until_eos(self.model, tokens[: job.budget])
            stopped = output[-1] in eos_ids(self.model)
            text = self.tokenizer.decode(output[: len(output) - stopped], skip_special_tokens=True)
            drafted = sum(source != TARGET for source in own[: len(output)])
            reason = STOP if stopped else LENGTH
            answers.append(Answer(text, reason, len(job.ids), len(output), "", drafted))
        return answers
