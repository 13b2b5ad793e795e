"""Checking a checkpoint's tensors against the network that its config.json describes."""

from collections.abc import Mapping

import torch
from torch import Tensor

EMBEDDINGS, LM_HEAD = "embed_tokens.weight", "lm_head.weight"
TRAINING_ONLY = ("verifier_lm_head.weight", "verifier_norm.weight")  # speculators may save these
_MAX_NAMED = 8


def check_tensors(saved: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """Raise an error that names the tensors that are missing, extra, misshapen or not finite."""
    faults = [f"`{name}` is missing" for name in expected if name not in saved]
    for name, tensor in saved.items():
        if name not in expected:
            faults.append(f"`{name}` is not expected under its config.json")
        elif tensor.shape != (shape := expected[name].shape):
            faults.append(f"`{name}` has the shape {list(tensor.shape)}, not {list(shape)}")
        elif tensor.is_floating_point() != expected[name].is_floating_point():
            faults.append(f"`{name}` has the type {tensor.dtype}")
        elif not tensor.isfinite().all():
            faults.append(f"`{name}` holds values that are not finite")
    if len(faults) > _MAX_NAMED:
        faults[_MAX_NAMED:] = [f"and {len(faults) - _MAX_NAMED} more"]
    if faults:
        raise ValueError("; ".join(faults))


def with_offsets(saved: Mapping[str, Tensor], vocab_size: int) -> dict[str, Tensor]:
    """`saved` without `t2d`, the mask of the draft vocabulary, and with `d2t` if either is there.

    Draft token i is the target's token i + d2t[i].
    """
    tensors = dict(saved)
    members = tensors.pop("t2d", None)
    if members is not None and members.shape != (vocab_size,):
        raise ValueError(f"`t2d` has the shape {list(members.shape)}, not the vocabulary's size")
    if members is not None and "d2t" not in tensors:
        ids = members.nonzero()[:, 0]
        tensors["d2t"] = ids - torch.arange(len(ids))
    return tensors


def check_offsets(offsets: Tensor, vocab_size: int) -> None:
    ids = offsets + torch.arange(len(offsets))
    if ids.min() < 0 or ids.max() >= vocab_size or len(ids.unique()) < len(ids):
        raise ValueError("`d2t` must hold the offsets to distinct tokens of the target")
