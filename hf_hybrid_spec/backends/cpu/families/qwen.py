"""Qwen2, Qwen3 and Qwen3's mixture."""

from typing import Any, ClassVar

from hf_hybrid_spec.backends.cpu.families.llama import FULL, SLIDING, Llama
from hf_hybrid_spec.backends.cpu.program import Buffer


class Qwen2(Llama):
    layer_types: ClassVar[tuple[str, ...]] = FULL, SLIDING


class Qwen3(Qwen2):
    head_norms = "q_norm", "k_norm"


class Qwen3Moe(Qwen3):
    layer_types: ClassVar[tuple[str, ...]] = ()

    def feed_forward(self, layer: Any, source: Buffer) -> Buffer:
        if "experts" not in layer.mlp._modules:
            return super().feed_forward(layer, source)
        return self.experts(self.part(layer, "mlp", "SparseMoeBlock"), source)
