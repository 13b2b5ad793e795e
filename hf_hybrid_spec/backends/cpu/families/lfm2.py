"""LFM2, in which most layers have a gated short convolution in place of attention."""

from typing import Any

from hf_hybrid_spec.backends.cpu.families.llama import FULL, Llama
from hf_hybrid_spec.backends.cpu.kernels.structs import IDENTITY, SILU
from hf_hybrid_spec.backends.cpu.program import Buffer


class Lfm2(Llama):
    layer_types, head_norms = (FULL, "conv"), ("q_layernorm", "k_layernorm")
    output_norm, attention_output = "embedding_norm", "out_proj"

    def layer(self, layer: Any, index: int, state: Buffer) -> None:
        self.add(state, self.mix_tokens(layer, index, self.norm(layer, "operator_norm", state)))
        mlp, normed = self.part(layer, "feed_forward", "MLP"), self.norm(layer, "ffn_norm", state)
        gates, hidden = (self.build.linear(mlp, name, normed) for name in ("w1", "w3"))
        self.add(
            state, self.build.linear(mlp, "w2", self.build.gate(hidden, gates, SILU), "output")
        )

    def mix_tokens(self, layer: Any, index: int, source: Buffer) -> Buffer:
        if self.kinds[index] == FULL:
            return super().mix_tokens(layer, index, source)
        build, block, size = self.build, self.part(layer, "conv", "ShortConv"), source.width
        before, after, inputs = build.split(build.linear(block, "in_proj", source), size, 2 * size)
        out = build.convolve(block, "conv", index, build.gate(inputs, before, IDENTITY), IDENTITY)
        return build.linear(block, "out_proj", build.gate(out, after, IDENTITY), "output")
