"""The backend "graphs": which models and calls it can vouch for."""

import logging
import math
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec

import torch

from hf_hybrid_spec.backends.contract import NO_ADVICE, Backend
from hf_hybrid_spec.backends.cuda.choosing import choose_plan
from hf_hybrid_spec.backends.cuda.graphs import BUCKETS
from hf_hybrid_spec.backends.cuda.passes import Passes, fingerprint_of
from hf_hybrid_spec.backends.cuda.plan import Cover, KernelPlan
from hf_hybrid_spec.backends.cuda.pool import HEADROOM, Pool, bytes_of_slot, discard_pool
from hf_hybrid_spec.backends.cuda.prefix import SlotText
from hf_hybrid_spec.backends.cuda.runner import PREFILL_TOKENS, GraphRunner
from hf_hybrid_spec.backends.cuda.survey import Survey, survey
from hf_hybrid_spec.backends.cuda.torch_attention import TorchAttention
from hf_hybrid_spec.backends.cuda.trial import graph_trial
from hf_hybrid_spec.backends.cuda.waits import Unrecordable
from hf_hybrid_spec.backends.obstacles import obstacle_to_trees
from hf_hybrid_spec.backends.use import ModelUse
from hf_hybrid_spec.machine import memory
from hf_hybrid_spec.machine.interpreting import is_interpreting
from hf_hybrid_spec.policy.cost import DENSE, Cost, SteppedCost
from hf_hybrid_spec.policy.draft import Id
from hf_hybrid_spec.prefixes.cache import Found
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.knowledge import Knowledge
from hf_hybrid_spec.target.trainers import autocast_dtype

_WITHOUT_TRITON = (
    "Attention ran in plain PyTorch, which is slower on long texts: our kernels need Triton, a C "
    "compiler, and a GPU of compute capability 8.0 or later."
)
_SAME_BITS = (
    "this model computes in reduced precision. Its text does not depend on the drafts or the "
    "batch, but where two tokens are almost equally likely, it can differ from plain decoding's."
)
_PROBED_TOKENS = 16  # that a probe adds to its text
_MAX_SURVEYS = 8
_NODES_OF_A_ROW = 64  # in a wide pass
_logger = logging.getLogger(__name__)


class GraphBackend(Backend):
    name = "graphs"
    is_frugal = False

    def __init__(self, use: ModelUse, passes: Passes, doubt: str | None) -> None:
        """`doubt` says why a token's bits may depend on its pass, if they may."""
        super().__init__(use)
        self._passes, self._doubt = passes, doubt
        if passes.plan is None:
            use.advice.append(_WITHOUT_TRITON)
        if doubt is not None and use.needs.is_target and not use.model.is_full_precision:
            use.advice.append(f"A near tie may flip with the drafts or the batch: {doubt}.")

    @classmethod
    def accept(cls, use: ModelUse) -> Backend | str:
        if use.model.device.type != "cuda" and not is_interpreting():
            cls.let_go(use.knowledge)  # the model may have been moved from a GPU
            return NO_ADVICE
        if obstacle_to_trees(use):
            return NO_ADVICE  # a later backend gives the reason
        try:
            passes, doubt = _checked_passes(use)
        except Unrecordable as reason:
            cause = str(reason)
        except Exception as error:  # such as a lack of memory; another backend may still do
            _logger.debug("The check of the graph runner raised.", exc_info=True)
            cause = f"they could not be checked ({type(error).__name__})"
        else:
            use.stack.enter_context(passes.pool.in_use(use.is_training))
            return cls(use, passes, doubt)
        if (pool := use.knowledge.made.get(Pool)) is not None:
            pool.shrink(0)  # whichever backend runs will need the memory
        return f"The passes were not CUDA graphs: {cause}."

    @classmethod
    def let_go(cls, knowledge: Knowledge) -> None:
        discard_pool(knowledge)

    def new_runner(self) -> GraphRunner:
        runner = GraphRunner(self.use.model, self._passes, self.use.needs.budget)
        self.use.stack.callback(runner.clear)
        self.use.stack.callback(runner.stop_replaying)  # a drafter in another loop outlives its use
        return runner

    @property
    def prefills_itself(self) -> bool:
        return _prefills_itself(self.use)

    @property
    def unrolls(self) -> bool:
        return self._passes.survey.memory is None  # recurrent layers are moved on by the host

    @property
    def runs_aside(self) -> bool:
        return self.use.model.device.type == "cuda" and self.use.limits is None

    @property
    def prefix_pool(self) -> Hashable:
        return self._passes.pool.serial, self._passes.plan  # other kernels give other bits

    @property
    def reach(self) -> float:
        keeps_all = self.prefills_itself and self._passes.survey.memory is None
        return math.inf if keeps_all else self.use.reach

    def in_tensors(self, found: Found) -> Found | None:
        prefix, following, survey = found.prefix, found.following, self._passes.survey
        if not (isinstance(prefix, SlotText) and isinstance(following, SlotText)):
            return found
        span = following.as_kv(survey).span(0, forgets=False)
        return found._replace(prefix=prefix.as_kv(survey), following=span)

    def bytes_needed(self, prompts: dict[Id, list[int]]) -> int:
        """The pool makes room for itself. This is for recurrent layers, and for the prefill."""
        remembered = _recurrent_bytes(self._passes.survey, len(prompts))
        if not self.prefills_itself:
            return remembered + super().bytes_needed(prompts)
        tokens = min(sum(map(len, prompts.values())), PREFILL_TOKENS)
        return remembered + self.use.model.activation_bytes(tokens)

    def precision_notice(self) -> str | None:
        notice = super().precision_notice()
        return _SAME_BITS if notice and self._doubt is None and self.prefills_itself else notice

    @cached_property
    def cost(self) -> Cost:
        return SteppedCost(self.measured_cost(), BUCKETS)


