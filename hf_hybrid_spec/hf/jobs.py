"""Making the `Job` for one prompt of a batch, with what generate() would prepare for it alone."""

import copy
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.backends import refusals
from hf_hybrid_spec.backends.static_cache import STATIC_CACHES
from hf_hybrid_spec.engine.reports import LogprobRecorder
from hf_hybrid_spec.engine.sampler import draw_seed
from hf_hybrid_spec.generator.generator import is_driven_directly
from hf_hybrid_spec.hf import context, prepare
from hf_hybrid_spec.hf.arguments import Arguments
from hf_hybrid_spec.hf.plain import eos_ids
from hf_hybrid_spec.hf.prediction import Texts
from hf_hybrid_spec.session.batcher import Batcher
from hf_hybrid_spec.session.job import Alone, Job
from hf_hybrid_spec.session.tally import Record, Tally
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.model import CausalLM, left_padded
from hf_hybrid_spec.target.notices import Refusal
from hf_hybrid_spec.target.prompts import Prompts


class JobMaker:
    """It serves one model and one generator, under one generation config. Threads may share it."""

    def __init__(self, model: Any, generator: Any, config: Any, tokenizer: Any = None) -> None:
        """A mistake in the set-up, such as another model's head, raises here."""
        self.model, self.generator, self._tokenizer = model, generator, tokenizer
        self._target = CausalLM(model)
        self._given = copy.deepcopy(config)
        self._given.update(num_beams=1, num_return_sequences=1, return_dict_in_generate=False)
        self.config = self._given  # with the model's own defaults, if those can be read
        self._refusal: str | None = None  # why no job can share passes with another
        try:
            self._check_setup()
        except Refusal as refusal:
            self._refusal = str(refusal)

    def __call__(
        self,
        tokens: list[int],
        budget: int | None = None,
        arguments: Arguments | None = None,
        *,
        prediction: Texts = (),
        seed: int | None = None,
        salt: str | None = None,
        alternatives: int | None = None,
    ) -> Job:
        """Settings that generate() would not take raise a `ValueError`.

        The `budget` is by default the config's, and the `seed` is drawn from the global stream.
        """
        arguments = arguments or Arguments()
        job = Job(tokens, budget or 0, seed=seed, prediction=prediction, salt=salt)
        job.alternatives = alternatives
        try:
            call = self._call_of(job, arguments)
            try:
                return self._prepared(job, arguments, call)
            except Refusal as refusal:
                job.alone = Alone(str(refusal), call, arguments.media)
                return job
        except Exception as error:
            raise ValueError(f"The settings are not valid: {error!s:.500}") from error

    def open_batcher(
        self, record: Record, rows: int | None = None
    ) -> AbstractContextManager[Batcher | None]:
        """The batcher for the jobs that it makes, or None if they must all run alone."""
        if self._refusal is not None:
            return nullcontext()
        return Batcher(self.model, self._setup, record, rows, bool(self.config.do_sample))

    def _check_setup(self) -> None:
        model, generator = self.model, self.generator
        compat.check(model)
        self.config, _ = compat.merged_config(model, self._given)
        if self.config.pad_token_id is None:  # generate() would warn of it for every prompt
            self._given.pad_token_id = min(eos_ids(self.config), default=0)
        setup, _ = prepare.setup_for(generator, self.config, {"tokenizer": self._tokenizer})
        vars(self._given).update(prepare.NO_DRAFTER)
        self._setup = prepare.with_draft_length(setup, self.config, {})
        refusals.check_external(None if is_driven_directly(generator) else generator, rows=2)
        refusals.check_settings(model, self.config, {})
        with self.open_batcher(Record(Tally(), streamed=False)) as batcher:
            assert batcher is not None
            self._max_columns = batcher.max_columns

    def _call_of(self, job: Job, arguments: Arguments) -> dict[str, Any]:
        """The keywords with which the model's generate() runs this job alone, but its media."""
        config = copy.copy(self._given)
        vars(config).update(arguments.settings, max_new_tokens=job.budget or config.max_new_tokens)
        return {
            **left_padded([job.tokens], self._target.device),
            "generation_config": config,
            "tokenizer": self._tokenizer,
            "logits_processor": list(arguments.processors),
            "stopping_criteria": list(arguments.criteria),
        }

    def _prepared(self, job: Job, arguments: Arguments, call: dict[str, Any]) -> Job:
        """The job with its processors and criteria. Raises a `Refusal` if it must run alone."""
        if self._refusal is not None or arguments.media:
            raise Refusal(self._refusal or "media cannot join a running batch")
        config = self.config
        if arguments.settings:
            config, _ = compat.merged_config(self.model, call["generation_config"])
            refusals.check_settings(self.model, config, {})
        changes = prepare.stop_strings_as_criteria(config, call)
        if config.cache_implementation in STATIC_CACHES:  # it would be made, and never used
            changes["cache_implementation"] = "dynamic"
        # generate() prepares the call, and then runs `custom_generate` in place of its own loop.
        with context.bypassed():
            return self.model.generate(
                **call | changes, custom_generate=partial(self._collect, job)
            )

    def _collect(
        self,
        job: Job,
        _: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> Job:
        target = self._target
        prompts = Prompts(input_ids, generation_config, inputs, target.names)
        budget, stopping = prepare.stopping_of(prompts, stopping_criteria)
        refusals.check_joinable(target, prompts, budget, self._max_columns)
        job.budget, job.stopping = budget, stopping
        if generation_config.do_sample and job.seed is None:
            job.seed = draw_seed()
        return prepare.jobs_of(prompts, logits_processor, target, self._setup, job)[0]


def generate_alone(model: Any, job: Job, recorder: LogprobRecorder, **more: Any) -> Any:
    """The model's generate() for a job that cannot share passes. `more` adds to its keywords."""
    assert job.alone is not None
    call = job.alone.arguments | job.alone.media
    for name in "logits_processor", "stopping_criteria":
        call[name] = [*call[name], *more.pop(name, ())]
    if job.alternatives is not None:
        call["logits_processor"].insert(0, recorder)
    if job.seed is not None:
        torch.manual_seed(job.seed)
    return model.generate(**call, **more)


def first_new_column(model: Any, job: Job) -> int:
    """Where a job's new tokens begin in the result of `generate_alone`."""
    return 1 if model.config.is_encoder_decoder else len(job.tokens)
