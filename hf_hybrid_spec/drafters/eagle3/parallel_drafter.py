"""Drafting with a P-EAGLE head."""

import torch
from torch import Tensor

from hf_hybrid_spec.drafters.eagle3.matching import beside, embed, logits_for, tap_for
from hf_hybrid_spec.drafters.eagle3.parallel import ParallelHead
from hf_hybrid_spec.drafters.states.network import BlockNetwork, NetworkOutput
from hf_hybrid_spec.drafters.states.step import CacheView, DraftStep, Level, Mask
from hf_hybrid_spec.target.model import CausalLM


class ParallelNetwork(BlockNetwork):
    """A cache slot pairs a state with the token after it, and predicts the token after that.

    A row's last such slot is the anchor, and the masked slots that follow it predict the rest of
    the block. They are then forgotten.
    """

    module: ParallelHead
    _outputs: Tensor  # [rows, depth, width]
    _logits: Tensor  # [rows, depth, vocabulary]

    def __init__(self, module: ParallelHead, target: CausalLM) -> None:
        module = beside(module, target)
        super().__init__(module, module.head.fc.weight, tap_for(module.head.config, target.module))
        self.depth = module.depth
        self._target = target

    def read(self, step: DraftStep) -> None:
        module, masked = self.module, self.depth - 1
        rows, new = step.tokens.shape
        features = torch.cat([step.states, module.mask_hidden.expand(rows, masked, -1)], 1)
        tokens = torch.nn.functional.pad(step.tokens, (0, masked), value=module.mask_token_id)
        positions = torch.cat([step.slots, step.ends + step.range(masked)], 1)
        masks = {window: _mask(step, positions, masked, window) for window in set(module.windows)}
        slots = torch.cat([step.slots, step.spare_slots(0, masked)], 1)
        cache = CacheView(step, slots, dict(enumerate(map(masks.__getitem__, module.windows))))
        embedded = embed(module.head, self._target, tokens)
        self._outputs = module(features, embedded, positions, cache)[:, new - 1 :]

    def root(self, step: DraftStep) -> NetworkOutput:
        logits = logits_for(self.module.head, self._target, self._outputs.flatten(0, 1))
        self._logits = logits.unflatten(0, (-1, self.depth))
        return super().root(step)

    def extend(self, step: DraftStep, level: Level) -> NetworkOutput:
        return NetworkOutput(self._logits[level.rows_and_depths()])


def _mask(step: DraftStep, positions: Tensor, masked: int, window: int | None) -> Mask:
    """It is causal, and a window spares the block with its anchor."""
    slots, places, ends = step.text_slots(window), positions[..., None], step.ends[..., None]
    sees_text = (slots <= places) & (slots < ends)
    if window is not None:
        sees_text = sees_text & ((places - slots < window) | (slots == ends - 1))
    return step.mask(sees_text, ends + step.range(masked) <= places)
