"""From a checkpoint in any layout to the DFlash network. None of the code that it brings is run."""

from collections.abc import Callable

import torch

from hf_hybrid_spec.drafters import layouts, tensors
from hf_hybrid_spec.drafters.dflash import deepspec, speculators, z_lab
from hf_hybrid_spec.drafters.dflash.config import DFlashConfig
from hf_hybrid_spec.drafters.dflash.network import DFlashNetwork
from hf_hybrid_spec.drafters.eagle3.checkpoint import read_tensors
from hf_hybrid_spec.drafters.eagle3.config import describes_head
from hf_hybrid_spec.drafters.layouts import SPECULATOR_TYPE, Saved

# No language model's config has these.
_MARKS = ("target_layer_ids", "aux_hidden_state_layer_ids", "markov_rank", "dspark_config")


def reader_for(saved: Saved) -> Callable[[Saved], DFlashConfig] | None:
    """The reader of this config.json, or None if it is not that of a block drafter."""
    if SPECULATOR_TYPE in saved:
        return speculators.read if saved[SPECULATOR_TYPE] in speculators.TYPES else None
    if layouts.architecture(saved) in deepspec.ARCHITECTURES:
        return deepspec.read
    if z_lab.SECTION in saved:
        return z_lab.read
    is_marked = any(key in saved for key in _MARKS)
    return _refuse if is_marked and not describes_head(saved) else None


def _refuse(saved: Saved) -> DFlashConfig:
    mark = next(key for key in _MARKS if key in saved)
    raise ValueError(
        f"its config.json has `{mark}`, as a drafter's does, but we do not know the layout of "
        f"its `architectures`, {layouts.architecture(saved)!r}"
    )


def load(name: str, config: DFlashConfig, dtype: str) -> DFlashNetwork:
    with torch.device("meta"):
        network = DFlashNetwork(config)
    expected, vocab_size = network.state_dict(), config.layer.vocab_size
    saved = tensors.with_offsets(read_tensors(name), vocab_size)
    # Z Lab's code keeps the selector's two tables in modules, and its checkpoints may or may not.
    saved = {key.replace("_codebook.weight", "_codebook"): tensor for key, tensor in saved.items()}
    if config.copies_target:
        for key in (*tensors.TRAINING_ONLY, tensors.EMBEDDINGS, tensors.LM_HEAD, "d2t"):
            if key not in expected:
                saved.pop(key, None)
    tensors.check_tensors(saved, expected)
    if "d2t" in saved:
        tensors.check_offsets(saved["d2t"], vocab_size)
    network.load_state_dict(saved, assign=True)
    network.to(network.fc.weight.dtype if dtype == "auto" else getattr(torch, dtype))
    return network.eval().requires_grad_(False)
