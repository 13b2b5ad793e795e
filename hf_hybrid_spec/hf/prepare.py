"""Translating generate()'s arguments into a session's setup and its jobs."""

import copy
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from transformers import (
    EosTokenCriteria,
    MaxLengthCriteria,
    StoppingCriteriaList,
    StopStringCriteria,
)

from hf_hybrid_spec.drafters.early_exit import EarlyExit
from hf_hybrid_spec.drafters.kind import ASSISTANT
from hf_hybrid_spec.drafters.loading import resolve_drafter
from hf_hybrid_spec.drafters.mtp.kind import MTP, missing_release
from hf_hybrid_spec.engine.sampler import SamplingConfig
from hf_hybrid_spec.engine.sequence import Stopping
from hf_hybrid_spec.generator.arguments import check_tokenizer
from hf_hybrid_spec.generator.generator import (
    HybridCandidateGenerator,
    is_driven_directly,
    setup_of,
)
from hf_hybrid_spec.hf.arguments import Penalties
from hf_hybrid_spec.hf.constraint import Constraint
from hf_hybrid_spec.hf.grammars import grammar_of
from hf_hybrid_spec.hf.prediction import Texts
from hf_hybrid_spec.hf.processors import is_stateless, runs_users_code, stage_of
from hf_hybrid_spec.policy.context import PolicyConfig, check_count
from hf_hybrid_spec.policy.draft import MODEL
from hf_hybrid_spec.policy.speculator import Speculator
from hf_hybrid_spec.session.job import Job
from hf_hybrid_spec.session.setup import Setup
from hf_hybrid_spec.session.tally import Record
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.model import CausalLM
from hf_hybrid_spec.target.notices import warn
from hf_hybrid_spec.target.prompts import Prompts, placeholders

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Method = Callable[..., Any]
NO_DRAFTER = {"assistant_early_exit": None, "use_mtp": False}  # as settings of a GenerationConfig
_TUNING = ("num_assistant_tokens_schedule", "assistant_confidence_threshold")


@dataclass
class Call:
    """One of the user's calls. A model's own generate() may make several of the usual one."""

    generator: Any
    prediction: Texts
    record: Record
    was_reached: bool = False  # by one of those

    @property
    def external(self) -> Any:
        """The generator, if it must be asked through its two methods."""
        return None if is_driven_directly(self.generator) else self.generator


def setup_for(generator: Any, config: Any, arguments: Kwargs) -> tuple[Setup, Kwargs]:
    """The setup of one call, and the changes to its arguments that stop Transformers drafting too.

    `config` is the call's own, and is changed likewise.
    """
    changes: Kwargs = {}
    if is_driven_directly(generator):
        setup, changes = _with_drafter(setup_of(generator), config, arguments)
    else:  # it has no drafters or history of ours
        setup = Setup(PolicyConfig(max_draft_tokens=sys.maxsize), Speculator(history=None))
        if isinstance(generator, HybridCandidateGenerator):
            ours = setup_of(generator)
            setup = replace(
                setup,
                policy=replace(setup.policy, cost=ours.policy.cost),
                fast_linear=ours.fast_linear,
                trusts_custom_code=ours.trusts_custom_code,
            )
    return setup.with_tokenizer(arguments.get("tokenizer")), changes


def _with_drafter(setup: Setup, config: Any, arguments: Kwargs) -> tuple[Setup, Kwargs]:
    """A drafter that the call asks for with Transformers' arguments replaces the generator's.

    One that we cannot drive is left to Transformers, so the call falls back and still works.
    """
    if getattr(config, "assistant_ensemble_weight", None) is not None:  # it changes the output
        return setup, {}
    if isinstance(arguments.get(ASSISTANT), str | os.PathLike):
        raise TypeError(
            f"generate() takes a loaded `{ASSISTANT}`. Give a name to HybridCandidateGenerator, "
            "which loads it once."
        )
    if config.assistant_early_exit is not None:
        drafter: Any = EarlyExit(config.assistant_early_exit)
    elif config.use_mtp and (reason := missing_release()):
        warn(f"{reason}.")
        return setup, {}
    else:
        try:
            drafter = (
                MTP if config.use_mtp else resolve_drafter(arguments.get(ASSISTANT), ASSISTANT)
            )
        except TypeError:
            return setup, {}
    changes: Kwargs = {name: off for name, off in NO_DRAFTER.items() if getattr(config, name)}
    vars(config).update(changes)
    if arguments.get(ASSISTANT) is not None:
        changes[ASSISTANT] = None
    tokenizer = arguments.get("assistant_tokenizer")
    check_tokenizer("assistant_tokenizer", tokenizer)
    if drafter is not None:
        policy = replace(setup.policy, sources=setup.policy.sources | {MODEL})
        setup = replace(setup, policy=policy, assistant=drafter, early_exit=None)
    if tokenizer is not None:
        setup = replace(setup, assistant_tokenizer=tokenizer)
    return setup, changes


