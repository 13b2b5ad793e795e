"""Transformers' `generate_batch`, with its arguments and its result, on our engine."""

import copy
import time
from typing import Any

from transformers import GenerationConfig
from transformers.utils.logging import get_logger, tqdm

from hf_hybrid_spec.backends.refusals import check_batch_settings
from hf_hybrid_spec.hf.batcher import Batcher, Task
from hf_hybrid_spec.hf.prepare import Call, Method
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
    copies = (generation_config and config.num_return_sequences) or settings.get(
        "num_return_sequences", model.generation_config.num_return_sequences
    )
    suffixes = [*(f"__child#{number}" for number in range((copies or 1) - 1)), ""]
    tasks = [
        Task(f"req_{index}{suffix}", [int(token) for token in ids], prediction=call.prediction)
        for index, ids in enumerate(inputs)
        for suffix in suffixes
    ]
    if empty := [task.key for task in tasks if not task.ids]:
        raise ValueError(f"`inputs` holds a prompt without tokens ({empty[0]}).")
    outputs = {task.key: GenerationOutput(task.key, task.ids) for task in tasks}
    model.eval()  # and it stays so, as after Transformers' own generate_batch
    rows = getattr(batching, "max_requests_per_batch", None)
    with tqdm(total=len(tasks), disable=not progress_bar, unit="request") as bar:
        for ended in Batcher(model, call.generator, config, tokenizer).run(
            tasks, rows, call.record
        ):
            bar.update(len(ended))
    for task, output in zip(tasks, outputs.values(), strict=True):
        times = task.times or [time.perf_counter()]
        output.generated_tokens, output.status = task.tokens, RequestStatus.FINISHED
        output.lifespan = times[0], times[-1]
        output.timestamps = task.times if record_timestamps else None
        if task.error is not None:
            output.error, output.status = repr(task.error), RequestStatus.FAILED
            get_logger("transformers").error("%s failed: %s", task.key, output.error)
    call.record.stats.token_sources = [task.sources for task in tasks]
    return outputs