def _prefills_itself(use: ModelUse) -> bool:
    """Past a limit, such as LongRoPE's, a prompt's keys depend on how much of it a pass holds."""
    return use.is_text and not use.asks_for_chunks and use.limits is None


def _checked_passes(use: ModelUse) -> tuple[Passes, str | None]:
    """Passes that give the model's own logits, and any doubt about their bits.

    Raises `Unrecordable` if there are none, with the reason of the first try.
    """
    _check_model(use)
    reasons = []
    for has_kernels in [True, False] if _has_kernels(use) else [False]:
        try:
            return _passes_by(use, has_kernels)
        except Unrecordable as reason:
            reasons.append(str(reason))
    raise Unrecordable(reasons[0])


def _passes_by(use: ModelUse, has_kernels: bool) -> tuple[Passes, str | None]:
    least = _least_cover(use, has_kernels)
    found = _survey_of(use, has_kernels)
    _check_call(use, found)
    pool = Pool.of(use.knowledge, found.stores, use.model.device)
    passes = Passes(found, pool, TorchAttention(), fingerprint_of(use.model, use.structure))
    doubt: str | None = "our kernels did not run"
    if has_kernels:
        from hf_hybrid_spec.backends.cuda.triton_attention import TritonAttention

        passes = replace(passes, attention=TritonAttention(found, use.model.device))
        plan, doubt = choose_plan(use, passes, least, partial(_passes_probes, use, passes))
        passes = replace(passes, plan=plan)
    covers = {None} if passes.plan is None else set(passes.plan.covers)
    if not all(_passes_probes(use, passes, cover) for cover in covers):
        raise Unrecordable("a recorded pass failed, or did not give the logits of the model's own")
    return passes, doubt


def _check_model(use: ModelUse) -> None:
    model, structure = use.model, use.structure
    tensors = *model.module.parameters(), *model.module.buffers()
    if {tensor.device for tensor in tensors} != {model.device}:
        raise Unrecordable("the model is offloaded, or lies on several devices")
    if structure.code.foreign:
        raise Unrecordable(f"{structure.code.foreign} is not stock code")
    if structure.unreadable:
        raise Unrecordable(f"the value of `{structure.unreadable}` cannot be read")


def _has_kernels(use: ModelUse) -> bool:
    """Triton's interpreter is silently wrong in bfloat16."""
    device, dtypes = use.model.device, {use.model.dtype, autocast_dtype(use.model.module)}
    if find_spec("triton") is None or torch.float64 in dtypes:
        return False
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.bfloat16 not in dtypes


