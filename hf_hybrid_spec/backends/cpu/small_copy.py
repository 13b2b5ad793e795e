"""One call's use of a model's 4-bit copy."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from torch import Tensor

from hf_hybrid_spec.backends.cpu import copy_keeper, quantized
from hf_hybrid_spec.backends.cpu.copy_keeper import CopyKeeper
from hf_hybrid_spec.backends.cpu.decoder import FusedDecoder
from hf_hybrid_spec.backends.cpu.program import AssembledProgram
from hf_hybrid_spec.backends.cpu.runner import FusedRunner
from hf_hybrid_spec.backends.use import ModelUse
from hf_hybrid_spec.policy.cost import Cost
from hf_hybrid_spec.policy.draft import Draft, Id

OVERHEAD = 0.06  # of a pass of the target, which that of the copy takes beside reading its weights
MAX_IDLE = 64  # steps after which its measured time is doubted, as the machine may have been busy


class FusedCopy:
    """A `SmallCopy`. Its nodes wait in the spare slots of the runner's caches."""

    def __init__(
        self, use: ModelUse, decoder: FusedDecoder, cost: Cost, runner: Callable[[], FusedRunner]
    ) -> None:
        """`runner` gives the call's runner, which is replaced if a prefill runs out of memory."""
        self._use, self._decoder, self._runner = use, decoder, runner
        self._original_bytes = quantized.bytes_of_original(decoder)
        self.is_worthwhile = self._original_bytes >= copy_keeper.MIN_BYTES
        self.cost = cost if use.needs.measured else None
        self.advice: list[str] = []
        self._program: tuple[int, AssembledProgram] | None = None  # with the number of its copy

    @property
    def is_made(self) -> bool:
        return self._keeper.copy is not None

    def make_if_due(self, text: list[int], tokens_ahead: int, at_once: bool) -> None:
        keeper, use = self._keeper, self._use
        if at_once or keeper.finds_stored(use) or keeper.would_repay(tokens_ahead, use.sparsity):
            self.advice = keeper.make(use, self._decoder, text, at_once)

    def times(self, target: Cost, tokens: np.ndarray) -> np.ndarray:
        self._keeper.idle += 1  # the scheduler asks once in each step
        if self.cost is not None and self.cost.passes and self._keeper.idle < MAX_IDLE:
            return self.cost.of(tokens)
        return self._share_of_target * target.of(tokens)

    def run(self, trees: dict[Id, tuple[Draft, int]]) -> Tensor | None:
        # Another thread may take the copy away at any time. This reference lasts for the pass.
        copy = self._keeper.copy
        if copy is None:
            return None
        if self._program is None or self._program[0] != copy.number:
            self._program = copy.number, copy.program(self._decoder)
        feeds = [self._runner().feed(id, tree, done, done) for id, (tree, done) in trees.items()]
        logits, _ = self._decoder.run(self._program[1], feeds)
        self._keeper.idle = 0
        return logits

    @cached_property
    def _keeper(self) -> CopyKeeper:
        keeper = self._use.knowledge.once(CopyKeeper, CopyKeeper)
        keeper.check(self._decoder)
        return keeper

    @cached_property
    def _share_of_target(self) -> float:
        """A guess at the time of its pass over the target's, from the bytes that each reads."""
        return quantized.bytes_of_copy(self._decoder) / self._original_bytes + OVERHEAD
