"""Deciding how a model will run, or why it cannot, and what the user could do about that."""

import math
import time
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch

from hf_hybrid_spec.backends import probe, refusals
from hf_hybrid_spec.backends.cpu import prefill, routes
from hf_hybrid_spec.backends.cpu.decoder import FusedDecoder
from hf_hybrid_spec.backends.cpu.kernels import native
from hf_hybrid_spec.backends.cpu.runner import FusedRunner
from hf_hybrid_spec.backends.eager import linear
from hf_hybrid_spec.backends.eager.chain import ChainRunner
from hf_hybrid_spec.backends.eager.static import StaticRunner, padded_cost
from hf_hybrid_spec.backends.eager.tree import TreeRunner, layer_windows, uniform_columns
from hf_hybrid_spec.backends.limits import Limits
from hf_hybrid_spec.backends.ragged import RaggedRunner
from hf_hybrid_spec.backends.static_cache import standing_in
from hf_hybrid_spec.machine import cgroups
from hf_hybrid_spec.policy.cost import Cost, CostByContext, Sparsity, knee_of
from hf_hybrid_spec.policy.draft import Id
from hf_hybrid_spec.storage.state import StateDir, release
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.caches import (
    has_own_layers,
    holds_state,
    reach_of,
    self_attention,
    stored_layers,
)
from hf_hybrid_spec.target.compiling import compiler_of
from hf_hybrid_spec.target.identity import checksum, structure_of
from hf_hybrid_spec.target.inputs import NO_EXTRA, ExtraInputs
from hf_hybrid_spec.target.knowledge import knowledge_of
from hf_hybrid_spec.target.model import CausalLM, sparsity_of
from hf_hybrid_spec.target.notices import Refusal
from hf_hybrid_spec.target.prompts import MediaKey, Prompts, placeholders

MAX_PROBED_COLUMNS = 8192  # for a repository's own code; that probe's cache is held twice


@dataclass(frozen=True)
class Needs:
    """How a model is to be used."""

    fast: bool = False  # whether our CPU code may run
    measured: bool = True  # whether choices may depend on a clock
    exact: bool = True  # False for a drafter, whose logits cannot affect the output
    batch: bool = False  # whether there may be several rows; `prompts` say that for themselves
    budget: int = 256  # the most new tokens of a row
    prompts: Prompts | None = None  # None: each row is only its tokens, and rows come and go
    extra: ExtraInputs = NO_EXTRA  # for such rows, the inputs beside their tokens
    own_cache: bool = False  # whether someone reads the model's outputs, and so its own cache
    trusts_custom_code: bool = False  # whether the user vouches for hooks and forward functions
    may_change: bool = False  # whether the user's code runs between passes, and may change it
    compiled: Any = None  # what plain decoding would call the model through, if compiled
    salts: dict[Id, str] = field(default_factory=dict)  # as in `Job`, of the rows that have one
    state_dir: StateDir | None = None


def plan(module: Any, needs: Needs, stack: ExitStack) -> "Plan":
    """How `module` will run until `stack` closes. Raises a `Refusal` if it cannot take drafts."""
    model = CausalLM(module, needs.fast, needs.measured, extra=needs.extra)
    prompts, compiled = needs.prompts, needs.compiled
    if prompts is not None:
        refusals.check_prompts(model, prompts, needs.budget)
        prompts, compiled = stack.enter_context(standing_in(model, prompts))
        model.extra = ExtraInputs.of(module, prompts.ids, prompts.inputs, prompts.source)
        refusals.check_input(model, prompts, model.extra.unforeseeable)
    elif needs.exact:
        refusals.check_rows_can_join(model)
    try:
        result = Plan(model, needs, prompts, compiler_of(model.compiled or compiled), stack)
        result.choose_runner()
    except Refusal:
        raise
    except Exception as error:  # such as a layer that we do not understand
        raise refusals.could_not_probe(module, error) from error
    return result


