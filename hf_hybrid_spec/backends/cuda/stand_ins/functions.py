"""PyTorch's functions whose order of sums follows the size of the pass, wherever they are called.

So a router, or a norm that we do not know, still gives a token the same bits.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hf_hybrid_spec.backends.cuda.kernels import sums
from hf_hybrid_spec.backends.cuda.kernels.projections import DTYPES, Projector
from hf_hybrid_spec.backends.cuda.stand_ins.knowing import is_plain
from hf_hybrid_spec.backends.cuda.stand_ins.linear import as_rows, dense_projection

_MOST_SORTED = 4096  # that PyTorch sorts in one launch
# A CPU rounds these otherwise at a tensor's end, where it uses no vectors. A GPU does not.
_UNEVEN_ON_A_CPU = (torch.sigmoid, Tensor.sigmoid, functional.silu, functional.gelu)


class OrderedSums(TorchFunctionMode):
    """Each stand-in takes the arguments of its function, and gives None to leave them to that."""

    def __init__(self, projector: Projector, device: torch.device) -> None:
        super().__init__()
        self._projector, self._device = projector, device
        self._stand_ins: dict[Any, Callable[..., Any]] = {
            functional.linear: self._linear,
            functional.rms_norm: _rms_norm,
            torch.addmm: self._addmm,
            **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], self._matmul),
            **dict.fromkeys([torch.sum, Tensor.sum], partial(_sum, False)),
            **dict.fromkeys([torch.mean, Tensor.mean], partial(_sum, True)),
            **dict.fromkeys([torch.topk, Tensor.topk], _topk),
        }
        if device.type == "cpu":
            self._stand_ins |= {f: partial(_in_float64, f) for f in _UNEVEN_ON_A_CPU}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, stand_in, result = kwargs or {}, self._stand_ins.get(func), None
        if stand_in is not None and args and is_plain(args[0]) and args[0].device == self._device:
            result = stand_in(*args, **kwargs)
        return func(*args, **kwargs) if result is None else result

    def _linear(self, inputs: Tensor, weight: Any, bias: Any = None) -> Tensor | None:
        if (projection := dense_projection(inputs, weight, bias)) is None:
            return None
        (result,) = self._projector.each(as_rows(inputs), [projection])
        return result.view(*inputs.shape[:-1], -1)

    def _addmm(self, bias: Tensor, inputs: Any, weight: Any, **options: Any) -> Tensor | None:
        return None if options else self._linear(inputs, weight.T, bias)

    def _matmul(self, inputs: Tensor, other: Any, **options: Any) -> Tensor | None:
        return None if options or other.ndim != 2 else self._linear(inputs, other.T)


def _sum(
    is_mean: bool,
    inputs: Tensor,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> Tensor | None:
    dtype = dtype or inputs.dtype
    if options or type(dim) is not int or not inputs.ndim or dtype not in DTYPES:
        return None
    axis = dim % inputs.ndim
    result = sums.along(inputs, axis, dtype, inputs.shape[axis] if is_mean else 1)
    return result.unsqueeze(axis) if keepdim else result


def _rms_norm(
    inputs: Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None
) -> Tensor | None:
    if eps is None or tuple(normalized_shape) != inputs.shape[-1:] or not is_plain(weight):
        return None
    gains = None if weight is None else weight.contiguous()
    return sums.normalized(inputs, gains, 0.0, eps, inputs.dtype)


def _topk(scores: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Of equal scores, which 16 bits often give a router, the first wins."""
    if not scores.ndim or scores.shape[dim] > _MOST_SORTED:
        return None
    ranked = scores.sort(stable=True, dim=dim, descending=largest)
    values, indices = (part.narrow(dim, 0, k).contiguous() for part in ranked)
    return torch.return_types.topk((values, indices))


def _in_float64(function: Callable[..., Tensor], inputs: Tensor, **options: Any) -> Tensor | None:
    return None if options.get("inplace") else function(inputs.double(), **options).to(inputs.dtype)
