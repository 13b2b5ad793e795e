"""One way to call a causal language model, whatever its Transformers release."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from hf_hybrid_spec.kernels import linear as fast_linear

CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")  # the first replaces the others
_UNLIMITED = 2**31


@dataclass
class Prefilled:
    """A cache, with the 2D mask of its columns and the position of each row's next token."""

    cache: Any
    mask: Tensor | None
    positions: list[int]


def position_limit(config: Any) -> int:
    config = config.get_text_config(decoder=True)
    limits = (getattr(config, name, 0) for name in ("max_position_embeddings", "max_seq_len"))
    return next((limit for limit in limits if limit and limit > 0), _UNLIMITED)


class CausalLM:
    """A model for the length of one call. It counts its passes."""

    def __init__(self, module: Any, fast: bool = False, measured: bool = True) -> None:
        self.module, self.fast, self.measured = module, fast, measured
        self.passes = 0
        self.config = module.config.get_text_config(decoder=True)
        parameters = inspect.signature(type(module).forward).parameters
        self.cache_keyword = next((k for k in CACHE_KEYWORDS if k in parameters), CACHE_KEYWORDS[0])
        self.takes_positions = "position_ids" in parameters
        self._takes_last = "logits_to_keep" in parameters
        self.vocab_size: int = self.config.vocab_size
        self.position_limit = position_limit(self.config)
        self.dtype: torch.dtype = module.dtype
        # Offloaded weights are on the meta device; accelerate's hooks move the inputs.
        self.device = torch.device("cpu") if module.device.type == "meta" else module.device

    def new_cache(self) -> Any:
        return DynamicCache(config=self.config)

    @contextmanager
    def tuned(self) -> Iterator[None]:
        with fast_linear.active(self.fast, self.measured):
            yield

    def __call__(self, ids: Any, mask: Any, positions: Any, cache: Any, last: int) -> Tensor:
        """Logits [rows, last, vocab]. `ids` and `positions` are tensors or nested lists."""
        inputs = {self.cache_keyword: cache, "use_cache": True, "return_dict": True}
        if mask is not None:
            inputs["attention_mask"] = mask
        if self.takes_positions:
            inputs["position_ids"] = torch.as_tensor(positions, device=self.device)
        if self._takes_last:
            inputs["logits_to_keep"] = last
        self.passes += 1
        with self.tuned():
            output = self.module(input_ids=torch.as_tensor(ids, device=self.device), **inputs)
        return output.logits[:, -last:]

    def prefill(self, ids: Tensor, mask: Tensor) -> Prefilled:
        cache, mask = self.new_cache(), mask.to(self.device)
        positions = (mask.long().cumsum(1) - 1).clamp(min=0)
        self(ids, mask, positions, cache, last=1)
        return Prefilled(cache, mask, (positions[:, -1] + 1).tolist())
