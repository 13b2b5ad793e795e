"""A head's files: fetching them, and checking every tensor against the network."""

import json
import os
from pathlib import Path
from typing import Any, Unpack

import safetensors.torch
import torch
from torch import Tensor

from hf_hybrid_spec.drafters.eagle3.config import HeadConfig, describes_head
from hf_hybrid_spec.drafters.layouts import is_gemma
from hf_hybrid_spec.drafters.tensors import (
    LM_HEAD,
    TRAINING_ONLY,
    check_offsets,
    check_tensors,
    with_offsets,
)
from hf_hybrid_spec.storage import hub
from hf_hybrid_spec.storage.files import PathLike
from hf_hybrid_spec.target.loading import stored_config

_SAFE, _PICKLED = "model*.safetensors", "pytorch_model*.bin"
_LAYER, _FLAT_LAYER = "layers.0.", "midlayer."


def read_config(name_or_path: PathLike, **options: Unpack[hub.Download]) -> dict[str, Any]:
    path = hub.download(name_or_path, [hub.CONFIG], **options) / hub.CONFIG
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is cut short or damaged ({error})") from error


def is_head(name_or_path: PathLike) -> bool:
    return describes_head(stored_config(os.fspath(name_or_path)))


def read_tensors(name_or_path: PathLike, **options: Unpack[hub.Download]) -> dict[str, Tensor]:
    for pattern in _SAFE, _PICKLED:
        if files := sorted(hub.download(name_or_path, [pattern], **options).glob(pattern)):
            tensors: dict[str, Tensor] = {}
            for file in files:
                tensors |= _read_file(file)
            return tensors
    raise ValueError("it has neither model.safetensors nor pytorch_model.bin")


def _read_file(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix != ".bin":
            return safetensors.torch.load_file(path)
        tensors = torch.load(path, map_location="cpu", weights_only=True)
        return {name: tensor.detach() for name, tensor in tensors.items()}
    except Exception as error:  # a damaged archive fails in many ways
        raise ValueError(
            f"{path.name} is damaged, or holds more than tensors ({type(error).__name__})"
        ) from error


def needs_lm_head(saved: dict[str, Tensor], config: HeadConfig) -> bool:
    """A head over the whole vocabulary may borrow the target's output layer."""
    return LM_HEAD in saved or config.draft_vocab_size != config.layer.vocab_size


def matched(
    saved: dict[str, Tensor], expected: dict[str, Tensor], config: HeadConfig
) -> dict[str, Tensor]:
    """`saved` under the names of `expected`. Errors use the names of the checkpoint's layout."""
    if any(name.startswith(("layers.1.", "midlayers.1.")) for name in saved):
        raise ValueError("it has several layers, and a head has one")
    prefix = _FLAT_LAYER if any(name.startswith(_FLAT_LAYER) for name in saved) else _LAYER
    names = {name.replace(_LAYER, prefix): name for name in expected}
    saved = {name: tensor for name, tensor in saved.items() if name not in TRAINING_ONLY}
    saved = with_offsets(saved, config.layer.vocab_size)
    if "d2t" not in saved and config.draft_vocab_size == config.layer.vocab_size:
        saved["d2t"] = torch.zeros(config.draft_vocab_size, dtype=torch.long)
    check_tensors(saved, {name: expected[ours] for name, ours in names.items()})
    check_offsets(saved["d2t"], config.layer.vocab_size)
    return {names[name]: tensor for name, tensor in saved.items()}


def files(config: HeadConfig, tensors: dict[str, Tensor]) -> dict[str, bytes]:
    if is_gemma(config.layer):
        raise ValueError("A head with a Gemma 4 layer cannot be saved in the speculators layout.")
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    ids = tensors["d2t"] + torch.arange(config.draft_vocab_size)
    if ids.equal(torch.arange(config.layer.vocab_size)):
        del tensors["d2t"]
    else:
        tensors["t2d"] = torch.isin(torch.arange(config.layer.vocab_size), ids)
    weights = safetensors.torch.save(tensors, {"format": "pt"})
    return {hub.CONFIG: hub.as_json(config.to_dict()), hub.WEIGHTS: weights}


def check_destination(folder: Path) -> None:
    taken = any((folder / name).exists() for name in (hub.CONFIG, hub.WEIGHTS))
    if folder.is_file() or (taken and not is_head(folder)):
        raise ValueError(f"{folder} holds something that is not a head; choose a new folder.")
