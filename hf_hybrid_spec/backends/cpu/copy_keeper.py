"""When a model's 4-bit copy is made, and when it is dropped."""

import math
import threading
from collections.abc import Sequence
from functools import partial

import torch

from hf_hybrid_spec.backends.cpu import quantized
from hf_hybrid_spec.backends.cpu.decoder import FusedDecoder
from hf_hybrid_spec.backends.plan import Plan
from hf_hybrid_spec.machine import memory
from hf_hybrid_spec.policy.cost import Sparsity
from hf_hybrid_spec.storage.state import COPY, Entry, name_of

MIN_BYTES = 2**27  # of a model's matrices; a smaller one's pass is over before drafting can gain
# Making the copy takes about as long as 8 plain steps, and it then saves a third of each step.
# A budget says little about when an answer will end, so some steps must already have been wasted.
MIN_STEPS, MIN_TOKENS_AHEAD = 48, 48
ENOUGH_STEPS = 96  # as after many short calls, whatever lies ahead
HEADROOM = 2  # times its size must be free
NO_MEMORY = (
    "The model did not draft for itself, since too little memory is free for a 4-bit copy of it. "
    "Free about as much as its weights take."
)


class CopyKeeper:
    """One model's copy, which all generators and threads share."""

    def __init__(self) -> None:
        self.copy: quantized.QuantizedCopy | None = None
        self.idle = 0  # how often a pass of it has been considered since the last one ran
        self.steps = 0.0  # in which the copy would have drafted, had it been there
        self._has_looked = False  # for a copy in a `state_dir`
        self._lock = threading.Lock()
        memory.holders.add(self)

    @property
    def nbytes(self) -> int:
        return copy.nbytes if (copy := self.copy) else 0

    def shrink(self, nbytes: float) -> None:
        if nbytes < self.nbytes:
            self.copy, self.steps = None, 0

    def check(self, decoder: FusedDecoder) -> None:
        """Drop a copy of other weights. Training between short calls then makes no new one."""
        if (copy := self.copy) is not None and not copy.is_of(decoder):
            self.shrink(0)

    def would_repay(self, tokens_ahead: int, sparsity: Sparsity) -> bool:
        """Counts one more step that has gone without the copy.

        A mixture's step counts for less, since making the copy reads every expert.
        """
        self.steps += 1 / sparsity.reads(math.inf)
        return self.steps >= (MIN_STEPS if tokens_ahead >= MIN_TOKENS_AHEAD else ENOUGH_STEPS)

    def finds_stored(self, plan: Plan) -> bool:
        """Whether a `state_dir` has the copy. It looks once, so one that is dropped stays so."""
        if (folder := plan.needs.state_dir) is None or self._has_looked:
            return False
        self._has_looked = True
        return folder.has(name_of(COPY, plan.lasting_identity))

    def make(self, plan: Plan, text: Sequence[int]) -> list[str]:
        """Returns advice, if there is no room for it."""
        decoder, folder = plan.decoder, plan.needs.state_dir
        assert decoder is not None
        name = name_of(COPY, plan.lasting_identity) if folder and plan.checksum else None
        with self._lock:
            self.steps, needed = 0, HEADROOM * quantized.bytes_of_copy(decoder)
            if self.copy is not None:
                return []
            if memory.free_bytes(torch.device("cpu")) - memory.mapped_bytes() < needed:
                return [NO_MEMORY]
            try:
                stored = folder.read(name) if folder and name else None
                blocks = stored.tensors["blocks"] if stored else None
                self.copy = copy = quantized.QuantizedCopy(decoder, text, blocks)
            except (MemoryError, RuntimeError) as error:
                if not memory.is_out_of_memory(error):
                    raise
                return [NO_MEMORY]
            if folder and name and stored is None:
                folder.later(name, partial(folder.write, name, Entry({"blocks": copy.blocks})))
            return []
