"""One way to call a causal language model, whatever its Transformers release."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig

from hf_hybrid_spec.engine.runner import Forward
from hf_hybrid_spec.kernels import linear
from hf_hybrid_spec.models.hidden_states import HiddenStateTap
from hf_hybrid_spec.policy.draft import Id

CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")  # the first replaces the others
_UNLIMITED = 2**31


@dataclass
class Prefilled:
    """A cache, with the 2D mask of its columns and the position of each row's next token."""

    rows: list[Id]
    cache: Any
    mask: Tensor | None
    positions: list[int]


@dataclass(frozen=True)
class PreparedBatch:
    """Prompts as generate() prepares them."""

    ids: Tensor
    config: Any
    inputs: dict[str, Any]  # the model's other inputs
    wants_cache: bool = False  # whether the caller gets to see the cache among them
    is_padded: bool = False
    is_ordinary: bool = True  # whether the prompts' tokens say all: no cache, positions or chunks


def position_limit(config: Any) -> int:
    config = config.get_text_config(decoder=True)
    limits = (getattr(config, name, 0) for name in ("max_position_embeddings", "max_seq_len"))
    return next((limit for limit in limits if limit and limit > 0), _UNLIMITED)


def left_padded(prompts: list[list[int]], device: torch.device) -> dict[str, Tensor]:
    """A row is padded with its own first token: any other may embed as NaN, which no mask stops."""
    width = max(map(len, prompts))
    ids = torch.tensor([row[:1] * (width - len(row)) + row for row in prompts], device=device)
    starts = torch.tensor([width - len(row) for row in prompts], device=device)
    mask = torch.arange(width, device=device) >= starts[:, None]
    return {"input_ids": ids, "attention_mask": mask.long()}


def positions_of(mask: Tensor) -> Tensor:
    return (mask.long().cumsum(1) - 1).clamp(min=0)


class CausalLM:
    """A model for the length of one call. It counts its passes."""

    def __init__(
        self,
        module: Any,
        fast: bool = False,
        measured: bool = True,
        tap: HiddenStateTap | None = None,
    ) -> None:
        self.module, self.fast, self.measured, self.tap = module, fast, measured, tap
        self.passes = self.reused = 0  # the second counts prompt tokens that were not run again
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

    @cached_property
    def numbers_by_column(self) -> bool:
        """Whether generate() withholds the positions, so that padding counts as text does."""
        ids = torch.zeros((1, 1), dtype=torch.long, device=self.device)
        inputs = self.inputs(torch.ones_like(ids), self.new_cache())
        return self.module.prepare_inputs_for_generation(ids, **inputs).get("position_ids") is None

    def new_cache(self) -> Any:
        return DynamicCache(config=self.config)

    def inputs(self, mask: Tensor, cache: Any) -> dict[str, Any]:
        """The arguments that generate() prepares for ids with this mask."""
        inputs = {self.cache_keyword: cache, "attention_mask": mask, "use_cache": True}
        inputs |= {"position_ids": positions_of(mask)} if self.takes_positions else {}
        return inputs | ({"logits_to_keep": 1} if self._takes_last else {})

    def tuned(self) -> AbstractContextManager[None]:
        return linear.active(self.fast, self.measured)

    def __call__(self, ids: Any, mask: Any, positions: Any, cache: Any, last: int) -> Tensor:
        """Logits [rows, last, vocab]. `ids` and `positions` are tensors or nested lists."""
        inputs = {self.cache_keyword: cache, "use_cache": True, "return_dict": True}
        if mask is not None:
            inputs["attention_mask"] = mask
        if self.takes_positions and positions is not None:
            inputs["position_ids"] = torch.as_tensor(positions, device=self.device)
        if self._takes_last:
            inputs["logits_to_keep"] = last
        self.passes += 1
        with self.tuned(), self.tap.listening() if self.tap else nullcontext():
            output = self.module(input_ids=torch.as_tensor(ids, device=self.device), **inputs)
        return output.logits[:, -last:]

    def result(self, logits: Tensor, rows: list[Any], lengths: dict[Id, int], skip: int) -> Forward:
        """The pass that gave `logits` [rows, nodes from `skip` on, vocab] to feeds of `lengths`."""
        starts = {id: row * logits.shape[1] - skip for row, id in enumerate(rows) if id in lengths}
        forward = Forward(logits.flatten(0, 1), starts)
        if self.tap and (states := self.tap.take()) is not None:
            states = states[:, -logits.shape[1] - skip :]
            forward.hidden = {id: states[rows.index(id), :n] for id, n in lengths.items()}
        return forward

    def prepare(self, prompts: dict[Id, list[int]]) -> PreparedBatch:
        ids, mask = left_padded(list(prompts.values()), self.device).values()
        return PreparedBatch(ids, GenerationConfig(), self.inputs(mask, self.new_cache()))

    def prefill(self, prompts: dict[Id, list[int]]) -> tuple[Forward, Prefilled]:
        """In one pass, on a new cache."""
        return self.prefill_prepared(list(prompts), self.prepare(prompts))

    def prefill_prepared(self, rows: list[Id], batch: PreparedBatch) -> tuple[Forward, Prefilled]:
        """Transformers' own prefill, which knows about chunks and caches that hold a prefix."""
        ids, inputs = batch.ids, batch.inputs
        self.passes += 1
        with self.tuned(), self.tap.listening() if self.tap else nullcontext():
            logits = self.module._prefill(ids, batch.config, inputs).logits
        forward = Forward(logits[:, -1].clone(), {id: row for row, id in enumerate(rows)})
        cache, mask = inputs[self.cache_keyword], inputs.get("attention_mask")
        if self.tap and (states := self.tap.take()) is not None:
            forward.hidden = dict(zip(rows, states, strict=True))
            if mask is not None:
                real = mask[:, -states.shape[1] :].to(states.device) != 0
                forward.hidden = {id: states[row][real[row]] for row, id in enumerate(rows)}
        if (positions := inputs.get("position_ids")) is None:
            following = [ids.shape[1]] * len(rows)
        else:
            following = (positions[:, -1] + 1).expand(len(rows)).tolist()
        return forward, Prefilled(rows, cache, mask, following)
