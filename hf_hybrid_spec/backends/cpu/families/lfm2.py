"""LFM2, in which most layers have a gated short convolution in place of attention."""

from typing import Any

from hf_hybrid_spec.backends.cpu.families.llama import FULL, Llama
from hf_hybrid_spec.backends.cpu.kernels.structs import IDENTITY, SILU
from hf_hybrid_spec.backends.cpu.program import Buffer


class Lfm2(Llama):
    layer_types = FULL, "conv"
    head_norms = "q_layernorm", "k_layernorm"
    output_norm = "embedding_norm"
    attention_output = "out_proj"

    def layer(self, layer: Any, index: int, state: Buffer) -> None:
        self.add(state, self.mix_tokens(layer, index, self.norm(layer, "operator_norm", state)))
        mlp = self.part(layer, "feed_forward", "MLP")
        normed = self.norm(layer, "ffn_norm", state)
        gates = self.build.linear(mlp, "w1", normed)
        hidden = self.build.linear(mlp, "w3", normed)
        self.build.gate(hidden, gates, SILU)
        self.add(state, self.build.linear(mlp, "w2", hidden, "output"))

    def mix_tokens(self, layer: Any, index: int, source: Buffer) -> Buffer:
        if self.kinds[index] == FULL:
            return super().mix_tokens(layer, index, source)
        build = self.build
        block = self.part(layer, "conv", "ShortConv")
        joined = build.linear(block, "in_proj", source)
        before, after, inputs = build.split(joined, source.width, 2 * source.width)
        out = build.convolve(block, "conv", index, build.gate(inputs, before, IDENTITY), IDENTITY)
        return build.linear(block, "out_proj", build.gate(out, after, IDENTITY), "output")
