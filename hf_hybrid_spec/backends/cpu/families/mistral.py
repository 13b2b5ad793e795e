"""Mistral, Ministral, Ministral 3 and Mixtral."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from hf_hybrid_spec.backends.cpu.families.llama import FULL, SLIDING, Llama
from hf_hybrid_spec.backends.cpu.program import Buffer
from hf_hybrid_spec.backends.cpu.rotary import Rotary


class Mistral(Llama):
    layer_types = ()


class Ministral(Llama):
    layer_types = FULL, SLIDING


class Ministral3(Mistral):
    def rotary(self, attention: Any, index: int, is_keys: bool) -> Rotary | None:
        return super().rotary(attention, index, is_keys) if is_keys else self._growing

    @cached_property
    def _growing(self) -> Rotary:
        """Queries grow with their position. All of a head turns, so their angles can carry that."""
        rope = self.config.rope_parameters
        growth = float(rope["llama_4_scaling_beta"]), int(rope["original_max_position_embeddings"])
        return replace(self.rotaries[self.kinds[0]], growth=growth)


class Mixtral(Mistral):
    def feed_forward(self, layer: Any, source: Buffer) -> Buffer:
        return self.experts(self.part(layer, "mlp", "SparseMoeBlock"), source)
