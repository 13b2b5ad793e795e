"""Whether a target's checkpoint is on this machine, and has MTP layers that we can read."""

import math
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from hf_hybrid_spec.storage import hub
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.model import CausalLM

# Their checkpoints have one MTP layer, of which Transformers' configs say nothing.
UNDECLARED = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
# Only the types that our tests cover draft unasked, since a fault would end a call that works.
_TESTED = (*UNDECLARED, "glm4_moe", "deepseek_v3", "mellum", "inkling_text", "qwen4_moe_text")
_FLOATS = {"BF16", "F16", "F32"}  # Transformers would read quantized layers without their scales


def local_folder(module: Any) -> Path | None:
    """Where the model's config.json is, without asking the Hub."""
    if not (name := module.config.name_or_path):
        return None
    try:
        return hub.download(name, [hub.CONFIG], local_files_only=True)
    except OSError:
        return None


def bytes_on_disk(target: CausalLM) -> int:
    """What its MTP layers would take in memory, or 0 if they are not there for us to load."""
    config = target.config
    if config.model_type not in _TESTED or not compat.lends_mtp_layers():
        return 0
    if (folder := local_folder(target.module)) is None:
        return 0
    # They have a prefix of their own, or else are numbered on from the model's layers.
    first, count = config.num_hidden_layers, getattr(config, "num_mtp_layers", None) or 1
    numbers = "|".join(map(str, range(first, first + count)))
    pattern = re.compile(rf"\bmtp|\blayers\.({numbers})\.")
    tensors = []
    try:
        for path in folder.glob("model*.safetensors"):
            with safe_open(path, "pt") as file:
                parts = map(file.get_slice, filter(pattern.search, file.keys()))
                tensors += [(part.get_dtype(), math.prod(part.get_shape())) for part in parts]
    except (OSError, SafetensorError):
        return 0
    if any(dtype not in _FLOATS for dtype, _ in tensors):
        return 0
    return target.dtype.itemsize * sum(size for _, size in tensors)
