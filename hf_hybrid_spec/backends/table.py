"""The ways to run a model, fastest first, and the choice among them."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

from hf_hybrid_spec.backends import probe, refusals
from hf_hybrid_spec.backends.contract import Backend
from hf_hybrid_spec.backends.cpu.backend import FusedBackend
from hf_hybrid_spec.backends.cuda.backend import GraphBackend
from hf_hybrid_spec.backends.eager import linear
from hf_hybrid_spec.backends.eager.backends import ChainBackend, TreeBackend
from hf_hybrid_spec.backends.needs import Needs
from hf_hybrid_spec.backends.static_cache import standing_in
from hf_hybrid_spec.backends.use import ModelUse
from hf_hybrid_spec.machine import cgroups
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.inputs import ExtraInputs
from hf_hybrid_spec.target.knowledge import Knowledge
from hf_hybrid_spec.target.model import CausalLM
from hf_hybrid_spec.target.notices import Refusal
from hf_hybrid_spec.target.trainers import autocast_dtype

BACKENDS: list[type[Backend]] = [GraphBackend, FusedBackend, TreeBackend, ChainBackend]


def choose_backend(module: Any, needs: Needs, stack: ExitStack) -> Backend:
    """The first backend that accepts `module`. It can be used until `stack` closes.

    The reasons of those before it become advice. If the model cannot take drafts, this raises a
    `Refusal`. Probes run once for each structure of a model, so a later choice costs little.
    """
    model = CausalLM(module, extra=needs.extra)
    prompts, would_compile = needs.prompts, False
    if prompts is not None:
        refusals.check_prompts(model, prompts, needs.budget)
        prompts, would_compile = stack.enter_context(standing_in(model, prompts))
        model.extra = ExtraInputs.of(module, prompts.ids, prompts.inputs, prompts.source)
        refusals.check_input(model, prompts, model.extra.unforeseeable)
    elif needs.is_target:
        refusals.check_rows_can_join(model)
    try:
        use = ModelUse(model, needs, prompts, would_compile, stack)
        if needs.fast:
            _tune_for_cpu(use)
        _check_model(use)
        for candidate in BACKENDS:
            if needs.is_frugal and not candidate.is_frugal:
                candidate.let_go(use.knowledge)
                continue
            answer = candidate.accept(use)
            if isinstance(answer, Backend):
                return answer
            if answer:
                use.advice.append(answer)
    except Refusal:
        raise
    except Exception as error:  # such as a layer that we do not understand
        raise refusals.could_not_probe(module, error) from error
    raise refusals.failed_probe(module, use.structure.code)


def let_go(knowledge: Knowledge) -> None:
    """Free the memory that any backend keeps for a model between its uses."""
    for backend in BACKENDS:
        backend.let_go(knowledge)


def _tune_for_cpu(use: ModelUse) -> None:
    """Whichever backend runs, the model's own forward is probed, and may run the prompts."""
    model = use.model
    if not (use.is_compiled or autocast_dtype(model.module)):
        model.tuning = partial(linear.active, measured=use.needs.measured)
        use.stack.enter_context(linear.attached(model.module))
    if model.device.type == "cpu":
        use.stack.enter_context(cgroups.within_cpu_quota())


def _check_model(use: ModelUse) -> None:
    """Raise the refusals that hold for every backend."""
    model, needs, limits, code = use.model, use.needs, use.limits, use.structure.code
    if limits is not None:  # first, since a probe would reset dynamic RoPE's scaling
        refusals.check_limits(model, limits)
    if needs.is_target:
        if not needs.trusts_custom_code:
            refusals.check_custom_code(code)
        foreign = set(code.foreign_loop)
        if compat.STEP_INPUTS in foreign and use.verdicts.holds(probe.prepares_stock_inputs):
            foreign.remove(compat.STEP_INPUTS)
        refusals.check_loop(foreign)
    if model.is_conditioned and not model.has_encoder:
        model.is_conditioned = not use.verdicts.holds(probe.ignores_step_inputs)
    # A restart has only the tokens, and runs them in one pass.
    restarts = limits is not None and limits.restart < math.inf
    if limits is not None and restarts and (use.asks_for_chunks or not use.is_text):
        raise Refusal(limits.reason)
