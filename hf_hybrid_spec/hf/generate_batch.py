"""Transformers' `generate_batch`, with its arguments and its result, on our engine."""

import copy
import time
from typing import Any

from transformers import GenerationConfig
from transformers.utils.logging import get_logger, tqdm

from hf_hybrid_spec.backends.refusals import check_batch_settings
from hf_hybrid_spec.hf.batch import Output, run_batch
from hf_hybrid_spec.hf.jobs import JobMaker
from hf_hybrid_spec.hf.prepare import Call, Method
from hf_hybrid_spec.session.job import Job
from hf_hybrid_spec.target.compat import GenerationOutput, RequestStatus
from hf_hybrid_spec.target.notices import Refusal


def generate_batch(
    plain: Method,
    model: Any,
    call: Call,
    /,
    inputs: list[list[int]],
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    record_timestamps: bool = False,
    progress_bar: bool = False,
    persistent_manager: bool = False,
    warmup: bool = True,
    **settings: Any,
) -> dict[str, GenerationOutput]:
    batching = continuous_batching_config
    try:
        check_batch_settings(batching, persistent_manager)
    except Refusal as refusal:
        call.record.announce(str(refusal))
        flags = record_timestamps, progress_bar, persistent_manager, warmup
        return plain(inputs, generation_config, batching, *flags, **settings)
    tokenizer = settings.pop("tokenizer", None)
    config = copy.deepcopy(generation_config or GenerationConfig())
    if unknown := config.update(**settings):
        raise TypeError(f"generate_batch() got the unknown argument `{min(unknown)}`.")
    copies = generation_config and config.num_return_sequences
    if not copies:
        copies = settings.get("num_return_sequences", model.generation_config.num_return_sequences)
    results = _empty_results(inputs, copies or 1)
    model.eval()  # and it stays so, as after Transformers' own generate_batch
    maker = JobMaker(model, call.generator, config, tokenizer)
    rows = getattr(batching, "max_requests_per_batch", None)

    def job_of(name: str) -> Job:
        return maker(results[name].prompt_ids, prediction=call.prediction)

    sources = []
    with tqdm(total=len(results), disable=not progress_bar, unit="request") as bar:
        for outputs in run_batch(maker, results, job_of, rows, call.record):
            for output in outputs:
                _fill(results[output.key], output, record_timestamps)
                sources.append(output.sources)
            bar.update(len(outputs))
    call.record.stats.token_sources = sources
    return results


def _empty_results(inputs: list[list[int]], copies: int) -> dict[str, GenerationOutput]:
    """A result for each copy of each prompt, under the name that Transformers would give it."""
    suffixes = [*(f"__child#{number}" for number in range(copies - 1)), ""]
    results = {}
    for index, ids in enumerate(inputs):
        for suffix in suffixes:
            name = f"req_{index}{suffix}"
            if not len(ids):
                raise ValueError(f"`inputs` holds a prompt without tokens ({name}).")
            results[name] = GenerationOutput(name, [int(token) for token in ids])
    return results


def _fill(result: GenerationOutput, output: Output, record_timestamps: bool) -> None:
    times = output.times or [time.perf_counter()]
    result.generated_tokens, result.status = output.tokens, RequestStatus.FINISHED
    result.lifespan = times[0], times[-1]
    result.timestamps = output.times if record_timestamps else None
    if output.error is not None:
        result.error, result.status = repr(output.error), RequestStatus.FAILED
        get_logger("transformers").error("%s failed: %s", output.key, result.error)
