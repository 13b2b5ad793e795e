"""P-EAGLE: an EAGLE-3 head, perhaps with more layers, that guesses at every depth in one pass."""

from typing import Any

import torch
from torch import Tensor, nn

from hf_hybrid_spec.drafters import layers, layouts
from hf_hybrid_spec.drafters.eagle3 import checkpoint
from hf_hybrid_spec.drafters.eagle3.config import HeadConfig
from hf_hybrid_spec.drafters.eagle3.head import Eagle3Head
from hf_hybrid_spec.drafters.layouts import SLIDING, SPECULATOR_TYPE, Saved
from hf_hybrid_spec.drafters.states.step import CacheView
from hf_hybrid_spec.drafters.tensors import EMBEDDINGS, check_tensors

TYPE = "peagle"
_LAYER = "transformer_layer_config"
_TRAINING_SETTINGS = ("num_depths", "down_sample_ratio", "down_sample_ratio_min")


class ParallelHead(nn.Module):
    """Where a head would be fed its own outputs, this is fed a mask token and a learned state."""

    def __init__(
        self, head: Eagle3Head, windows: list[int | None], mask_token_id: int, depth: int
    ) -> None:
        """`head` has the first layer and all that is not a layer. Each layer has a window."""
        super().__init__()
        self.head, self.windows = head, windows
        self.mask_token_id, self.depth = mask_token_id, depth
        later = range(1, len(windows))
        sizes = head.config.layer
        self.layers: Any = nn.ModuleDict({str(i): layers.build_layer(sizes) for i in later})
        self.mask_hidden = nn.Parameter(torch.zeros(1, 1, head.fc.in_features))

    def forward(
        self, features: Tensor, embedded: Tensor, positions: Tensor, cache: CacheView
    ) -> Tensor:
        """The states [rows, tokens, width] for the head's `logits`."""
        head = self.head
        states = head.project(features)
        angles = head.rotary.at(positions, states)
        for index, layer in enumerate([*head.layers, *self.layers.values()]):
            if index == 0:
                inputs, states = head.inputs_and_residual(states, embedded)
            else:
                inputs = layer.input_layernorm(states)
            keys, values = cache.update(*layers.keys_and_values(layer, inputs, angles), index)
            mask = cache.masks[index].values
            attended = layers.attend(layer, inputs, angles, keys, values, mask)
            states = layers.finish(layer, states, attended)
        return head.norm(states) if head.config.norm_output else states


def load(name: str, saved: Saved) -> ParallelHead:
    """Load a checkpoint of speculators, whose config.json is `saved`."""
    sizes = layouts.qwen3_layer(layouts.required(saved, _LAYER))
    layouts.refuse_unknown(saved[_LAYER], layouts.LAYER_KEYS, _LAYER)
    windows = [sizes.sliding_window if kind == SLIDING else None for kind in sizes.layer_types]
    mask_token_id = layouts.whole_number(saved, "mask_token_id", 0)
    if mask_token_id >= sizes.vocab_size:
        raise ValueError(f"its `mask_token_id`, {mask_token_id}, is beyond its vocabulary")
    proposal = {"speculative_tokens": layouts.speculative_tokens(saved)}
    depth = layouts.whole_number(proposal, "speculative_tokens")
    shared = {key: value for key, value in saved.items() if key not in _TRAINING_SETTINGS}
    config = HeadConfig.from_dict(shared | {SPECULATOR_TYPE: "eagle3"})
    tensors = checkpoint.read_tensors(name)
    added = {key: tensors.pop(key) for key in list(tensors) if _is_added(key)}
    with torch.device("meta"):
        head = Eagle3Head(config, EMBEDDINGS in tensors, checkpoint.needs_lm_head(tensors, config))
        network = ParallelHead(head, windows, mask_token_id, depth)
    check_tensors(added, {key: t for key, t in network.state_dict().items() if _is_added(key)})
    first = checkpoint.matched(tensors, head.state_dict(), config)
    network.load_state_dict(added | {f"head.{key}": t for key, t in first.items()}, assign=True)
    return network.to(head.fc.weight.dtype).eval().requires_grad_(False)


def _is_added(key: str) -> bool:
    """Whether the tensor is one that an EAGLE-3 head lacks."""
    is_later_layer = key.startswith("layers.") and not key.startswith("layers.0.")
    return is_later_layer or key == "mask_hidden"
