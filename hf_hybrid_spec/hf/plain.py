"""Plain decoding: for a call that is refused, and for the rest of one whose model has changed."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.backends.refusals import MODEL_CHANGED
from hf_hybrid_spec.generator.generator import HybridCandidateGenerator, setup_of
from hf_hybrid_spec.hf.columns import Columns
from hf_hybrid_spec.hf.prepare import Call
from hf_hybrid_spec.machine.memory import trim_lenders
from hf_hybrid_spec.policy.draft import TARGET
from hf_hybrid_spec.session.session import Session
from hf_hybrid_spec.session.tally import Record
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.compiling import eagerly
from hf_hybrid_spec.target.notices import Refusal


def run_plainly(
    call: Call, refusal: Refusal, plain: Callable[[], Any], start: int, config: Any
) -> tuple[Any, list[list[int]]]:
    """What `plain` returns, and each row's new tokens, which follow `start` columns in that."""
    record = call.record
    record.announce(str(refusal))
    record.show()
    is_ours = isinstance(call.generator, HybridCandidateGenerator)
    if is_ours and (prefixes := setup_of(call.generator).prefixes):
        prefixes.shrink(0)  # this call's need is unknown, and it could not be repeated
    trim_lenders()
    result = plain()
    sequences, rows = getattr(result, "sequences", result), []
    if isinstance(sequences, Tensor) and sequences.ndim == 2:
        rows = [until_eos(tokens, eos_ids(config)) for tokens in sequences[:, start:].tolist()]
    for tokens in rows:
        record.add_row([TARGET] * len(tokens))
    record.stats.target_passes += max(map(len, rows), default=0)
    record.lap("plain")
    return result, rows


def finish_plainly(session: Session, columns: Columns, record: Record) -> None:
    """Go on from the last column that the caller has seen, as Transformers' own loop would.

    That loop cannot itself be entered half-way: it would start the rows that have ended again.
    """
    model, prompts = session.model, session.backend.use.prompts
    assert prompts is not None and columns.watch is not None
    record.announce(MODEL_CHANGED)
    outputs = columns.outputs()
    with columns.watch.undone():
        session.runner.hand_back(outputs)
    columns.rewind()
    module, inputs = model.module, dict(prompts.inputs)
    for _ in outputs[0]:
        inputs = compat.inputs_after(module, compat.CausalLMOutput(), inputs)
    while not columns.done:
        ids = columns.sequences()
        step = module.prepare_inputs_for_generation(ids, next_sequence_length=1, **inputs)
        with nullcontext() if model.compiled is None else eagerly():
            output = module(**step, return_dict=True)
        model.passes += 1
        inputs = compat.inputs_after(module, output, inputs)
        columns.extend(output.logits[:, -1])
    prompts.inputs[model.cache_keyword] = inputs[model.cache_keyword]
    record.lap("plain")


def prompt_columns(model: Any, arguments: dict[str, Any]) -> int:
    """How many columns of generate()'s result will come before the new tokens."""
    names = ("decoder_input_ids",) if model.config.is_encoder_decoder else ("inputs", "input_ids")
    given = [ids for name in names if isinstance(ids := arguments.get(name), Tensor)]
    if given and not given[0].is_floating_point():
        return given[0].shape[-1]
    return int(model.config.is_encoder_decoder or arguments.get("inputs_embeds") is None)


def eos_ids(config: Any) -> set[int]:
    eos = config.eos_token_id
    return set() if eos is None else set(torch.as_tensor(eos).flatten().tolist())


def until_eos(tokens: list[int], eos: set[int]) -> list[int]:
    """`tokens` up to and with the first EOS."""
    return tokens[: next((i + 1 for i, token in enumerate(tokens) if token in eos), len(tokens))]
