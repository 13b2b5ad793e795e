"""The DFlash network, under the tensor names that Z Lab, DeepSpec and speculators all use."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_hybrid_spec.drafters import layers
from hf_hybrid_spec.drafters.dflash.config import DFlashConfig
from hf_hybrid_spec.drafters.dflash.dflash2 import BlockConvolution, CandidateSelector
from hf_hybrid_spec.drafters.dflash.dspark import ConfidenceHead, MarkovHead
from hf_hybrid_spec.drafters.states.step import CacheView
from hf_hybrid_spec.drafters.vocabulary import within


class DFlashNetwork(nn.Module):
    """Layers that run on a block, and attend to it and to the context: the target's states.

    The context is projected once, and every layer makes its keys and values from that.
    """

    d2t: Tensor | None  # draft token i is the target's token i + d2t[i]

    def __init__(self, config: DFlashConfig) -> None:
        super().__init__()
        self.config = config
        sizes = config.layer
        width, vocab_size = sizes.hidden_size, sizes.vocab_size
        outputs = config.draft_vocab_size or vocab_size
        self.embed_tokens = nn.Embedding(vocab_size, width) if config.has_embeddings else None
        self.fc = nn.Linear(len(config.state_ids) * width, width, bias=False)
        self.hidden_norm = layers.rms_norm(width, sizes)
        self.layers: Any = nn.ModuleList(layers.build_layer(sizes) for _ in config.sights)
        self.norm = layers.rms_norm(width, sizes)
        self.lm_head = nn.Linear(width, outputs, bias=False) if config.has_lm_head else None
        offsets = torch.zeros(outputs, dtype=torch.long) if config.draft_vocab_size else None
        self.register_buffer("d2t", offsets)
        self.markov_head: MarkovHead | None = None
        self.confidence_head: ConfidenceHead | None = None
        self.candidate_selector: CandidateSelector | None = None
        if config.dspark and config.dspark.markov_rank:
            self.markov_head = MarkovHead(config.dspark, width, vocab_size, outputs)
        if config.dspark and config.dspark.has_confidence:
            self.confidence_head = ConfidenceHead(config.dspark, width)
        if config.dflash2:
            self.candidate_selector = CandidateSelector(config.dflash2, width, vocab_size)
            for layer in self.layers:
                layer.attention_conv = BlockConvolution(config.dflash2, width)
                layer.mlp_conv = BlockConvolution(config.dflash2, width)
        self._rotary = layers.RotaryAngles(sizes)

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    @property
    def memory(self) -> int:
        """How many of the drafted tokens before a place its scores depend on."""
        if self.markov_head is not None and self.markov_head.kind == "rnn":
            return self.config.depth
        return 0 if self.markov_head is None and self.candidate_selector is None else 1

    def forward(
        self, embedded: Tensor, features: Tensor, positions: Tensor, cache: CacheView
    ) -> Tensor:
        """The final states [rows, block, width] of the `embedded` blocks.

        `features` are the target's states that the cache lacks. `positions` has theirs and then
        the block's.
        """
        context = self.hidden_norm(self.fc(features))
        cos, sin = self._rotary.at(positions, context)
        block = slice(context.shape[1], None)

        def attend(index: int, inputs: Tensor) -> Tensor:
            layer, mask = self.layers[index], cache.masks[index].values
            pair = layers.keys_and_values(layer, torch.cat([context, inputs], 1), (cos, sin))
            keys, values = cache.update(*pair, index)
            return layers.attend(layer, inputs, (cos[:, block], sin[:, block]), keys, values, mask)

        states = embedded
        for index, layer in enumerate(self.layers):
            inputs = layer.input_layernorm(states)
            attended = layers.convolved(layer, "attention_conv", partial(attend, index), inputs)
            states = layers.finish(layer, states, attended)
        return self.norm(states)

    def rescored(
        self, logits: Tensor, states: Tensor, previous: Tensor, depths: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The `logits` [paths, vocabulary] after each path, given its tokens; and any confidence.

        `states` [paths, depth, width] is the block of each path's row, `previous` [paths, depth]
        has the anchor, the path and padding, and `depths` has the paths' lengths.
        """
        previous = within(previous, self.config.layer.vocab_size)
        ends = torch.arange(len(depths), device=depths.device), depths
        if self.markov_head is not None:
            codes = self.markov_head.codes(states, previous)
            logits = logits + self.markov_head.markov_w2(codes[ends])
        if self.candidate_selector is not None:
            logits = self.candidate_selector(logits, states[ends], previous[ends])
        if self.confidence_head is None:
            return logits, None
        return logits, self.confidence_head(states[ends], previous[ends], self.markov_head)