def with_draft_length(setup: Setup, config: Any, arguments: Kwargs) -> Setup:
    """Apply `num_assistant_tokens`, of which a config holds Transformers' default if unasked."""
    for name in _TUNING:
        if arguments.get(name) is not None:
            warn(f"`{name}` has no effect: a candidate generator sizes its own drafts.")
    name, length = "num_assistant_tokens", config.num_assistant_tokens
    if length is None or (name not in arguments and length == compat.default_setting(config, name)):
        return setup
    check_count(name, length)
    return replace(setup, policy=replace(setup.policy, max_draft_tokens=length))


def stop_strings_as_criteria(config: Any, arguments: Kwargs) -> Kwargs:
    """Changes to the arguments, since a `custom_generate` is not given the tokenizer."""
    if config.stop_strings is None or arguments.get("tokenizer") is None:
        return {}
    given = StoppingCriteriaList(arguments.get("stopping_criteria") or [])
    if not any(type(criterion) is StopStringCriteria for criterion in given):
        given.append(StopStringCriteria(arguments["tokenizer"], config.stop_strings))
    return {"stop_strings": None, "stopping_criteria": given}


def stopping_of(prompts: Prompts, criteria: Any) -> tuple[int, Stopping]:
    """The budget and the rest. Length and EOS become numbers, to be checked without the GPU."""
    budget, eos, others = 2**31, set(), StoppingCriteriaList()
    for criterion in criteria:
        if type(criterion) is MaxLengthCriteria:
            budget = min(budget, max(criterion.max_length - prompts.ids.shape[1], 1))
        elif type(criterion) is EosTokenCriteria:
            eos.update(criterion.eos_token_id.flatten().tolist())
        else:
            others.append(criterion)
    return budget, Stopping(frozenset(eos), others or None, compat.pad_token(prompts.config) or 0)


def jobs_of(
    prompts: Prompts, processors: Any, model: CausalLM, setup: Setup, shared: Job
) -> list[Job]:
    """A job for each row. `shared` has the budget, stopping, seed and prediction of them all."""
    # A drafter has no media to put in a placeholder, so it sees a blank.
    marks = placeholders(model.module.config) if model.extra.has_media else set()
    sources = prompts.source_texts(model.vocab_size) if model.has_encoder else []
    for processor in processors:
        if type(processor) in (Constraint, Penalties):  # its first call may come late, or never
            processor.start = prompts.ids.shape[1]
    constraint = next((each for each in processors if type(each) is Constraint), None)
    may_have_grammar = constraint is not None or any(map(runs_users_code, processors))
    jobs = []
    for row, tokens in enumerate(prompts.rows()):
        row_processors = [_for_row(processor, row) for processor in processors]
        stateless = list(filter(is_stateless, row_processors))
        grammar = None
        if may_have_grammar:
            tokenizer = setup.tokenizer_for(model.module)
            grammar = grammar_of(processors, row, len(prompts.ids), tokenizer)
        job = replace(
            shared,
            tokens=[0 if token in marks else token for token in tokens] if marks else tokens,
            ids=prompts.ids[row : row + 1],
            sampling=SamplingConfig(
                bool(prompts.config.do_sample), row_processors, stateless, stage_of, constraint
            ),
            stream=row,
            prediction=[*shared.prediction, *filter(None, sources[row : row + 1])],
            grammar=grammar,
        )
        jobs.append(job)
    return jobs


def _for_row(processor: Any, row: int) -> Any:
    """The repetition penalty holds each row's amount of padding."""
    padding = getattr(processor, "prompt_ignore_length", None)
    if is_stateless(processor) and isinstance(padding, Tensor) and len(padding) > 1:
        processor = copy.copy(processor)
        processor.prompt_ignore_length = padding[row : row + 1]
    return processor
