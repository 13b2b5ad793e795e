"""One accelerated generate(), from the inputs that Transformers has prepared to its result."""

import dataclasses
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from hf_hybrid_spec.engine.sampler import KeyedNoise, Sampler, draw_seed
from hf_hybrid_spec.engine.sequence import Sequence, Stopping
from hf_hybrid_spec.engine.stats import Recorder
from hf_hybrid_spec.integration.assembly import Assembly, usage_of
from hf_hybrid_spec.integration.columns import Columns, needs_whole_columns
from hf_hybrid_spec.integration.config import Setup
from hf_hybrid_spec.integration.external import ExternalPolicy
from hf_hybrid_spec.integration.options import Prepared
from hf_hybrid_spec.models.causal_lm import PreparedBatch, positions_of
from hf_hybrid_spec.models.chain_runner import holds_tokens
from hf_hybrid_spec.models.model_runner import ModelRunner
from hf_hybrid_spec.policy.protocols import Policy

_OUTPUT_FIELDS = {field.name for field in dataclasses.fields(GenerateDecoderOnlyOutput)}
_CACHE_FIELD = "cache" if "cache" in _OUTPUT_FIELDS else "past_key_values"


class Call:
    """Every row joins the engine at the start, and leaves it at the end."""

    def __init__(self, module: Any, setup: Setup, prepared: Prepared, stack: ExitStack) -> None:
        self._setup, self._prepared, self._stack = setup, prepared, stack
        mask = prepared.inputs.get("attention_mask")
        mask = (prepared.mask if mask is None else mask).cpu() != 0
        usage = usage_of(
            setup.config,
            batch=len(mask) > 1 or not mask.all(),
            has_holes=bool((mask[:, :-1] > mask[:, 1:]).any()),
            budget=prepared.stopping()[0],
            has_readers=prepared.runs_users_code,
        )
        self._mask, self._usage = mask, usage
        self._assembly = Assembly(module, setup, usage, stack)
        self.obstacle = self._assembly.obstacle

    def run(self, recorder: Recorder, streamer: Any, tokenizer: Any, external: Any = None) -> Any:
        """`external` is a generator that is to be asked through its two methods."""
        prepared, assembly, config = self._prepared, self._assembly, self._prepared.config
        cache = prepared.inputs[assembly.target.cache_keyword]
        runner = ModelRunner(assembly.target, self._setup.prefixes, self._batch(cache))
        self._stack.callback(runner.close)
        budget, stopping = prepared.stopping()
        sequences = self._sequences(budget, dataclasses.replace(stopping, criteria=None))
        columns = Columns(prepared, sequences, stopping.criteria, streamer)
        lockstep = len(sequences) > 1 and needs_whole_columns(prepared)
        policy: Policy
        if external is None:
            policy = assembly.policy(bool(config.do_sample), tokenizer, lockstep)
        else:
            cap = self._setup.config.policy.max_draft_tokens
            policy = ExternalPolicy(external, sequences[0], runner, assembly.target.vocab_size, cap)
        engine = assembly.engine(runner, policy, recorder, lockstep)
        for sequence in sequences:
            engine.add(sequence)
        recorder.lap("setup")
        while not columns.done:
            engine.step(columns)
        runner.close(columns.outputs())
        for sequence in sequences:
            engine.remove(sequence)
            recorder.add_row(sequence.sources[: sequence.end])
        assembly.report(sequences)
        assembly.finish(runner, recorder)
        if not config.return_dict_in_generate:
            return columns.sequences()
        return GenerateDecoderOnlyOutput(
            columns.sequences(), columns.scores, columns.logits, **{_CACHE_FIELD: cache}
        )

    def _batch(self, cache: Any) -> PreparedBatch:
        prepared, config, mask = self._prepared, self._prepared.config, self._mask
        positions = prepared.inputs.get("position_ids")
        chunks = config.prefill_chunk_size and not self._assembly.target.fused  # that has its own
        is_ordinary = (
            not (self._usage.has_holes or chunks or holds_tokens(cache))
            and mask.shape == prepared.ids.shape
            and bool(mask[:, -1].all())
            and (positions is None or _are_usual(positions.cpu(), mask))
        )
        wants_cache = config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
        return PreparedBatch(
            prepared.ids, config, prepared.inputs, bool(wants_cache), not mask.all(), is_ordinary
        )

    def _sequences(self, budget: int, stopping: Stopping) -> list[Sequence]:
        prepared, sequences = self._prepared, []
        keyed = prepared.config.do_sample and (len(prepared.ids) > 1 or self._assembly.drafters)
        seed = draw_seed() if keyed else None
        for row, prompt in enumerate(prepared.prompts()):
            request = self._setup.speculator.request(row, prompt, budget)
            noise = None if seed is None else KeyedNoise(seed, row)
            sampler = Sampler(request, prepared.ids[row : row + 1], prepared.sampling(row), noise)
            sequences.append(Sequence(request, sampler, stopping))
        return sequences


def _are_usual(positions: Tensor, mask: Tensor) -> bool:
    return positions.shape[1] == mask.shape[1] and bool(
        (positions == positions_of(mask))[mask].all()
    )
