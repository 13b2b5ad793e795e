"""RMSNorms, which differ in what they add to their gains, and in whether a gate follows."""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from hf_hybrid_spec.backends.cuda.kernels import sums
from hf_hybrid_spec.backends.cuda.stand_ins.knowing import can_skip, is_plain, names_in
from hf_hybrid_spec.target.intercepts import Interceptor

_NAMES = {  # that the code of a known one may use
    *("torch", "float32", "float", "dtype", "to", "type_as", "pow", "square", "mean", "rsqrt"),
    *("_norm", "eps", "variance_epsilon", "weight", "with_scale"),
    *("ACT2FN", "activation", "F", "nn", "functional", "silu"),
}
_SCALES = (1e-3, 1.0, 1e3)  # of the rows that a form is tried on
_TRIED_SIZE = 8


class NormForm(NamedTuple):
    """How a norm is set up, apart from its tensors."""

    kind: type
    settings: tuple[tuple[str, Any], ...]  # those of its attributes that its code uses
    gains: torch.dtype | None
    inputs: torch.dtype
    is_gated: bool

    @property
    def epsilon(self) -> float:
        settings = dict(self.settings)
        return float(settings.get("variance_epsilon", settings.get("eps", 0.0)))


def interceptors(module: Any) -> Iterator[tuple[nn.Module, Interceptor]]:
    if "RMSNorm" in type(module).__name__:
        names = _used_names(module)
        if "mean" in names and names <= _NAMES:
            yield module, partial(_norm, module)


def _used_names(norm: Any) -> frozenset[str]:
    return names_in(type(norm).forward) | names_in(getattr(type(norm), "_norm", None))


def _norm(norm: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():
        result = None if kwargs else _normalized(norm, *args)
    return call(*args, **kwargs) if result is None else result


def _normalized(norm: Any, inputs: Any, gates: Any = None) -> Any:
    names, state = _used_names(norm), vars(norm)
    has_gains = "weight" in names and state.get("with_scale", True)
    gains = getattr(norm, "weight", None) if has_gains else None
    if not (can_skip(norm) and is_plain(inputs, gains, gates)):
        return None
    if gains is not None and (gains.shape != inputs.shape[-1:] or not gains.is_contiguous()):
        return None
    if gates is not None and gates.shape != inputs.shape:
        return None
    settings = tuple((name, state[name]) for name in sorted(names & state.keys()))
    dtypes = None if gains is None else gains.dtype, inputs.dtype
    form = NormForm(type(norm), settings, *dtypes, gates is not None)
    if (found := _behaviour(form)) is None:
        return None
    gain_offset, dtype = found
    return sums.normalized(inputs, gains, gain_offset, form.epsilon, dtype, gates)


@functools.cache
def _behaviour(form: NormForm) -> tuple[float, torch.dtype] | None:
    """What its code adds to the gains, and its result's dtype. None if it does anything else."""
    generator = torch.Generator().manual_seed(0)
    drawn = partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
    inputs = torch.stack([scale * drawn(_TRIED_SIZE) for scale in _SCALES])
    gains, gates = drawn(_TRIED_SIZE), drawn(inputs.shape)

    def run(gains_dtype: torch.dtype | None, dtype: torch.dtype) -> Any:
        norm: Any = nn.Module.__new__(form.kind)
        nn.Module.__init__(norm)
        vars(norm).update(form.settings)
        if form.gains is not None:
            vars(norm)["weight"] = gains.to(gains_dtype)
        return norm.forward(*[inputs.to(dtype), gates.to(dtype)][: 1 + form.is_gated])

    result = run(torch.float32, torch.float32)
    expected = inputs * (inputs.square().mean(1, keepdim=True) + form.epsilon).rsqrt()
    if form.is_gated:
        expected *= nn.functional.silu(gates)
    for gain_offset in 0.0, 1.0:
        factors = 1.0 if form.gains is None else gains + gain_offset
        if result.allclose(expected * factors, rtol=1e-4, atol=0):
            return gain_offset, run(form.gains, form.inputs).dtype
    return None
