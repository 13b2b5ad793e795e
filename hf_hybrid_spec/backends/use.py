"""The facts about one use of a model, by which a backend accepts or declines it."""

import math
import time
from contextlib import ExitStack
from functools import cached_property

import torch

from hf_hybrid_spec.backends import probe
from hf_hybrid_spec.backends.limits import Limits
from hf_hybrid_spec.backends.needs import Needs
from hf_hybrid_spec.backends.verdicts import Verdicts
from hf_hybrid_spec.policy.cost import Sparsity
from hf_hybrid_spec.storage.state import release
from hf_hybrid_spec.target.caches import holds_state, reach_of, self_attention, stored_layers
from hf_hybrid_spec.target.identity import checksum, structure_of
from hf_hybrid_spec.target.knowledge import knowledge_of
from hf_hybrid_spec.target.model import CausalLM, sparsity_of
from hf_hybrid_spec.target.prompts import MediaKey, Prompts, placeholders

MAX_PROBED_COLUMNS = 8192  # for a repository's own code; that probe's cache is held twice
_MIN_PROBED_COLUMNS = 256


class ModelUse:
    """A model with what one call or batch needs of it. It lasts until `stack` closes."""

    def __init__(
        self,
        model: CausalLM,
        needs: Needs,
        prompts: Prompts | None,
        would_compile: bool,
        stack: ExitStack,
    ) -> None:
        """`prompts` are those of `needs`, on a cache that can grow.

        `would_compile` says whether Transformers would compile the model for their own cache.
        """
        self.model, self.needs, self.prompts = model, needs, prompts
        self.is_compiled = would_compile or model.compiled is not None  # in plain decoding
        self.stack = stack
        self.knowledge = knowledge_of(model.module)
        self.structure = structure_of(model.module)
        self.is_training: bool = model.module.training  # then its weights will soon change
        self.advice: list[str] = []  # what holds this use back, for the user
        self.is_batch = needs.batch
        self.columns = math.inf  # the most that a row can come to
        self.limits: Limits | None = None
        if prompts is not None:
            has_rows = len(prompts.ids) > 1 and not model.has_encoder
            self.is_batch = has_rows or prompts.is_padded
            self.columns = prompts.mask.shape[1] + needs.budget
            self.limits = Limits.after(model, prompts, needs.budget)
        is_remote = needs.is_target and self.structure.code.is_remote
        self.max_columns = MAX_PROBED_COLUMNS if is_remote else math.inf
        self.verdicts = Verdicts(model, self.structure, self.is_batch)

    def passes_probe(self, trial: probe.Trial) -> bool:
        return self.verdicts.passes(trial, self.probed_columns)

    @property
    def probed_columns(self) -> int:
        """Remote code is probed at the call's length, as a short text cannot vouch for a mask."""
        if self.max_columns == math.inf:
            return 0
        longest = int(min(self.columns, self.max_columns))
        rounded = max(1 << (longest - 1).bit_length(), _MIN_PROBED_COLUMNS)  # for later calls
        return min(rounded, self.model.position_limit)

    @cached_property
    def checksum(self) -> bytes | None:
        """The checksum of the weights, which takes one read of them all. None if unreadable."""
        start = time.perf_counter()
        digest = checksum(self.model.module, self.structure.tensors)
        self.knowledge.checksum_seconds = time.perf_counter() - start
        return digest

    @property
    def lasting_identity(self) -> tuple[object, ...] | None:
        """What tells this model from any other in every process. None if it cannot be read."""
        if self.checksum is None:
            return None
        return self.checksum, self.structure.key, release(), torch.backends.cpu.get_cpu_capability()

    @property
    def sparsity(self) -> Sparsity:
        return self.knowledge.once(Sparsity, lambda: sparsity_of(self.model.module))

    @cached_property
    def reach(self) -> float:
        """The length from which a window or a recurrent layer keeps a text from being cut back."""
        return reach_of(self.model.new_cache())

    @property
    def forgets(self) -> bool:
        """Whether a row may grow so long that taking tokens back means running earlier ones."""
        return self.reach <= self.columns

    @cached_property
    def is_text(self) -> bool:
        """Whether token ids alone describe the prompts: no media, cache or custom positions."""
        prompts, model = self.prompts, self.model
        if prompts is None:
            return True
        if model.extra.has_media or model.is_conditioned or not self._starts_afresh(prompts):
            return False
        has_one_token_type = all(
            len(types.cpu()[prompts.mask].unique()) == 1 for types in model.extra.types.values()
        )
        return prompts.has_usual_positions and has_one_token_type and self._ignores_token_types

    @cached_property
    def media_key(self) -> MediaKey | None:
        """What describes a single prompt besides its token ids, if that can be said."""
        prompts, model = self.prompts, self.model
        if prompts is None or not model.extra.has_media or self.is_batch:
            return None
        if not (self._starts_afresh(prompts) and self._ignores_token_types):
            return None
        return prompts.media_key(placeholders(model.module.config), model.extra)

    @property
    def asks_for_chunks(self) -> bool:
        """Whether the call bounds its prefill's memory with Transformers' `prefill_chunk_size`."""
        return self.prompts is not None and bool(self.prompts.config.prefill_chunk_size)

    @property
    def wants_cache(self) -> bool:
        """Whether the caller will see the call's Transformers cache."""
        return self.prompts is not None and self.prompts.wants_cache(self.model.cache_keyword)

    @cached_property
    def owes_whole_text(self) -> bool:
        """Whether the caller will see a cache without the model's windows, and may cut it back."""
        if self.prompts is None or not self.wants_cache:
            return False
        return reach_of(self.prompts.inputs[self.model.cache_keyword]) > self.reach

    def _starts_afresh(self, prompts: Prompts) -> bool:
        """Whether the prompts are whole, and padded on the left only."""
        layers = stored_layers(self_attention(prompts.inputs[self.model.cache_keyword]))
        return (
            not (prompts.has_holes or any(map(holds_state, layers)))
            and prompts.mask.shape == prompts.ids.shape
            and bool(prompts.mask[:, -1:].all())
        )

    @property
    def _ignores_token_types(self) -> bool:
        return not self.model.extra.types or self.verdicts.holds(probe.ignores_token_types)
