"""Attention under a mask of ours, which reads the cache once.

Given a mask, Transformers repeats the keys and values for each query head of a group. Through its
attention interface we fold the group's queries into the query axis instead.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import scaled_dot_product_attention

from hf_hybrid_spec.target.compat import attention_functions, sdpa_attention_forward
from hf_hybrid_spec.target.patches import patched, unpatched

_MPS_SHARES_HEADS = torch.__version__ >= "2.13"
_EXTRAS = ("softcap", "s_aux", "position_bias")  # what some models add to their scores
_MAX_FOLDED_QUERIES = 256  # for more, repeating the mask would cost more than repeating the keys


class _FoldingSwitch(threading.local):
    folds = False


_thread = _FoldingSwitch()


def grouped_attention(
    query: Tensor, keys: Tensor, values: Tensor, attn_mask: Any = None, **options: Any
) -> Tensor:
    """sdpa over fewer heads of keys than of queries, in a form that the fused kernels take.

    On CUDA, flash attention takes no mask, and in most releases the memory-efficient kernel takes
    no `enable_gqa`. On MPS the quickest kernel takes at most 8 queries, so they are not folded.
    """
    rows, heads, nodes, size = query.shape
    groups = heads // keys.shape[1]
    if groups == 1 or (query.is_mps and _MPS_SHARES_HEADS):
        options["enable_gqa"] = groups > 1
        return scaled_dot_product_attention(query, keys, values, attn_mask, **options)
    shape = rows, heads // groups, groups * nodes
    if attn_mask is not None and attn_mask.shape[-3] > 1:
        attn_mask = attn_mask.expand(rows, heads, nodes, -1).reshape(*shape, -1)
    elif attn_mask is not None and attn_mask.shape[-2] > 1:
        # All layers of a pass share the mask.
        folded = vars(attn_mask).setdefault("folded", {})
        if groups not in folded:
            folded[groups] = attn_mask.repeat(1, 1, groups, 1)
        attn_mask = folded[groups]
    query = query.reshape(*shape, size)
    seen = scaled_dot_product_attention(query, keys, values, attn_mask, **options)
    return seen.reshape(rows, heads, nodes, -1)


@contextmanager
def masks_through_sdpa(implementation: str) -> Iterator[None]:
    """Sends this thread's attention under a 4D mask through `grouped_attention`.

    Flash attention takes no 4D mask, so sdpa stands in for it.
    """
    functions = attention_functions()
    is_stock = unpatched(functions.get(implementation)) is sdpa_attention_forward
    is_patched = is_stock or "flash" in implementation
    places = [((functions, implementation), _by_mask)] if is_patched else []
    before = _thread.folds
    _thread.folds = True
    try:
        with patched(places):
            yield
    finally:
        _thread.folds = before


def _by_mask(original: Any, module: Any, *states: Any, **options: Any) -> Any:
    mask = states[3] if len(states) > 3 else options.get("attention_mask")
    if is_dynamo_compiling() or not _thread.folds or mask is None or mask.ndim != 4:
        return original(module, *states, **options)
    has_extras = any(options.get(name) is not None for name in _EXTRAS)
    if has_extras and original is not sdpa_attention_forward:
        raise ValueError("sdpa attention would compute something else.")
    is_wide = mask.shape[2] > _MAX_FOLDED_QUERIES
    if has_extras or is_wide or len(states) not in (3, 4):
        return sdpa_attention_forward(module, *states, **options)
    settings = {"dropout_p": options.get("dropout", 0.0), "scale": options.get("scaling")}
    seen = grouped_attention(states[0], states[1], states[2], mask, **settings)
    return seen.transpose(1, 2).contiguous(), None
