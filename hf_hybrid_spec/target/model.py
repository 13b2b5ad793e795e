"""One way to call a causal language model, whatever its Transformers release."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache, GenerationConfig, GenerationMixin

from hf_hybrid_spec.engine.runner import Forward
from hf_hybrid_spec.policy.cost import DENSE, Sparsity
from hf_hybrid_spec.policy.draft import Id
from hf_hybrid_spec.target import compat, cudnn
from hf_hybrid_spec.target.compiling import compiled_part, eagerly
from hf_hybrid_spec.target.inputs import CACHE_KEYWORDS, NO_EXTRA, ExtraInputs, Names
from hf_hybrid_spec.target.prompts import Prompts, positions_of
from hf_hybrid_spec.target.taps import HiddenStateTap
from hf_hybrid_spec.target.trainers import autocast_dtype

_POSITION_LIMITS = (
    *("max_target_positions", "max_decoder_position_embeddings", "max_text_positions"),
    *("max_position_embeddings", "max_seq_len"),
)
_UNLIMITED = 2**31
_CHOSEN_EXPERTS = ("num_experts_per_tok", "top_k_experts")
_STEP_PARAMETERS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters


@dataclass
class Prefilled:
    """A cache, with the 2D mask of its columns and the position of each row's next token."""

    rows: list[Id]
    cache: Any
    mask: Tensor | None
    positions: list[int]


def position_limit(config: Any) -> int:
    config = config.get_text_config(decoder=True)
    limits = (getattr(config, name, 0) for name in _POSITION_LIMITS)
    return next((limit for limit in limits if limit and limit > 0), _UNLIMITED)


def sparsity_of(module: Any) -> Sparsity:
    """Transformers stacks the matrices of a layer's experts in one parameter."""
    config = module.config.get_text_config(decoder=True)
    chosen = next(filter(None, (getattr(config, name, 0) for name in _CHOSEN_EXPERTS)), None)
    stacks = [
        weight
        for name, weight in module.named_parameters()
        if weight.ndim == 3 and "expert" in name
    ]
    if not (stacks and type(chosen) is int and chosen < len(stacks[0])):
        return DENSE
    chance = chosen / len(stacks[0])
    woken = chance * sum(stack.numel() for stack in stacks)
    linear_layers = (layer for layer in module.modules() if isinstance(layer, torch.nn.Linear))
    dense = sum(layer.in_features * layer.out_features for layer in linear_layers)
    return Sparsity(woken / (woken + dense), chance)


def allows_tf32() -> bool:
    """Whether CUDA's float32 matmuls may round to TF32. Newer releases have another switch."""
    matmul = torch.backends.cuda.matmul
    is_new = hasattr(matmul, "fp32_precision")
    return matmul.fp32_precision == "tf32" if is_new else matmul.allow_tf32


def left_padded(prompts: list[list[int]], device: torch.device) -> dict[str, Tensor]:
    """A row is padded with its own first token: any other may embed as NaN, which no mask stops."""
    width = max(map(len, prompts))
    ids = torch.tensor([row[:1] * (width - len(row)) + row for row in prompts], device=device)
    starts = torch.tensor([width - len(row) for row in prompts], device=device)
    mask = torch.arange(width, device=device) >= starts[:, None]
    return {"input_ids": ids, "attention_mask": mask.long()}


