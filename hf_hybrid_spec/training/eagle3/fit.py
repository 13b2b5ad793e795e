"""The training loop."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.training.eagle3.checkpoints import Checkpoints
from hf_hybrid_spec.training.eagle3.start import config_for, new_head
from hf_hybrid_spec.training.eagle3.teacher import Teacher
from hf_hybrid_spec.training.eagle3.texts import Text, draft_vocabulary
from hf_hybrid_spec.training.eagle3.unroll import Student

CHECKPOINT_SECONDS = 120
WEIGHT_DECAY = 0.1
DROPOUT = 0.1  # of the features
_WARM_UP = 0.05  # of the steps
_SAMPLE = 8  # texts from which the norms are started


@dataclass(frozen=True)
class Recipe:
    epochs: int
    batch_size: int  # texts in a step, for each process
    learning_rate: float
    draft_vocab_size: int


class Training:
    """One run that trains a head.

    A step depends only on its number, so a resumed run ends where an unbroken one does.
    """

    def __init__(
        self, accelerator: Any, target: Any, texts: list[Text], recipe: Recipe, kept: Checkpoints
    ) -> None:
        self._accelerator, self._recipe, self._kept = accelerator, recipe, kept
        vocab_size = target.config.get_text_config(decoder=True).vocab_size
        ids = torch.from_numpy(draft_vocabulary(texts, vocab_size, recipe.draft_vocab_size))
        config = config_for(target, len(ids))
        kept.begin(accelerator)
        self._teacher = Teacher(target, config, ids, kept.examples if recipe.epochs > 1 else None)
        numbered = list(enumerate(texts))
        order = np.random.default_rng(0).permutation(len(texts)).tolist()
        apart = min(math.ceil(len(texts) / 25), 100)
        self.held_out = [numbered[index] for index in order[:apart]]
        self.texts = [numbered[index] for index in order[apart:]]
        examples = [self._teacher.example(number, text) for number, text in self.texts[:_SAMPLE]]
        sample = {name: torch.cat([example[name] for example in examples]) for name in examples[0]}
        torch.manual_seed(0)
        self.head = new_head(config, target, ids, sample)
        weights = [weight for weight in self.head.parameters() if weight.requires_grad]
        groups = [
            {"params": [w for w in weights if w.ndim > 1], "weight_decay": WEIGHT_DECAY},
            {"params": [w for w in weights if w.ndim == 1], "weight_decay": 0.0},
        ]
        self._student, self._optimizer = accelerator.prepare(
            Student(self.head), torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        )
        self.epoch_steps = math.ceil(
            len(self.texts) / recipe.batch_size / accelerator.num_processes
        )
        self.steps = recipe.epochs * self.epoch_steps
        self.done = kept.restore(accelerator)

    def run(self) -> Iterator[float]:
        """Yield the loss for each token after each step."""
        saved = time.monotonic()
        is_main = self._accelerator.is_main_process
        while self.done < self.steps:
            loss = self._step()
            self.done += 1
            due = is_main and time.monotonic() - saved >= CHECKPOINT_SECONDS
            if self._accelerator.reduce(loss.new_tensor(due)):  # all processes must agree
                self._kept.save(self._accelerator, self.done)
                saved = time.monotonic()
            yield float(loss)

    @torch.no_grad()
    def agreement(self) -> list[float]:
        """By step, how often the head's likeliest token is the target's, on texts held apart."""
        student = Student(self.head)
        examples = (self._teacher.example(number, text) for number, text in self.held_out)
        counts = torch.stack([student(**example)[1] for example in examples]).sum(0)
        return (counts[:, 0] / counts[:, 1].clamp(min=1)).tolist()

    def _step(self) -> Tensor:
        accelerator, size = self._accelerator, self._recipe.batch_size
        epoch, step = divmod(self.done, self.epoch_steps)
        first = (step * accelerator.num_processes + accelerator.process_index) * size
        order = np.random.default_rng(epoch).permutation(len(self.texts))
        batch = [self.texts[index] for index in order.take(range(first, first + size), mode="wrap")]
        tokens = sum(len(text.ids) - text.start for _, text in batch)
        torch.manual_seed(self.done * accelerator.num_processes + accelerator.process_index)
        total = torch.zeros((), device=accelerator.device)
        for number, text in batch:
            example = self._teacher.example(number, text)
            example["features"] = torch.nn.functional.dropout(example["features"], DROPOUT)
            loss = self._student(**example)[0]
            accelerator.backward(loss / tokens)
            total += loss.detach() / tokens
        if not total.isfinite():
            raise ValueError("The loss is not finite. Start anew, with a lower --learning-rate.")
        accelerator.clip_grad_norm_(self._student.parameters(), 1.0)
        share = (self.done + 0.5) / self.steps
        for group in self._optimizer.param_groups:
            group["lr"] = self._recipe.learning_rate * min(
                share / _WARM_UP, (1 - share) / (1 - _WARM_UP)
            )
        self._optimizer.step()
        self._optimizer.zero_grad()
        return total
