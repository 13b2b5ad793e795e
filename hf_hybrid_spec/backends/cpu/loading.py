"""Loading a model in the dtype that suits the runner that it will get."""

from typing import Any

import torch
from transformers import AutoConfig

from hf_hybrid_spec.backends.cpu.decoder import FusedDecoder
from hf_hybrid_spec.target.loading import base_of, load_model, loading, pick_device


def load_decoder_only(name: str, argument: str, dtype: str | None, device: str | None) -> Any:
    """For the commands that take an answer to go on from its prompt."""
    with loading(argument, name):
        config = AutoConfig.from_pretrained(base_of(name) or name, trust_remote_code=False)
        if config.is_encoder_decoder:
            raise ValueError("it has an encoder and a decoder, and only `serve` runs such a model")
    return load_for_decoding(name, argument, dtype, device)


def load_for_decoding(name: str, argument: str, dtype: str | None, device: str | None) -> Any:
    """With no `dtype`, a model on a CPU computes in float32, and takes as little memory as it can.

    The fused decoder does so from the checkpoint's own dtype. Any other model is widened.
    """
    if dtype is None and pick_device(device).type == "cpu":
        model = load_model(name, argument, "auto", device)
        if model.dtype is torch.float32 or isinstance(FusedDecoder.of(model), FusedDecoder):
            return model
        del model
    return load_model(name, argument, dtype, device)
