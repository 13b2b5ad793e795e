"""The base of the drafters that read the target's hidden states: EAGLE-3, MTP, DFlash, Gemma 4."""

import copy
import time
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.backends.eager import linear
from hf_hybrid_spec.backends.eager.attention import masks_through_sdpa
from hf_hybrid_spec.drafters.base import BaseDrafter
from hf_hybrid_spec.drafters.kind import Pairing
from hf_hybrid_spec.drafters.row_cache import TAKE_MASKS
from hf_hybrid_spec.drafters.vocabulary import resized
from hf_hybrid_spec.policy.cost import MeasuredCost, knee_of
from hf_hybrid_spec.policy.draft import Draft, Id, Path, TopK
from hf_hybrid_spec.target import compat, cudnn
from hf_hybrid_spec.target.knowledge import knowledge_of
from hf_hybrid_spec.target.taps import HiddenStateTap

TOP = 10
UNLIMITED = 2**31
_MAX_TIMED = 128  # a pass that catches up on more tokens says little about the next
Level = dict[Id, list[Path]]


class StateDrafter(BaseDrafter):
    """A drafter that follows the target's hidden states.

    A row's states run up to the token before its last, and wait here until the drafter is asked.
    """

    stepwise = True
    depth = UNLIMITED  # of its deepest draft

    def __init__(self, network: Any, weight: Tensor, tap: HiddenStateTap, pairing: Pairing) -> None:
        """`weight` is on the device, and of the dtype, that the network's inputs must have."""
        super().__init__()
        self.network, self.target, self.tap = network, pairing.target, tap
        self.device, self.dtype = weight.device, weight.dtype
        self._needs = pairing.needs
        key = MeasuredCost, self.device, self.dtype, pairing.needs.fast, torch.get_num_threads()
        curve = knowledge_of(network).once(key, lambda: MeasuredCost(knee_of(self.device.type)))
        self.cost = curve if pairing.needs.measured else None
        self.waiting: dict[Id, list[Tensor]] = {}
        self._begun: set[Id] = set()
        self._passes = 0
        if pairing.needs.fast:
            pairing.stack.enter_context(linear.attached(network))

    @property
    def passes(self) -> int:
        return self._passes

    def begin(self, id: Id, states: Tensor) -> None:
        """Start a row's cache, on its own, with all but the last of its first states."""
        raise NotImplementedError

    def catch_up(self, states: dict[Id, Tensor]) -> None:
        """Take in the states of the tokens that were kept since, whoever drafted them."""
        raise NotImplementedError

    def expand(self, level: Level) -> None:
        """Make these paths `known`. If the drafter is `stepwise`, their parents already are."""
        raise NotImplementedError

    def end(self, id: Id) -> None:
        """Drop the cache of a row that has begun."""
        raise NotImplementedError

    def follow(self, id: Id, hidden: Tensor) -> None:
        self.waiting.setdefault(id, []).append(hidden)

    def remove(self, id: Id) -> None:
        super().remove(id)
        self.waiting.pop(id, None)
        if id in self._begun:
            self._begun.remove(id)
            self.end(id)

    def max_depth(self) -> int:
        return self.depth if self.tap and self.tap.works else 0

    def backlog(self) -> int:
        return 0

    def run(self, drafts: dict[Id, Draft]) -> None:
        tuned = linear.active(self._needs.fast, self._needs.measured)
        with tuned, masks_through_sdpa("sdpa"), cudnn.avoided(self.device):
            began = time.perf_counter()
            for id in [id for id in self.waiting if id not in self._begun]:
                states = torch.cat(self.waiting[id])
                self.begin(id, states)
                self._begun.add(id)
                self.waiting[id] = [states[-1:]]
            start = time.perf_counter()
            self.prefill_seconds += start - began
            behind = self.backlog()
            passes_before = self._passes
            is_typical = behind or all(len(parts) <= _MAX_TIMED for parts in self.waiting.values())
            if self.waiting:
                waiting, self.waiting = self.waiting, {}
                self.known |= {id: {} for id in waiting}
                self.catch_up({id: torch.cat(parts) for id, parts in waiting.items()})
                if self.blockwise:
                    self._passes += 1
            while level := self._next_level(drafts):
                self.expand(level)
                if self.stepwise:
                    self._passes += 1
        if self.cost is not None and is_typical and self._passes > passes_before:
            size = len(drafts) * (1 + behind + max(map(len, drafts.values())))
            self.cost.observe(size, time.perf_counter() - start)

    def top_k(self, scores: Tensor) -> list[TopK]:
        """The likeliest tokens of each row of `scores`, with their probabilities.

        Those are shares of the whole vocabulary, since much may lie outside the top.
        """
        shares, tokens = scores.float().softmax(1).nan_to_num().topk(min(TOP, scores.shape[1]))
        tokens, shares = torch.stack([tokens.int(), shares.view(torch.int32)]).cpu()  # one read
        rows = zip(tokens.tolist(), shares.view(torch.float32).tolist(), strict=True)
        return [dict(zip(row_tokens, row_shares, strict=True)) for row_tokens, row_shares in rows]

    def note(self, logits: Tensor, places: list[tuple[Id, Path]]) -> None:
        super().note(resized(logits, self.target.vocab_size), places)

    def _next_level(self, drafts: dict[Id, Draft]) -> Level:
        level: Level = {}
        for id, draft in drafts.items():
            known = self.known[id]
            for path in dict.fromkeys(draft.paths()):
                if path not in known and not (self.stepwise and path and path[:-1] not in known):
                    level.setdefault(id, []).append(path)
        return level


def taking_masks(network: Any) -> Any:
    """The network if its attention takes a 4D mask, or else a twin of it under sdpa."""
    if compat.attention(network.config) in TAKE_MASKS:
        return network

    def twin() -> Any:
        made = copy.deepcopy(network, {id(weight): weight for weight in network.parameters()})
        compat.use_sdpa(made.config)
        return made

    return knowledge_of(network).once(("sdpa", network.device, network.dtype), twin)