def _least_cover(use: ModelUse, has_kernels: bool) -> Cover:
    """What our kernels must stand in for, if there is to be a graph."""
    if use.sparsity == DENSE or _groups_experts(use):
        return Cover.RECURRENT
    if not has_kernels:
        raise Unrecordable("without our kernels, PyTorch cannot record these experts")
    from hf_hybrid_spec.backends.cuda.stand_ins.experts import are_known

    if not any(map(are_known, use.model.module.modules())):
        raise Unrecordable("its experts are of a kind that neither we nor PyTorch can record")
    return Cover.EXPERTS


def _groups_experts(use: ModelUse) -> bool:
    """Otherwise Transformers either waits for the device, or copies each token's experts."""
    model = use.model
    is_stacked = any("is_transposed" in vars(module) for module in model.module.modules())
    if is_stacked and compat.experts_function(model.config) is None:
        return False
    if model.device.type != "cuda":
        return True
    generation, _ = torch.cuda.get_device_capability(model.device)
    is_native = generation in (9, 10) and torch.version.hip is None
    return is_native and model.dtype == torch.bfloat16 and hasattr(torch, "_grouped_mm")


def _survey_of(use: ModelUse, has_kernels: bool) -> Survey:
    model, surveys = use.model, use.knowledge.once(Survey, dict[Hashable, Survey | str])
    axes = 1 if model.extra.offsets is None else len(model.extra.offsets)
    key = use.structure.key, model.device, model.dtype, axes, has_kernels
    if (found := surveys.get(key)) is None:
        try:
            found = survey(model, axes, has_kernels)
        except torch.OutOfMemoryError:
            raise
        except Unrecordable as reason:
            found = str(reason)
        except Exception as error:
            _logger.debug("A survey of %s raised.", type(model.module).__name__, exc_info=True)
            found = f"its forward takes no packed tokens ({error!r:.200})"
        if len(surveys) >= _MAX_SURVEYS:
            surveys.clear()
        surveys[key] = found
    if isinstance(found, str):
        raise Unrecordable(found)
    return found


def _check_call(use: ModelUse, found: Survey) -> None:
    """Where the pool takes more than the model's own cache, the call must be sure to fit."""
    takes_cache = use.wants_cache or use.needs.may_change or not _prefills_itself(use)
    if not found.mirrors_cache and (takes_cache or _probed_columns(use, found)):
        raise Unrecordable("the model's own cache is needed, and holds keys in another form")
    takes_more = takes_cache or any(found.windows) or found.memory or not found.mirrors_cache
    if use.prompts is None or not takes_more:
        return
    tokens = int(use.prompts.mask.sum()) + len(use.prompts.mask) * use.needs.budget
    needed = tokens * bytes_of_slot(found.stores) * (2 if takes_cache else 1)
    needed += _recurrent_bytes(found, len(use.prompts.mask))
    held = getattr(use.knowledge.made.get(Pool), "nbytes", 0)
    if needed + HEADROOM > memory.free_bytes(use.model.device) + held:
        raise Unrecordable("the call might outgrow the free memory; lower `max_new_tokens`")


def _recurrent_bytes(found: Survey, rows: int) -> int:
    nodes = min(rows * _NODES_OF_A_ROW, BUCKETS[-1])
    return 0 if found.memory is None else found.memory.bytes_needed(rows, nodes)


def _passes_probes(use: ModelUse, passes: Passes, cover: Cover | None) -> bool:
    """One probe reads a short prompt. Another starts from a long one, if that can show more."""
    passes = replace(passes, plan=None if cover is None else KernelPlan.always(cover))
    for columns in dict.fromkeys([0, _probed_columns(use, passes.survey)]):
        trial = partial(graph_trial, passes, columns > 0)
        if not use.verdicts.passes(trial, columns, name=(graph_trial, cover)):
            return False
    return True


def _probed_columns(use: ModelUse, found: Survey) -> int:
    """Well past the window, if the call can get that far, and no less than remote code needs."""
    window = max(filter(None, found.windows), default=0)
    longest = use.model.position_limit - _PROBED_TOKENS
    if not 0 < window < min(use.columns, longest):
        return use.probed_columns
    return max(min(window + window // 2 + _PROBED_TOKENS, longest), use.probed_columns)
