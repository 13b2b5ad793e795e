"""Loading a model in the dtype that suits the runner that it will get."""

from typing import Any

import torch

from hf_hybrid_spec.fused import FusedDecoder
from hf_hybrid_spec.target.loading import load_model, pick_device


def load_for_decoding(
    name: str, argument: str, dtype: str | None, device: str | None, auto: Any = None
) -> Any:
    """With no `dtype`, a model on a CPU computes in float32, and takes as little memory as it can.

    The fused decoder does so from the checkpoint's own dtype. Any other model is widened.
    """
    if dtype is None and pick_device(device).type == "cpu":
        model = load_model(name, argument, "auto", device, auto)
        if model.dtype is torch.float32 or isinstance(FusedDecoder.of(model), FusedDecoder):
            return model
        del model
    return load_model(name, argument, dtype, device, auto)
