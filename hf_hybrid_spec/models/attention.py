"""Grouped-query attention that reads the cache once.

Given a mask, a model repeats its keys and values for each query head of a group. The tensors here
put off that copy. When they reach a matmul or `scaled_dot_product_attention`, the group's queries
are folded into the query axis instead; any other use gets the copy after all. So the model's own
attention code runs, with whatever it adds, such as sinks or a soft cap.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_map_only

_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_TRANSPOSES = ({2, 3}, {-1, -2})


def shared(states: Tensor) -> Tensor:
    """Keys or values [rows, heads, slots, head size] that the model may go on to repeat."""
    return states if torch.compiler.is_compiling() else states.as_subclass(_Shared)


class _Shared(Tensor):
    """Follows `states[:, :, None].expand(...).reshape(...)`."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _Repeated in types:
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            own: Any = args[0] if args else None
            if func is Tensor.reshape and own.ndim == 5 and own.stride(2) == 0:
                rows, heads, groups, slots, size = own.shape
                if args[1:] == (rows, heads * groups, slots, size):
                    return _Repeated.of(own[:, :, 0], groups)
            result = func(*args, **kwargs or {})
            if func in (Tensor.__getitem__, Tensor.expand) and result.ndim == 5:
                return result.as_subclass(cls)
            return result


class _Repeated(Tensor):
    """Has the shape of `source` with each head repeated, and no memory."""

    source: Tensor
    groups: int

    @classmethod
    def of(cls, source: Tensor, groups: int) -> "_Repeated":
        rows, heads, *rest = source.shape
        result = source[:, :1].expand(rows, heads * groups, *rest).as_subclass(cls)
        result.source, result.groups = source, groups
        return result

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in _DESCRIBE:
                return func(*args, **kwargs)
            if func is Tensor.contiguous:
                return args[0]
            if func is Tensor.transpose and set(args[1:]) in _TRANSPOSES:
                return cls.of(args[0].source.transpose(2, 3), args[0].groups)
            kinds = [type(each) for each in args]
            if func in _MATMULS and kinds == [Tensor, cls] and _fits(*args) and not kwargs:
                return _unfolded(_folded(*args) @ args[1].source, args[0])
            is_attention = func is scaled_dot_product_attention and kinds == [Tensor, cls, cls]
            if is_attention and _fits(*args[:2]) and not kwargs.get("is_causal"):
                return _attend(*args, **kwargs)
            args, kwargs = tree_map_only(cls, _copied, (args, kwargs))
            return func(*args, **kwargs)


_DESCRIBE = (
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    Tensor.size,
    Tensor.dim,
)


def _copied(states: _Repeated) -> Tensor:
    return states.source.repeat_interleave(states.groups, 1)


def _fits(left: Tensor, states: _Repeated) -> bool:
    return left.ndim == 4 and left.shape[:2] == states.shape[:2]


def _folded(left: Tensor, states: _Repeated) -> Tensor:
    """[rows, heads * groups, nodes, n] as [rows, heads, groups * nodes, n]."""
    return left.reshape(len(left), states.source.shape[1], -1, left.shape[3])


def _unfolded(result: Tensor, like: Tensor) -> Tensor:
    return result.reshape(*like.shape[:3], -1)


def _attend(
    query: Tensor, keys: _Repeated, values: _Repeated, attn_mask: Any = None, **options: Any
) -> Tensor:
    if attn_mask is not None and attn_mask.shape[-3] > 1:
        attn_mask = _folded(attn_mask.expand(*query.shape[:3], -1), keys)
    elif attn_mask is not None and attn_mask.shape[-2] > 1:
        folded = vars(attn_mask).setdefault("folded", {})  # all layers of a pass share the mask
        if keys.groups not in folded:
            folded[keys.groups] = attn_mask.repeat(1, 1, keys.groups, 1)
        attn_mask = folded[keys.groups]
    seen = scaled_dot_product_attention(
        _folded(query, keys), keys.source, values.source, attn_mask, **options
    )
    return _unfolded(seen, query)
