"""When a model's 4-bit copy is made, and when it is dropped."""

import math
import threading
from collections.abc import Sequence
from functools import partial

import torch

from hf_hybrid_spec.backends.cpu import quantized
from hf_hybrid_spec.backends.cpu.decoder import FusedDecoder
from hf_hybrid_spec.backends.cpu.kernels import native
from hf_hybrid_spec.backends.use import ModelUse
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
        copy = self.copy
        return 0 if copy is None else copy.nbytes

    def export(self) -> float:
        return self.steps

    def restore(self, exported: float) -> None:
        """Go on with an earlier process's count of steps, unless this one has begun its own."""
        if self.copy is None and not self.steps:
            self.steps = exported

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

    def finds_stored(self, use: ModelUse) -> bool:
        """Whether a `state_dir` has the copy. It looks once, so one that is dropped stays so."""
        folder = use.needs.state_dir
        if folder is None or self._has_looked:
            return False
        self._has_looked = True
        return folder.has(_stored_name(use))

    def make(self, use: ModelUse, decoder: FusedDecoder, text: Sequence[int]) -> list[str]:
        """Make the copy, or read it from a `state_dir`. Returns advice if there is no room."""
        folder = use.needs.state_dir if use.needs.state_dir and use.checksum else None
        with self._lock:
            self.steps = 0
            if self.copy is not None:
                return []
            free = memory.free_bytes(torch.device("cpu")) - memory.mapped_bytes()
            if free < HEADROOM * quantized.bytes_of_copy(decoder):
                return [NO_MEMORY]
            try:
                stored = folder.read(_stored_name(use)) if folder else None
                blocks = stored.tensors["blocks"] if stored else None
                copy = self.copy = quantized.QuantizedCopy(decoder, text, blocks)
            except (MemoryError, RuntimeError) as error:
                if not memory.is_out_of_memory(error):
                    raise
                return [NO_MEMORY]
            if folder and stored is None:
                name = _stored_name(use)
                folder.later(name, partial(folder.write, name, Entry({"blocks": copy.blocks})))
            return []


def _stored_name(use: ModelUse) -> str:
    """The copy's layout depends on the processor's instructions."""
    return name_of(COPY, use.lasting_identity, native.host_cpu())