class Plan:
    """Probes are run once for each structure of a model, so a later plan costs little."""

    def __init__(
        self,
        model: CausalLM,
        needs: Needs,
        prompts: Prompts | None,
        compiler: Any,
        stack: ExitStack,
    ) -> None:
        self.model, self.needs, self.prompts = model, needs, prompts
        self.compiler, self._stack = compiler, stack
        self.knowledge = knowledge_of(model.module)
        self.structure = structure_of(model.module)
        model.fast &= compiler is None
        if model.fast:
            stack.enter_context(linear.attached(model.module))
        if model.fast and model.device.type == "cpu":
            stack.enter_context(cgroups.within_cpu_quota())
        self.is_batch, self.columns, self.limits = needs.batch, math.inf, None
        if prompts is not None:
            has_rows = len(prompts.ids) > 1 and not model.has_encoder
            self.is_batch = has_rows or prompts.is_padded
            self.columns = prompts.mask.shape[1] + needs.budget
            self.limits = Limits.after(model, prompts, needs.budget)
        # Remote code is probed at the call's length, since a short text cannot vouch for a mask.
        is_remote = needs.exact and self.structure.code.is_remote
        self.max_columns = MAX_PROBED_COLUMNS if is_remote else math.inf
        self.decoder: FusedDecoder | None = None
        self.windows: list[int | None] | None = None  # by layer, if its own forward takes trees
        self.advice: list[str] = []

    def choose_runner(self) -> None:
        """The fused decoder; or else trees in the model's own forward; or else chains."""
        model, code = self.model, self.structure.code
        if self.limits is not None:  # first, since a probe would reset dynamic RoPE's scaling
            refusals.check_limits(model, self.limits)
        if self.needs.exact and not self.needs.trusts_custom_code:
            refusals.check_custom_code(code)
        if self.needs.exact:
            foreign = set(code.foreign_loop)
            if compat.STEP_INPUTS in foreign and self._holds(probe.prepares_stock_inputs):
                foreign.remove(compat.STEP_INPUTS)
            refusals.check_loop(foreign)
        if model.is_conditioned and not model.has_encoder:
            model.is_conditioned = not self._holds(probe.ignores_step_inputs)
        if (obstacle := self._obstacle_to_trees()) is None:
            self.decoder = self._fused_decoder()
            if self.decoder is None and (windows := layer_windows(model)) is not None:
                self.windows = windows if self.passes_probe(probe.tree_trial) else None
        if self.limits is not None and self.limits.restart < math.inf and not self.is_text:
            raise Refusal(self.limits.reason)  # a restart has only the tokens
        if self.compiler is not None and self.needs.exact:
            refusals.check_compiled(code, self.trees)
        self.advice += [prefill.ADVICE] * self.prefers_own_prefill
        if not self.trees:
            if not self.passes_probe(probe.chain_trial):
                raise refusals.failed_probe(model.module, code)
            cause = obstacle or "this architecture or attention kernel takes no mask of ours"
            self.advice.append(
                f"Each draft was one chain, not a tree, and rows advanced together: {cause}."
            )

    @property
    def trees(self) -> bool:
        return self.decoder is not None or self.windows is not None

    def new_runner(self, pads: bool = True, eager: bool = False) -> RaggedRunner | ChainRunner:
        if self.decoder is not None:
            return FusedRunner(self.model, self.decoder, self.owes_whole_text)
        if self.windows is None:
            return ChainRunner(self.model)
        if self.compiler is None or eager:
            return TreeRunner(self.model, self.windows, pads)
        return StaticRunner(self.model, self.windows, pads, self.compiler, self._stack)

    def _obstacle_to_trees(self) -> str | None:
        """Why the model must keep its own cache and masks, if that is known without a probe."""
        model, prompts, code, extra = (
            self.model,
            self.prompts,
            self.structure.code,
            self.model.extra,
        )
        if self.needs.exact and code.any_foreign:
            return f"{code.any_foreign} is not stock code; take it out to get every short cut"
        if self.needs.own_cache:
            return "the candidate generator reads the model's own outputs"
        if model.is_conditioned:
            return "every pass attends to an encoder's output"
        if extra.has_media and model.numbers_by_column:
            return "the model counts its positions by what it saw in the media"
        scales_batch = self.columns > uniform_columns(model.config) - 1
        if self.is_batch and (model.numbers_by_column or scales_batch):
            return "the model counts padding as text; pass one row at a time"
        if prompts is None:
            return None
        if min(self.columns, model.position_limit) > self.max_columns:
            return f"remote code is probed up to {self.max_columns} tokens; lower `max_new_tokens`"
        if prompts.has_holes and any(layer_windows(model) or [True]):
            return "a sliding window counts the padding inside a row; pad on the left only"
        # Scaling goes by the longest row, and top-k's ties by the cache's columns.
        if self.limits is not None and (len(prompts.ids) > 1 or self.limits.is_top_k):
            return f"{self.limits.reason}; lower `max_new_tokens`"
        has_media = extra.has_media and "inputs_embeds" not in extra.prompt
        if has_media and placeholders(model.module.config).isdisjoint(
            prompts.ids.flatten().tolist()
        ):
            return "only the model knows which columns its media take"
        return None

    def _fused_decoder(self) -> FusedDecoder | None:
        model = self.model
        if model.device.type != "cpu":
            return None
        found: FusedDecoder | str = "`fast_linear` is off; leave it at its default"
        if self.compiler is not None:
            found = "the model is compiled; on a CPU it is usually faster uncompiled"
        elif model.fast:
            found = FusedDecoder.of(model.module, self.structure.code)
        if isinstance(decoder := found, FusedDecoder):
            # The first of four axes only tells texts apart, and new text is alike on the others.
            axes, takes_axes = model.extra.offsets, decoder.weights.family.has_position_axes
            if model.first_position or not (axes is None or (takes_axes and not axes[-3:].any())):
                found = "the model numbers its positions in its own way"
            elif self._verdict(FusedDecoder, lambda: decoder.matches(model.module) or None):
                decoder.picks_routes = self.needs.measured and routes.has_matrix_units()
                return decoder
            else:
                found = "its logits are not those of the model's own forward"
        self.advice.append(f"The fused CPU decoder did not run: {found}.")
        return None

    @cached_property
    def prefers_own_prefill(self) -> bool:
        """Whether the model's own forward runs prompts that the fused decoder could."""
        if self.decoder is None or self.prompts is None or not self.is_text:
            return False
        tokens = int(self.prompts.mask.sum())
        return prefill.would_lose(self.decoder, self.model.width, tokens, self.needs.budget)

    @cached_property
    def checksum(self) -> bytes | None:
        """That of the weights, which takes one read of them all."""
        start, weights = time.perf_counter(), checksum(self.model.module, self.structure.tensors)
        self.knowledge.checksum_seconds = time.perf_counter() - start
        return weights

    @property
    def lasting_identity(self) -> tuple[object, ...] | None:
        """What tells this model from any other in every process. None if it cannot be read."""
        if self.checksum is None:
            return None
        return self.checksum, self.structure.key, release(), native.host_cpu()

    @cached_property
    def is_text(self) -> bool:
        """True if token ids alone describe the prompts: no media, cache or custom positions."""
        prompts, model = self.prompts, self.model
        if prompts is None:
            return True
        if model.extra.has_media or model.is_conditioned or not self._starts_afresh(prompts):
            return False
        types = (own.cpu()[prompts.mask] for own in model.extra.types.values())
        is_uniform = all(len(own.unique()) == 1 for own in types)
        return prompts.has_usual_positions and is_uniform and self._ignores_token_types

    @cached_property
    def media_key(self) -> MediaKey | None:
        """What describes a single prompt besides its token ids, if that can be said."""
        prompts, model = self.prompts, self.model
        if prompts is None or not model.extra.has_media or self.is_batch:
            return None
        if not (self._starts_afresh(prompts) and self._ignores_token_types):
            return None
        return prompts.media_key(placeholders(model.module.config), model.extra)

    @cached_property
    def owes_whole_text(self) -> bool:
        """Whether the caller will see a cache without the model's windows, and may cut it back."""
        prompts, model = self.prompts, self.model
        if prompts is None or not prompts.wants_cache(model.cache_keyword):
            return False
        return reach_of(prompts.inputs[model.cache_keyword]) > reach_of(model.new_cache())

    def resumes_before_media(self) -> bool:
        prompts, media = self.prompts, self.media_key
        assert prompts is not None and media is not None
        test = partial(probe.resumes_before_media, prompts=prompts, media=media)
        return self._holds(test, (probe.resumes_before_media, *sorted(prompts.media)))

    def obstacle_to_reuse(self) -> str | None:
        """Why keys and values may depend on more than the text, the weights and the structure."""
        model, structure = self.model, self.structure
        if structure.code.any_foreign:
            return f"{structure.code.any_foreign} is not stock code, and may depend on anything"
        if structure.unreadable:
            return (
                f"the value of `{structure.unreadable}` cannot be read; make it a number or tensor"
            )
        if model.module.training:
            return "the model is in training mode; call its eval()"
        if model.is_conditioned or has_own_layers(model.new_cache()):
            return "this architecture keeps more than keys and values"
        if self.limits is not None and self.limits.first < 0:
            return self.limits.reason
        if self.owes_whole_text or not (self.is_text or self.media_key):
            return "the call brings a cache, positions, padding or media of its own"
        return None

    def _starts_afresh(self, prompts: Prompts) -> bool:
        """Whether the prompts are whole, padded on the left only, and run in one pass."""
        layers = stored_layers(self_attention(prompts.inputs[self.model.cache_keyword]))
        has_chunks = prompts.config.prefill_chunk_size and not self.decoder  # that has its own
        return (
            not (prompts.has_holes or has_chunks or any(map(holds_state, layers)))
            and prompts.mask.shape == prompts.ids.shape
            and bool(prompts.mask[:, -1:].all())
        )

    @property
    def _ignores_token_types(self) -> bool:
        return not self.model.extra.types or self._holds(probe.ignores_token_types)

    @cached_property
    def cost(self) -> Cost:
        cost = self._measured_cost
        return padded_cost(cost, self.model.device) if self.compiler and self.trees else cost

    @property
    def cost_of_copy(self) -> CostByContext:
        """Of the 4-bit copy, whose bytes and arithmetic both take a third of a 16-bit model's."""
        return self._curves("copy", knee_of("cpu") / 2)

    def measured_costs(self) -> dict[str, CostByContext]:
        """By names that mean the same in every process."""
        return {own.name: own for own in (self._measured_cost, self.cost_of_copy)}

    @property
    def sparsity(self) -> Sparsity:
        return self.knowledge.once(Sparsity, lambda: sparsity_of(self.model.module))

    @property
    def _measured_cost(self) -> CostByContext:
        model, knee = self.model, knee_of(self.model.device.type)
        if self.decoder is not None:  # its arithmetic is float32, however few bytes it reads
            knee *= (1 if self.decoder.weights.is_quantized else model.dtype.itemsize) / 4
        return self._curves((model.fast, self.decoder is not None, self.compiler is None), knee)

    def _curves(self, runner: Hashable, knee: float) -> CostByContext:
        name = repr((runner, self.model.device, self.model.dtype, torch.get_num_threads()))
        curves: dict[Any, Any] = self.knowledge.once((Cost, name), dict)
        # A layer has about 12 * width ** 2 weights, and attention 2 * width products for a token.
        return CostByContext(curves, knee, 6 * self.model.width, self.sparsity, name)

    @property
    def padding(self) -> float:
        """What a slot of padding costs, over a token."""
        if self.decoder is not None:
            return 0.0
        packs = (
            self.is_batch and self.model.fast and self.trees and linear.covers(self.model.module)
        )
        return linear.PADDING if packs else 1.0

    def passes_probe(self, trial: probe.Trial) -> bool:
        model, columns = self.model, 0
        if self.max_columns < math.inf and trial is not probe.resume_trial:
            reach = int(min(self.columns, self.max_columns))  # rounded up, for later calls
            columns = min(max(1 << (reach - 1).bit_length(), 256), model.position_limit)

        def test() -> bool | None:
            twin = CausalLM(model.module, model.fast, model.measured, extra=model.extra)
            twin.is_conditioned = model.is_conditioned
            return probe.probe(twin, trial, self.is_batch, columns)

        return self._verdict((trial, self.is_batch, columns), test)

    def _holds(self, test: Callable[[CausalLM], bool | None], question: Hashable = None) -> bool:
        """The verdict is filed under `question`, or else under the test itself."""
        model = self.model
        twin = partial(CausalLM, model.module, extra=model.extra)
        return self._verdict(question or test, lambda: test(twin()))

    def _verdict(self, question: Hashable, test: Callable[[], bool | None]) -> bool:
        model = self.model
        subject = self.structure.key, model.extra.signature, model.device, model.dtype
        return self.knowledge.verdict((question, subject), test)
