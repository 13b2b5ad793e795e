"""Drafting with a DFlash network, which fills a whole block of tokens in one pass."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from hf_hybrid_spec.drafters.dflash.config import Sight
from hf_hybrid_spec.drafters.dflash.network import DFlashNetwork
from hf_hybrid_spec.drafters.kind import output_device
from hf_hybrid_spec.drafters.states.network import BlockNetwork, NetworkOutput
from hf_hybrid_spec.drafters.states.step import CacheView, DraftStep, Level, Mask
from hf_hybrid_spec.drafters.vocabulary import resized, soft_capped, spread, within
from hf_hybrid_spec.target.model import CausalLM
from hf_hybrid_spec.target.taps import HiddenStateTap, final_norm, normed


class PairedDFlash(BlockNetwork):
    """The cache holds keys and values of the target's states. A block's own are then forgotten.

    In the first DFlash, all nodes of one depth get the same scores. DSpark and DFlash2 rescore a
    node by the tokens that lead to it, which takes no further pass of the layers.
    """

    module: DFlashNetwork
    _outputs: Tensor  # [rows, depth, width]
    _logits: Tensor  # [rows, depth, the network's vocabulary]

    def __init__(self, module: DFlashNetwork, target: CausalLM) -> None:
        config = module.config
        tap = HiddenStateTap.on(target.module, config.state_ids)
        super().__init__(module, module.norm.weight, tap)
        self.depth, self.memory = config.depth, module.memory
        self._target = target
        last = target.config.num_hidden_layers if config.norms_last_state else None
        norm = final_norm(target.module)
        self._norms = [norm if state == last else nn.Identity() for state in config.state_ids]
        self._embeddings = _without_norm(target.module.get_input_embeddings())

    def read(self, step: DraftStep) -> None:
        config = self.module.config
        size = config.block_size
        parts = zip(self._norms, step.states.chunk(len(self._norms), 2), strict=True)
        features = torch.cat([normed(norm, part) for norm, part in parts], 2)
        positions = torch.cat([step.positions, step.anchors + step.range(size)], 1)
        masks = {sight: _mask(step, sight, size) for sight in set(config.sights)}
        slots = torch.cat([step.slots, step.spare_slots(0, size)], 1)
        cache = CacheView(step, slots, dict(enumerate(map(masks.__getitem__, config.sights))))
        blocks = nn.functional.pad(step.tokens[:, -1:], (0, size - 1), value=config.mask_token_id)
        outputs = self.module(self._embed(blocks), features, positions, cache)
        # For strided rows, PyTorch would read a frozen output layer once for each, or copy it.
        self._outputs = outputs[:, size - self.depth :].contiguous()

    def root(self, step: DraftStep) -> NetworkOutput:
        self._logits = self._output_layer(self._outputs).to(self.device)
        return super().root(step)

    def extend(self, step: DraftStep, level: Level) -> NetworkOutput:
        module, config = self.module, self.module.config
        rows, depths = level.rows_and_depths()
        logits, confidence = self._logits[rows, depths], None
        if self.memory or module.confidence_head is not None:
            previous = torch.cat([step.tokens[rows, -1:], level.pick(level.paths)], 1)
            states = self._outputs[rows, : previous.shape[1]]
            logits = resized(logits, config.draft_vocab_size or config.layer.vocab_size)
            logits, confidence = module.rescored(logits, states, previous, depths)
        if module.d2t is not None:
            logits = spread(logits, module.d2t, config.layer.vocab_size)
        return NetworkOutput(logits, confidence=confidence)

    def _embed(self, ids: Tensor) -> Tensor:
        table, scale = self.module.embed_tokens, self.module.config.embedding_scale
        if table is not None:
            return table(within(ids, table.num_embeddings)) * scale
        embedded = self._embeddings(ids.to(self._target.device))
        if scale is not None:
            embedded *= scale / getattr(self._embeddings, "embed_scale", 1)  # for the target's own
        return embedded.to(self.device, self.dtype)

    def _output_layer(self, outputs: Tensor) -> Tensor:
        config, layer = self.module.config, self.module.lm_head
        if layer is None:
            layer = self._target.module.get_output_embeddings()
            outputs = outputs.to(output_device(self._target), self._target.dtype)
        return soft_capped(layer(outputs) * config.logit_scale, config.logit_cap)


def _mask(step: DraftStep, sight: Sight, size: int) -> Mask:
    offsets = step.text_slots(sight.reach) - step.ends  # from the anchor
    places = step.range(size)
    sees_text = (offsets < 0)[:, None] & _in_sight(sight, offsets, places)
    return step.mask(sees_text, _in_sight(sight, places[None], places))


def _in_sight(sight: Sight, offsets: Tensor, places: Tensor) -> Tensor:
    """Which slots each of a block's `places` sees [rows, places, slots], by their `offsets`."""
    ahead = offsets[:, None] - places[:, None]
    visible = ahead <= 0 if sight.is_causal else torch.ones_like(ahead, dtype=torch.bool)
    if sight.reach is None:
        return visible
    if sight.from_anchor:
        return visible & (offsets[:, None] >= -sight.reach)
    return visible & (ahead.abs() <= sight.reach)


def _without_norm(embeddings: Any) -> Any:
    """Some targets normalise their embeddings, which DFlash takes raw."""
    if not hasattr(embeddings, "embed_norm"):
        return embeddings
    twin = copy.copy(embeddings)
    twin._modules = {**embeddings._modules, "embed_norm": nn.Identity()}
    return twin
