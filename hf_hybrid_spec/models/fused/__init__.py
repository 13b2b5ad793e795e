"""A Llama-shaped Transformers model, run on the CPU by one native call a pass."""

from hf_hybrid_spec.models.fused.cache import SequenceKV
from hf_hybrid_spec.models.fused.decoder import FusedDecoder
from hf_hybrid_spec.models.fused.feed import Feed

__all__ = ["Feed", "FusedDecoder", "SequenceKV"]