class CausalLM:
    """A model, or the decoder of one, for the length of one call. It counts its passes."""

    def __init__(
        self,
        module: Any,
        tuning: Callable[[], AbstractContextManager[None]] | None = None,
        tap: HiddenStateTap | None = None,
        extra: ExtraInputs = NO_EXTRA,
    ) -> None:
        """`tuning` gives the context in which the model's linear layers run our matmuls."""
        self.module, self.tuning, self.tap = module, tuning, tap
        self.compiled = compiled_part(module)
        self.extra, self.names = extra, Names.of(module)
        self.has_encoder: bool = module.config.is_encoder_decoder
        self.passes = 0
        self.reused = 0  # prompt tokens that were not run again
        self.config = module.config.get_text_config(decoder=True)
        parameters = inspect.signature(type(module).forward).parameters
        keywords = [keyword for keyword in CACHE_KEYWORDS if keyword in parameters]
        keywords += [keyword for keyword in CACHE_KEYWORDS if keyword in _STEP_PARAMETERS]
        self.cache_keyword = keywords[0]
        self._has_positions = self.names.positions in parameters
        self.takes_logits_to_keep = "logits_to_keep" in parameters
        self.vocab_size: int = self.config.vocab_size
        self.position_limit = position_limit(self.config)
        self.dtype: torch.dtype = module.dtype
        # Offloaded weights are on the meta device; accelerate's hooks move the inputs.
        self.device = torch.device("cpu") if module.device.type == "meta" else module.device

    @property
    def takes_positions(self) -> bool:
        return self.extra.has_positions if self.has_encoder else self._has_positions

    @property
    def width(self) -> int:
        return getattr(self.config, "hidden_size", 1024)

    @cached_property
    def is_full_precision(self) -> bool:
        if autocast_dtype(self.module) is not None:
            return False
        if self.device.type == "cuda" and allows_tf32():
            return False
        return all(
            type(weight) is torch.nn.Parameter and weight.dtype in (torch.float32, torch.float64)
            for weight in self.module.parameters()
        )

    def bytes_needed(self, prompts: dict[Id, list[int]], budget: int) -> int:
        """A generous guess at the cache and the activations of these rows."""
        heads = getattr(self.config, "num_attention_heads", 1)
        share = (vars(self.config).get("num_key_value_heads") or heads) / heads
        widths = 4 * share * getattr(self.config, "num_hidden_layers", 32)
        tokens = len(prompts) * (max(map(len, prompts.values())) + min(budget, 4096))
        cache = int(tokens * widths * self.width * self.dtype.itemsize)
        return cache + self.activation_bytes(tokens)

    def activation_bytes(self, tokens: int) -> int:
        return tokens * 24 * self.width * self.dtype.itemsize

    @cached_property
    def first_position(self) -> int | None:
        """What generate() makes of position 0, or None if it withholds the positions."""
        prepare = self.module.prepare_inputs_for_generation
        if getattr(prepare, "__func__", None) is GenerationMixin.prepare_inputs_for_generation:
            return 0 if self.takes_positions else None
        ids = torch.zeros((1, 1), dtype=torch.long, device=self.device)
        step = prepare(ids, **self.inputs(torch.ones_like(ids), self.new_cache()))
        positions = step.get(self.names.positions)
        return None if positions is None else int(positions.flatten()[-1])

    @cached_property
    def is_conditioned(self) -> bool:
        """Whether each pass must get the call's extra inputs again."""
        return self.has_encoder or bool(self.extra.steps)

    @property
    def numbers_by_column(self) -> bool:
        """Whether the model is left to count, so that padding counts as text does."""
        return self.first_position is None

    def new_cache(self) -> Any:
        cache = DynamicCache(config=self.config)
        return EncoderDecoderCache(cache, DynamicCache()) if self.has_encoder else cache

    def inputs(self, mask: Tensor, cache: Any, rows: Sequence[Id] = ()) -> dict[str, Any]:
        """The arguments that generate() prepares for ids with this mask."""
        rows = rows or range(len(mask))
        inputs = {self.cache_keyword: cache, self.names.mask: mask, "use_cache": True}
        if self.takes_positions:
            inputs[self.names.positions] = self.extra.laid_out(positions_of(mask), rows)
        inputs |= self.extra.constant(rows)
        return inputs | ({"logits_to_keep": 1} if self.takes_logits_to_keep else {})

    def tuned(self) -> AbstractContextManager[None]:
        """The context of a pass, in which nothing is compiled."""
        if self.compiled is not None:
            return eagerly()
        return nullcontext() if self.tuning is None else self.tuning()

    def __call__(
        self, rows: Sequence[Any], ids: Any, mask: Any, positions: Any, cache: Any, last: int
    ) -> Tensor:
        """Logits [rows, last, vocab]. `ids` and `positions` are tensors or nested lists."""
        ids = torch.as_tensor(ids, device=self.device)
        inputs = self.extra.for_pass(rows, ids.shape[1]) if self.is_conditioned else {}
        inputs |= {self.names.ids: ids, self.cache_keyword: cache}
        inputs |= {"use_cache": True, "return_dict": True}
        if mask is not None:
            inputs[self.names.mask] = mask
        if positions is not None and (self.takes_positions or self.has_encoder):
            positions = self.extra.laid_out(torch.as_tensor(positions, device=self.device), rows)
            shift = self.first_position
            inputs[self.names.positions] = positions + shift if shift else positions
        if self.takes_logits_to_keep:
            inputs["logits_to_keep"] = last
        self.passes += 1
        listening = self.tap.listening() if self.tap else nullcontext()
        with self.tuned(), cudnn.avoided(self.device), listening:
            output = self.module(**inputs)
        return output.logits[:, -last:]

    def result(self, logits: Tensor, rows: list[Any], lengths: dict[Id, int], skip: int) -> Forward:
        """The pass that gave `logits` [rows, nodes from `skip` on, vocab] to feeds of `lengths`."""
        starts = {id: row * logits.shape[1] - skip for row, id in enumerate(rows) if id in lengths}
        forward = Forward(logits.flatten(0, 1), starts)
        if self.tap and (states := self.tap.take()) is not None:
            states = states[:, -logits.shape[1] - skip :]
            forward.hidden = {id: states[rows.index(id), :n] for id, n in lengths.items()}
        return forward

    def prepare(self, prompts: dict[Id, list[int]]) -> Prompts:
        ids, mask = left_padded(list(prompts.values()), self.device).values()
        inputs = self.inputs(mask, self.new_cache(), list(prompts))
        return Prompts(ids, GenerationConfig(), inputs, self.names)

    def prefill(self, prompts: dict[Id, list[int]]) -> tuple[Forward, Prefilled]:
        """In one pass, on a new cache."""
        return self.prefill_prepared(list(prompts), self.prepare(prompts))

    def prefill_prepared(self, rows: list[Id], batch: Prompts) -> tuple[Forward, Prefilled]:
        """Transformers' own prefill, which knows about chunks and caches that hold a prefix."""
        ids, inputs = batch.ids, batch.inputs
        self.passes += 1
        with self.tuned(), self.tap.listening() if self.tap else nullcontext():
            batch.encode_images(self.module)
            output = compat.prefill(self.module, ids, batch.config, inputs)
        forward = Forward(output.logits[:, -1].clone(), {id: row for row, id in enumerate(rows)})
        if isinstance(returned := output.get(self.cache_keyword), Cache):  # it may be another
            inputs[self.cache_keyword] = returned
        cache, mask = inputs[self.cache_keyword], inputs.get(self.names.mask)
        if self.tap and (states := self.tap.take()) is not None:
            forward.hidden = dict(zip(rows, states, strict=True))
            if mask is not None:
                real = mask[:, -states.shape[1] :].to(states.device) != 0
                forward.hidden = {id: states[row][real[row]] for row, id in enumerate(rows)}
        positions = inputs.get(self.names.positions)
        if positions is None and mask is not None and not self.numbers_by_column:
            positions = positions_of(mask)  # the model has worked them out itself
        if positions is None:
            following = [inputs.get("inputs_embeds", ids).shape[1]] * len(rows)
        else:
            last_axis = positions if positions.ndim == 2 else positions[-1]
            following = (last_axis[:, -1] + 1).expand(len(rows)).tolist()
        return forward, Prefilled(rows, cache, mask, following)
