"""Drafting with multi-token prediction (MTP) layers that keep only keys and values."""

from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.drafters.kind import Pairing, output_device
from hf_hybrid_spec.drafters.layouts import FULL, SLIDING
from hf_hybrid_spec.drafters.states.network import DraftNetwork, NetworkOutput
from hf_hybrid_spec.drafters.states.step import CacheView, DraftStep, Level
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.caches import PLAIN_LAYERS
from hf_hybrid_spec.target.patches import patched
from hf_hybrid_spec.target.taps import HiddenStateTap, final_norm, normed


def keeps_only_keys(module: Any) -> bool:
    kinds = getattr(module.config, "layer_types", None) or ()
    layers = compat.MtpCache(config=module.config).layers
    is_plain = all(type(layer) in PLAIN_LAYERS for layer in layers)
    return is_plain and {*kinds[: len(layers)]} <= {FULL, SLIDING}


class MtpNetwork(DraftNetwork):
    """Each layer pairs a token with the layer before's output for the token before.

    The first layer takes the target's states, so layer i has nothing in its first i slots. A path
    of d tokens is scored by layer d, and deeper paths take the last layer again on its own output,
    as an EAGLE head does. A node's outputs are [layers, width].
    """

    reads_in_full = True
    _roots: Tensor  # their outputs

    def __init__(self, module: Any, pairing: Pairing) -> None:
        self._target = target = pairing.target
        tap = HiddenStateTap.on(target.module, [target.config.num_hidden_layers])
        super().__init__(module, module.layers[0].enorm.weight, tap)
        self._norm = final_norm(target.module)
        layers = compat.MtpCache(config=module.config).layers
        self._windows = [getattr(layer, "sliding_window", None) for layer in layers]

        def masks(_: None, index: int, embedded: Tensor, cache: Any, positions: Tensor) -> Any:
            if isinstance(cache, CacheView):
                return {"attention_mask": cache.masks[index].values}
            return type(module).create_masks_for_mtp_layer(
                module, index, embedded, cache, positions
            )

        pairing.stack.enter_context(
            patched([((vars(module), "create_masks_for_mtp_layer"), masks)])
        )

    def read(self, step: DraftStep) -> None:
        states, roots = normed(self._norm, step.states), []
        for index, window in enumerate(self._windows):
            if index:  # the outputs wait in the cache for their tokens, after all keys and values
                outputs = step.write(2 * len(self._windows) + index, states[:, None], step.slots)
                states = outputs[:, 0].take_along_dim((step.slots - 1).clamp(min=0)[..., None], 1)
            cache = CacheView(
                step, step.slots, {index: step.causal_mask(step.slots, window, index)}
            )
            states = self._run(index, states, step.tokens, step.positions + 1, cache)
            roots.append(states[:, -1:])
        self._roots = torch.stack(roots, 2)

    def root(self, step: DraftStep) -> NetworkOutput:
        return NetworkOutput(self._logits(self._roots[:, 0, 0]), self._roots)

    def extend(self, step: DraftStep, level: Level) -> NetworkOutput:
        assert level.inputs is not None
        last, depths = len(self._windows) - 1, level.depths[..., None]
        inputs = level.inputs.unbind(2)
        outputs = list(inputs)
        slots = step.spare_slots(level.first, depths.shape[1])
        for index in range(min(level.least_depth, last), last + 1):
            states = inputs[index - 1].where(depths <= index, inputs[index]) if index else inputs[0]
            mask = step.level_mask(level, self._windows[index], index)
            cache = CacheView(step, slots, {index: mask}, is_kept=False)
            outputs[index] = self._run(
                index, states, level.tokens, step.anchors + level.depths, cache
            )
        by_layer = torch.stack(outputs, 2)
        scoring = by_layer.take_along_dim(depths.clamp(max=last)[..., None], 2)[:, :, 0]
        return NetworkOutput(self._logits(level.pick(scoring)), by_layer)

    def _run(
        self, index: int, states: Tensor, tokens: Tensor, positions: Tensor, cache: CacheView
    ) -> Tensor:
        ids = tokens.to(self._target.device)
        return self.module.forward_layer(index, states, positions, cache, ids)

    def _logits(self, states: Tensor) -> Tensor:
        logits = compat.project_to_logits(self.module, states.to(output_device(self._target)))
        return logits.to(self.device)
