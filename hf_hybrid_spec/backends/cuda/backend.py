"""The backend "graphs": which models and calls it can vouch for."""

import logging
import math
from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import cached_property, partial

import torch

from hf_hybrid_spec.backends.contract import NO_ADVICE, Backend
from hf_hybrid_spec.backends.cuda.attention import Attention
from hf_hybrid_spec.backends.cuda.graphs import BUCKETS
from hf_hybrid_spec.backends.cuda.passes import Passes, fingerprint_of
from hf_hybrid_spec.backends.cuda.pool import HEADROOM, Pool, bytes_of_slot, discard_pool
from hf_hybrid_spec.backends.cuda.prefix import SlotText
from hf_hybrid_spec.backends.cuda.runner import PREFILL_TOKENS, GraphRunner
from hf_hybrid_spec.backends.cuda.survey import Survey, survey
from hf_hybrid_spec.backends.cuda.torch_attention import TorchAttention
from hf_hybrid_spec.backends.cuda.trial import graph_trial
from hf_hybrid_spec.backends.cuda.waits import Unrecordable
from hf_hybrid_spec.backends.obstacles import obstacle_to_trees
from hf_hybrid_spec.backends.use import ModelUse
from hf_hybrid_spec.backends.windows import cache_windows
from hf_hybrid_spec.machine import memory
from hf_hybrid_spec.machine.interpreting import is_interpreting
from hf_hybrid_spec.policy.cost import DENSE, Cost, SteppedCost
from hf_hybrid_spec.policy.draft import Id
from hf_hybrid_spec.prefixes.cache import Found
from hf_hybrid_spec.target.knowledge import Knowledge

_WITHOUT_TRITON = (
    "Attention ran in plain PyTorch, which is slower on long texts: our kernels need Triton, a C "
    "compiler, and a GPU of compute capability 8.0 or later."
)
_PROBED_TOKENS = 16  # that a probe adds to its text
_MAX_SURVEYS = 8
_logger = logging.getLogger(__name__)


class GraphBackend(Backend):
    name = "graphs"
    is_frugal = False

    def __init__(self, use: ModelUse, passes: Passes) -> None:
        super().__init__(use)
        self._passes = passes

    @classmethod
    def accept(cls, use: ModelUse) -> Backend | str:
        if use.model.device.type != "cuda" and not is_interpreting():
            cls.let_go(use.knowledge)  # the model may have been moved from a GPU
            return NO_ADVICE
        if obstacle_to_trees(use):
            return NO_ADVICE  # a later backend gives the reason
        try:
            passes = _checked_passes(use)
        except Unrecordable as reason:
            cause = str(reason)
        except Exception as error:  # such as a lack of memory; another backend may still do
            _logger.debug("The check of the graph runner raised.", exc_info=True)
            cause = f"they could not be checked ({type(error).__name__})"
        else:
            use.stack.enter_context(passes.pool.in_use())
            return cls(use, passes)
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
    def prefix_pool(self) -> Hashable:
        return self._passes.pool.serial

    @property
    def reach(self) -> float:
        return math.inf if self.prefills_itself else self.use.reach

    def in_tensors(self, found: Found) -> Found | None:
        prefix, following, windows = found.prefix, found.following, self._passes.survey.windows
        if not (isinstance(prefix, SlotText) and isinstance(following, SlotText)):
            return found
        span = following.as_kv(windows).span(0, forgets=False)
        return found._replace(prefix=prefix.as_kv(windows), following=span)

    def bytes_needed(self, prompts: dict[Id, list[int]]) -> int:
        """The pool makes room for itself, so this is only for the activations of a prefill."""
        if not self.prefills_itself:
            return super().bytes_needed(prompts)
        return self.use.model.activation_bytes(min(sum(map(len, prompts.values())), PREFILL_TOKENS))

    @cached_property
    def cost(self) -> Cost:
        return SteppedCost(self.measured_cost(), BUCKETS)


def _prefills_itself(use: ModelUse) -> bool:
    """Past a limit, such as LongRoPE's, a prompt's keys depend on how much of it a pass holds."""
    return use.is_text and not use.asks_for_chunks and use.limits is None


