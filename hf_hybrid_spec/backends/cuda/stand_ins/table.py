"""Putting the stand-ins of a plan in their places."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn

from hf_hybrid_spec.backends.cuda.kernels.projections import Projector
from hf_hybrid_spec.backends.cuda.memories import MemoryLayout
from hf_hybrid_spec.backends.cuda.packing import Fields
from hf_hybrid_spec.backends.cuda.plan import Cover, KernelPlan, band_of
from hf_hybrid_spec.backends.cuda.stand_ins import experts, norms, rotary
from hf_hybrid_spec.backends.cuda.stand_ins.functions import OrderedSums
from hf_hybrid_spec.backends.cuda.stand_ins.linear import LinearLayers
from hf_hybrid_spec.backends.cuda.stand_ins.recurrent import RecurrentLayers
from hf_hybrid_spec.target.intercepts import Interceptor, intercepting
from hf_hybrid_spec.target.model import CausalLM

Finder = Callable[[nn.Module], Iterator[tuple[nn.Module, Interceptor]]]


@contextmanager
def standing_in(
    model: CausalLM, plan: KernelPlan, layout: MemoryLayout | None, fields: Fields
) -> Iterator[None]:
    """For the pass of these `fields`, in this thread."""
    cover = plan.covers[band_of(len(fields.ids))]
    projector = Projector(model.device, plan.tile_bands)
    finders, together = list[Finder](), _one_by_one
    if cover >= Cover.DENSE:
        layers = LinearLayers(model, projector, reads_four_bits=cover == Cover.ALL)
        finders += layers.interceptors, norms.interceptors
        together = layers.together
    if cover >= Cover.EXPERTS:
        finders.append(partial(experts.interceptors, projector=projector, real=fields.counts))
    if layout is not None:
        finders.append(RecurrentLayers(layout, fields, together).interceptors)
    modules = list(model.module.modules())
    children_first = modules[::-1]
    table = dict(pair for module in children_first for find in finders for pair in find(module))
    with ExitStack() as stack:
        stack.enter_context(intercepting(table))
        if cover >= Cover.DENSE:
            stack.enter_context(rotary.standing_in(set(map(type, modules))))
            stack.enter_context(OrderedSums(projector, model.device))
        yield


def _one_by_one(layers: list[nn.Module], inputs: Tensor) -> list[Tensor]:
    return [layer(inputs) for layer in layers]
