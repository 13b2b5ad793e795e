"""The base of the drafters that read the target's hidden states: EAGLE-3, MTP, DFlash, Gemma 4."""

import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hf_hybrid_spec.backends.eager import linear
from hf_hybrid_spec.backends.eager.attention import masks_through_sdpa
from hf_hybrid_spec.drafters.base import BaseDrafter
from hf_hybrid_spec.drafters.guesses import TOP
from hf_hybrid_spec.drafters.kind import Pairing
from hf_hybrid_spec.drafters.vocabulary import resized
from hf_hybrid_spec.policy.cost import Cost, MeasuredCost, knee_of
from hf_hybrid_spec.policy.draft import Draft, Id, Path, TopK
from hf_hybrid_spec.target import cudnn
from hf_hybrid_spec.target.knowledge import knowledge_of
from hf_hybrid_spec.target.taps import HiddenStateTap

Asked = dict[Id, list[Path]]


class StateDrafter(BaseDrafter):
    """A drafter that follows the target's hidden states.

    A row's states run up to the token before its last, and wait here until the drafter is asked.
    """

    stepwise = True
    depth: int  # of its deepest draft

    def __init__(
        self,
        module: Any,
        device: torch.device,
        dtype: torch.dtype,
        tap: HiddenStateTap,
        pairing: Pairing,
    ) -> None:
        """`device` and `dtype` are those that the module's inputs must have."""
        super().__init__()
        self.module, self.target, self.tap = module, pairing.target, tap
        self.device, self.dtype = device, dtype
        self._needs = pairing.needs
        self.cost = self.measured_cost()
        self._waiting: dict[Id, list[Tensor]] = {}
        self._passes = 0
        self._is_tuned = self._was_cold = False

    @property
    def passes(self) -> int:
        return self._passes

    def read_apart(self, id: Id, parts: list[Tensor]) -> list[Tensor]:
        """Take in those of a row's waiting states that need passes of their own, as a prompt's do.

        Returns the others, of which there is at least one.
        """
        raise NotImplementedError

    def catch_up(self, states: dict[Id, list[Tensor]]) -> None:
        """Take in the states of the tokens that were kept since, whoever drafted them."""
        raise NotImplementedError

    def expand(self, asked: Asked) -> None:
        """Make these paths `known`. If the drafter is `stepwise`, their parents already are."""
        raise NotImplementedError

    def end(self, id: Id) -> None:
        """Drop a row's cache, if it has one."""
        raise NotImplementedError

    def follow(self, id: Id, hidden: Tensor) -> None:
        self._waiting.setdefault(id, []).append(hidden)

    def remove(self, id: Id) -> None:
        super().remove(id)
        self._waiting.pop(id, None)
        self.end(id)

    def max_depth(self) -> int:
        return self.depth if self.tap and self.tap.works else 0

    def backlog(self) -> int:
        return max((sum(map(len, parts)) for parts in self._waiting.values()), default=0)

    def measured_cost(self, kind: Hashable = None) -> Cost | None:
        """What the module's passes of this kind have taken, in this call and earlier ones."""
        if not self._needs.measured:
            return None
        key = Cost, kind, self.device, self.dtype, self._needs.fast, torch.get_num_threads()
        return knowledge_of(self.module).once(key, lambda: MeasuredCost(knee_of(self.device.type)))

    def tune_linear_layers(self, pairing: Pairing) -> None:
        if pairing.needs.fast:
            pairing.stack.enter_context(linear.attached(self.module))
            self._is_tuned = True

    def count_pass(self, is_cold: bool = False) -> None:
        """A cold pass takes time that its like will not take again."""
        self._passes += 1
        self._was_cold |= is_cold

    @contextmanager
    def running(self) -> Iterator[None]:
        tuned = linear.active(self._is_tuned, self._needs.measured)
        with tuned, masks_through_sdpa("sdpa"), cudnn.avoided(self.device):
            yield

    def run(self, drafts: dict[Id, Draft]) -> None:
        passes_before, self._was_cold = self._passes, False
        with self.running():
            began = time.perf_counter()
            behind = [id for id in drafts if id in self._waiting]
            self._waiting |= {id: self.read_apart(id, self._waiting[id]) for id in behind}
            start = time.perf_counter()
            backlog = self.backlog()
            if behind:
                self.known |= {id: {} for id in behind}
                self.catch_up({id: self._waiting.pop(id) for id in behind})
            self.look_at(drafts)
        end = time.perf_counter()
        self.prefill_seconds += (end if self._was_cold else start) - began
        if self.cost is not None and self._passes > passes_before and not self._was_cold:
            size = len(drafts) * (1 + backlog + max(map(len, drafts.values())))
            self.cost.observe(size, end - start)

    def look_at(self, drafts: dict[Id, Draft]) -> None:
        while asked := self._next_level(drafts):
            self.expand(asked)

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

    def _next_level(self, drafts: dict[Id, Draft]) -> Asked:
        asked: Asked = {}
        for id, draft in drafts.items():
            known = self.known[id]
            for path in dict.fromkeys(draft.paths()):
                if path not in known and not (self.stepwise and path and path[:-1] not in known):
                    asked.setdefault(id, []).append(path)
        return asked
