"""gpt-oss, with its experts unpacked to 16 bits."""

from typing import Any

from torch import Tensor

from hf_hybrid_spec.backends.cpu.families.llama import FULL, SLIDING, Llama
from hf_hybrid_spec.backends.cpu.mixture import Mixture
from hf_hybrid_spec.backends.cpu.program import Buffer


class GptOss(Llama):
    layer_types = FULL, SLIDING

    def sinks(self, attention: Any) -> Tensor | None:
        return attention.sinks

    def feed_forward(self, layer: Any, source: Buffer) -> Buffer:
        block = self.part(layer, "mlp", "MLP")
        router = self.part(block, "router", "TopKRouter")
        matrix = self.build.matrix(router.weight, router.bias, source.width)
        scores = self.build.multiply(matrix, "scores", source, sensitive=True)
        mixture = Mixture(self.build, scores, router.top_k, normalizes=True)
        return mixture.clamped(self.part(block, "experts", "Experts"), source)
