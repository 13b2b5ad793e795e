"""Phi-3 and Phi-4, whose projections are joined in one matrix for each block."""

from typing import Any

from torch import nn

from hf_hybrid_spec.backends.cpu.families.llama import Llama
from hf_hybrid_spec.backends.cpu.program import Buffer
from hf_hybrid_spec.backends.modules import child


class Phi3(Llama):
    layer_types = ()

    def layer(self, layer: Any, index: int, state: Buffer) -> None:
        for name in "resid_attn_dropout", "resid_mlp_dropout":  # they must be idle
            child(layer, name, nn.Dropout)
        super().layer(layer, index, state)

    def project(self, attention: Any, source: Buffer) -> list[Buffer]:
        joined = self.build.linear(attention, "qkv_proj", source)
        keys = attention.num_key_value_heads * attention.head_dim
        return self.build.split(joined, joined.width - 2 * keys, joined.width - keys)

    def mlp(self, mlp: Any, source: Buffer) -> Buffer:
        joined = self.build.linear(mlp, "gate_up_proj", source)
        gates, hidden = self.build.split(joined, joined.width // 2)
        self.build.gate(hidden, gates, self.activation(mlp, "activation_fn"))
        return self.build.linear(mlp, "down_proj", hidden, "output")
