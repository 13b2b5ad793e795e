"""Granite: Llama, with a factor on its embeddings, on each block's output and on its logits."""

from typing import Any

from torch import Tensor

from hf_hybrid_spec.backends.cpu.families.llama import Llama
from hf_hybrid_spec.backends.cpu.program import Buffer


class Granite(Llama):
    def finish(self, logits: Tensor) -> None:
        logits.div_(self.config.logits_scaling)

    def embed(self) -> Buffer:
        return self.build.scale(super().embed(), self.decoder.embedding_multiplier)

    def layer(self, layer: Any, index: int, state: Buffer) -> None:
        self._multiplier = layer.residual_multiplier
        super().layer(layer, index, state)

    def add(self, state: Buffer, output: Buffer) -> None:
        self.build.add(state, output, self._multiplier)
