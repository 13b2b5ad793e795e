"""The lengths past which a pass of several tokens would not give what single steps give."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from hf_hybrid_spec.target.model import CausalLM
from hf_hybrid_spec.target.prompts import Prompts

_TOP_K_SIZES = ("index_topk", "indexer_budget", "keep_window_size")


@dataclass(frozen=True)
class Limits:
    """Each is a count of the tokens that have been run after the prompt."""

    # LongRoPE scales a whole pass by its last position, so no pass may span the switch.
    switch: float = math.inf
    restart: float = math.inf  # the step at which the model drops its cache and runs all again
    # Dynamic RoPE rescales at every step past its limit, and top-k attention, once it has to
    # choose, breaks ties by the width of the pass. From here on, nothing is drafted.
    end: float = math.inf
    reason: str = ""  # for the first of them
    is_top_k: bool = False

    @classmethod
    def of(cls, model: CausalLM, position: int, columns: int, budget: int) -> "Limits | None":
        """The limits after a prompt of `columns` and before `position`. None if out of reach."""
        switch = restart = end = math.inf
        reason = ""
        for rope in _ropes(model.config):
            kind, length = rope.get("rope_type", ""), model.position_limit
            if kind == "longrope":
                length = rope.get("original_max_position_embeddings", length)
                switch = length - position
                is_reached = 0 <= length - columns < budget - 1
                if is_reached and (run_again := _run_again(model, length)):
                    restart = length - columns
                    if run_again <= length:  # some releases lose the text there
                        end = 0
            elif "dynamic" in kind:
                end = length - position
            else:
                continue
            reason = f"the model rescales its positions past {length} tokens"
        sizes = filter(None, (getattr(model.config, name, 0) for name in _TOP_K_SIZES))
        top_k = min(sizes, default=math.inf)
        if top_k - max(position, columns) < end:
            end = top_k - max(position, columns)
            reason = f"past {top_k} tokens its top-k attention breaks ties by the width of the pass"
        limits = cls(switch, restart, end, reason, top_k < math.inf)
        return limits if limits.first < budget - 1 else None

    @classmethod
    def after(cls, model: CausalLM, prompts: Prompts, budget: int) -> "Limits | None":
        embedded, positions = prompts.inputs.get("inputs_embeds", prompts.mask), prompts.positions
        columns = max(prompts.mask.shape[1], embedded.shape[1])
        position = columns if positions is None else int(positions.max()) + 1
        return cls.of(model, position, columns, budget)

    @property
    def first(self) -> float:
        return min(self.switch, self.restart, self.end)

    def room(self, count: int) -> float:
        """The most tokens of the pass that follows `count` of them."""
        if count == self.restart or count >= self.end:
            return 1
        return min(at - count for at in (self.switch, self.restart, self.end) if at > count)


def rescales_positions(config: Any) -> bool:
    """Whether the model's rotary frequencies depend on the length of the text."""
    kinds = (rope.get("rope_type", "") for rope in _ropes(config))
    return any(kind == "longrope" or "dynamic" in kind for kind in kinds)


def _ropes(config: Any) -> list[dict[str, Any]]:
    """The rotary settings of the whole model, and those of each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope, *(value for value in rope.values() if isinstance(value, dict))]


def _run_again(model: CausalLM, length: int) -> int:
    """How many tokens the first step past `length` runs without a cache."""
    ids = torch.zeros((1, length + 1), dtype=torch.long, device=model.device)
    inputs = model.inputs(torch.ones_like(ids), model.new_cache())
    step = model.module.prepare_inputs_for_generation(ids, next_sequence_length=1, **inputs)
    return step[model.names.ids].shape[1] if step.get(model.cache_keyword) is None else 0
