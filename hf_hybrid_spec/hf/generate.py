"""Running a generate() call. Transformers prepares it, and we are its loop."""

import dataclasses
import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from hf_hybrid_spec.backends import refusals
from hf_hybrid_spec.backends.eager import linear
from hf_hybrid_spec.drafters.auto import is_auto
from hf_hybrid_spec.engine.sampler import draw_seed
from hf_hybrid_spec.generator.generator import end_call
from hf_hybrid_spec.hf import prepare
from hf_hybrid_spec.hf.columns import Columns, needs_whole_columns
from hf_hybrid_spec.hf.external import ExternalPolicy, output_tap
from hf_hybrid_spec.hf.plain import finish_plainly, prompt_columns, run_plainly
from hf_hybrid_spec.hf.prepare import Call, Method
from hf_hybrid_spec.hf.processors import runs_users_code
from hf_hybrid_spec.session.job import Job
from hf_hybrid_spec.session.session import Session
from hf_hybrid_spec.session.setup import Setup
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.changes import ChangeWatch
from hf_hybrid_spec.target.inputs import CACHE_KEYWORDS, Names
from hf_hybrid_spec.target.notices import Refusal
from hf_hybrid_spec.target.prompts import Prompts, images_to_withhold

_, *PARAMETERS, _ = inspect.signature(GenerationMixin.generate).parameters  # self and **kwargs
_NO_INPUTS = ("tokenizer", "assistant_tokenizer", "trust_remote_code")


def decode(plain: Method, model: Any, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Call `plain`, which is Transformers' generate(), with our loop as its `custom_generate`."""
    arguments = dict(**dict(zip(PARAMETERS, args, strict=False)), **kwargs)
    settings = {name: value for name, value in arguments.items() if name not in PARAMETERS}
    config = model.generation_config
    try:
        compat.check(model)
        config, inputs = compat.merged_config(model, arguments.get("generation_config"), **settings)
        setup, changes = prepare.setup_for(call.generator, config, arguments)
        refusals.check_settings(model, config, arguments | changes)
        setup = prepare.with_draft_length(setup, config, arguments)
    except Refusal as refusal:
        start = prompt_columns(model, arguments)
        return run_plainly(call, refusal, partial(plain, **arguments), start, config)[0]
    names, streamer = Names.of(model), arguments.get("streamer")
    media = names.others({name: inputs[name] for name in inputs if name not in _NO_INPUTS})
    images = images_to_withhold(model, config, media)

    def loop(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        inputs_tensor: Tensor,
        **inputs: Any,
    ) -> Any:
        encoding.close()
        given = input_ids, generation_config, inputs | images, names
        prompts = Prompts(*given, inputs_tensor, media, has_raw_images=bool(images))
        try:
            session, columns = _start(
                model, call, setup, prompts, logits_processor, stopping_criteria, streamer
            )
        except Refusal as refusal:
            prompts.encode_images(model)
            steps = logits_processor, stopping_criteria, generation_config, streamer
            rest = partial(compat.decode_plainly, model, input_ids, *steps, **prompts.inputs)
            return run_plainly(call, refusal, rest, input_ids.shape[1], config)[0]
        with session:
            while not (columns.done or columns.has_model_changed):
                session.engine.step(columns)
            if columns.has_model_changed:
                finish_plainly(session, columns, call.record)
            if columns.is_owed_columns:
                columns.gather(session.engine)
            session.close(columns.outputs())
        if streamer is not None:
            call.record.show()
            streamer.end()
        return _output(model, prompts, columns)

    changes |= prepare.stop_strings_as_criteria(config, arguments) | {"custom_generate": loop}
    with _tuned_encoder(model, setup) as encoding:
        without_images = {name: value for name, value in arguments.items() if name not in images}
        result = plain(**without_images | changes)
    end_call(call.generator)
    return result


def _start(
    model: Any,
    call: Call,
    setup: Setup,
    prompts: Prompts,
    processors: Any,
    criteria: Any,
    streamer: Any,
) -> tuple[Session, Columns]:
    """A session that has the call's rows as its jobs, and the caller's view of those."""
    rows, sample, external = len(prompts.ids), bool(prompts.config.do_sample), call.external
    refusals.check_external(external, rows)
    budget, stopping = prepare.stopping_of(prompts, criteria)
    tap = output_tap(external, model)
    callbacks = [*processors, *criteria] + ([] if streamer is None else [streamer])
    may_change = any(map(runs_users_code, callbacks))
    is_watched = may_change or stopping.criteria is not None
    needs = setup.needs(
        prompts=prompts, budget=budget, reads_outputs=tap is not None, may_change=may_change
    )
    new_policy = None
    if external is not None:
        new_policy = partial(ExternalPolicy, external, setup.policy.max_draft_tokens)
    session = Session(
        model,
        setup,
        call.record,
        needs,
        sample=sample,
        lockstep=rows > 1 and needs_whole_columns(prompts.config, processors, is_watched),
        tap=tap,
        new_policy=new_policy,
    )
    with ExitStack() as stack:
        stack.enter_context(session)
        # One row draws from the global stream, and gets plain sampling's tokens, unless it shares
        # its noise with a drafter. The text must not depend on whether a drafter could be found.
        shares_noise = is_auto(setup.assistant) or (setup.names_drafter and session.drafters)
        seed = draw_seed() if sample and (rows > 1 or shares_noise) else None
        by_row = dataclasses.replace(stopping, criteria=None)  # the criteria see whole columns
        shared = Job([], budget, stopping=by_row, seed=seed, prediction=call.prediction)
        jobs = prepare.jobs_of(prompts, processors, session.model, setup, shared)
        for id, job in enumerate(jobs):
            session.add(job.begin(id, setup.speculator, session.model.device))
        use = session.backend.use
        watch = ChangeWatch(model, use.structure.code, use.forgets) if may_change else None
        sequences = list(session.sequences.values())
        columns = Columns(sequences, prompts, processors, criteria, streamer, watch)
        stack.pop_all()
    return session, columns


def _output(model: Any, prompts: Prompts, columns: Columns) -> Any:
    if not prompts.config.return_dict_in_generate:
        return columns.sequences()
    has_encoder = model.config.is_encoder_decoder
    kind = compat.EncoderDecoderOutput if has_encoder else compat.DecoderOnlyOutput
    keyword = next(field.name for field in dataclasses.fields(kind) if field.name in CACHE_KEYWORDS)
    cache = next(prompts.inputs[name] for name in CACHE_KEYWORDS if name in prompts.inputs)
    return kind(columns.sequences(), columns.scores, columns.logits, **{keyword: cache})


def _tuned_encoder(model: Any, setup: Setup) -> ExitStack:
    """Until it is closed, the encoder that generate() runs has our matmuls.

    Only in float32: the call may yet fall back, and must then round as plain decoding does.
    """
    stack = ExitStack()
    if setup.fast_linear and model.config.is_encoder_decoder and model.dtype is torch.float32:
        stack.enter_context(linear.attached(model))
        with torch.no_grad():
            stack.enter_context(linear.active(measured=setup.policy.cost is None))
    return stack