def _checked_passes(use: ModelUse) -> Passes:
    """Passes that give the model's own logits. Raises `Unrecordable` if there are none."""
    _check_model(use)
    found = _survey_of(use)
    _check_call(use, found)
    pool = Pool.of(use.knowledge, found.stores, use.model.device)
    fingerprint = fingerprint_of(use.model, use.structure)
    for attention in _attentions(use, found):
        passes = Passes(found, pool, attention, fingerprint)
        if _passes_probes(use, passes):
            if isinstance(attention, TorchAttention):
                use.advice.append(_WITHOUT_TRITON)
            return passes
    raise Unrecordable("a recorded pass failed, or did not give the logits of the model's own")


def _check_model(use: ModelUse) -> None:
    model, structure = use.model, use.structure
    tensors = *model.module.parameters(), *model.module.buffers()
    if {tensor.device for tensor in tensors} != {model.device}:
        raise Unrecordable("the model is offloaded, or lies on several devices")
    if structure.code.foreign:
        raise Unrecordable(f"{structure.code.foreign} is not stock code")
    if structure.unreadable:
        raise Unrecordable(f"the value of `{structure.unreadable}` cannot be read")
    if model.device.type == "cuda" and use.sparsity != DENSE and not _groups_experts(use):
        raise Unrecordable("PyTorch can record experts only in bfloat16, on a GPU like the H100")


def _groups_experts(use: ModelUse) -> bool:
    """Otherwise Transformers either waits for the device, or copies each token's experts."""
    generation, _ = torch.cuda.get_device_capability(use.model.device)
    is_native = generation in (9, 10) and torch.version.hip is None
    return is_native and use.model.dtype == torch.bfloat16 and hasattr(torch, "_grouped_mm")


def _survey_of(use: ModelUse) -> Survey:
    model, surveys = use.model, use.knowledge.once(Survey, dict[Hashable, Survey | str])
    axes = 1 if model.extra.offsets is None else len(model.extra.offsets)
    key = use.structure.key, model.device, model.dtype, axes
    if (found := surveys.get(key)) is None:
        if (windows := cache_windows(model)) is None:
            raise Unrecordable("not all of its layers are plain attention, numbered by position")
        try:
            found = survey(model, windows, axes)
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
    takes_more = takes_cache or any(found.windows) or not found.mirrors_cache
    if use.prompts is None or not takes_more:
        return
    tokens = int(use.prompts.mask.sum()) + len(use.prompts.mask) * use.needs.budget
    needed = tokens * bytes_of_slot(found.stores) * (2 if takes_cache else 1)
    held = getattr(use.knowledge.made.get(Pool), "nbytes", 0)
    if needed + HEADROOM > memory.free_bytes(use.model.device) + held:
        raise Unrecordable("the call might outgrow the free memory; lower `max_new_tokens`")


def _attentions(use: ModelUse, found: Survey) -> Iterator[Attention]:
    """The best first. Triton's interpreter is silently wrong in bfloat16."""
    device, dtypes = use.model.device, {store.dtype for store in found.stores}
    if device.type == "cuda":
        has_kernels = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        has_kernels = device.type == "cpu" and torch.bfloat16 not in dtypes
    if has_kernels and torch.float64 not in dtypes:
        with suppress(ImportError):
            from hf_hybrid_spec.backends.cuda.triton_attention import TritonAttention

            yield TritonAttention(found, device)
    yield TorchAttention()


def _passes_probes(use: ModelUse, passes: Passes) -> bool:
    """One probe reads a short prompt. Another starts from a long one, if that can show more."""
    for columns in dict.fromkeys([0, _probed_columns(use, passes.survey)]):
        trial = partial(graph_trial, passes, columns > 0)
        if not use.verdicts.passes(trial, columns, name=(graph_trial, passes.attention.name)):
            return False
    return True


def _probed_columns(use: ModelUse, found: Survey) -> int:
    """Well past the window, if the call can get that far, and no less than remote code needs."""
    window = max(filter(None, found.windows), default=0)
    longest = use.model.position_limit - _PROBED_TOKENS
    if not 0 < window < min(use.columns, longest):
        return use.probed_columns
    return max(min(window + window // 2 + _PROBED_TOKENS, longest), use.probed_columns)
