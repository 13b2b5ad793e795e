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
from hf_hybrid_spec.storage.state import COPY, Entry, StateDir, name_of

MIN_BYTES = 2**27  # of a model's matrices; a smaller one's pass is over before drafting can gain
# Making the copy takes as long as 8 to 18 plain steps, and it then saves a third of each step.
# A budget says little about when an answer will end, so some steps must already have been wasted.
MIN_STEPS, MIN_TOKENS_AHEAD = 48, 48
MIN_TOKENS_TO_FINISH = 16  # ahead, once it is begun: it is whole after half of them
ENOUGH_STEPS = 96  # as after many short calls, whatever lies ahead
_SHARE_OF_A_STEP = 1 / 8  # of its matrices, so that no token waits for the whole copy
HEADROOM = 2  # times its size must be free
NO_MEMORY = (
    "The model did not draft for itself, since too little memory is free for a 4-bit copy of it. "
    "Free about as much as its weights take."
)


class CopyKeeper:
    """One model's copy, which all generators and threads share."""

    def __init__(self) -> None:
        self.copy: quantized.QuantizedCopy | None = None
        self._begun: quantized.QuantizedCopy | None = None  # one that is not yet whole
        self.idle = 0  # how often a pass of it has been considered since the last one ran
        self.steps = 0.0  # in which the copy would have drafted, had it been there
        self._has_looked = False  # for a copy in a `state_dir`
        self._lock = threading.Lock()
        memory.holders.add(self)

    @property
    def nbytes(self) -> int:
        copy = self.copy or self._begun
        return 0 if copy is None else copy.nbytes

    def export(self) -> float:
        return self.steps

    def restore(self, exported: float) -> None:
        """Go on with an earlier process's count of steps, unless this one has begun its own."""
        if self.copy is None and not self.steps:
            self.steps = exported

    def shrink(self, nbytes: float) -> None:
        if nbytes < self.nbytes:
            self.forget()

    def forget(self) -> None:
        """Drop any copy, and the steps that count towards one."""
        self.copy, self._begun, self.steps = None, None, 0

    def check(self, decoder: FusedDecoder) -> None:
        """Drop a copy of other weights. Training between short calls then makes no new one."""
        if (copy := self.copy or self._begun) is not None and not copy.is_of(decoder):
            self.shrink(0)

    def would_repay(self, tokens_ahead: int, sparsity: Sparsity) -> bool:
        """Counts one more step that has gone without the copy.

        A mixture's step counts for less, since making the copy reads every expert.
        """
        self.steps += 1 / sparsity.reads(math.inf)
        needed = MIN_TOKENS_AHEAD if self._begun is None else MIN_TOKENS_TO_FINISH
        return self.steps >= (MIN_STEPS if tokens_ahead >= needed else ENOUGH_STEPS)

    def finds_stored(self, use: ModelUse) -> bool:
        """Whether a `state_dir` has the copy. It looks once, so one that is dropped stays so."""
        folder = use.needs.state_dir
        if folder is None or self._has_looked or use.is_training:
            return False
        self._has_looked = True
        return folder.has(_stored_name(use))

    def make(
        self, use: ModelUse, decoder: FusedDecoder, text: Sequence[int], at_once: bool
    ) -> list[str]:
        """Read the copy from a `state_dir`, or else make it: `at_once`, or a part at each call.

        Returns advice if there is no room.
        """
        folder = use.needs.state_dir
        if folder and (use.is_training or not use.checksum):
            folder = None
        with self._lock:
            if self.copy is not None:
                return []
            copy = self._begun  # another thread may drop it at any time
            is_new = copy is None
            if copy is None and (copy := _begin(use, folder, decoder, text)) is None:
                self.steps = 0
                return [NO_MEMORY]
            was_whole, self._begun = copy.is_whole, copy
            if at_once or not is_new:
                copy.round(decoder, math.inf if at_once else _SHARE_OF_A_STEP)
            if copy.is_whole:
                self.copy, self._begun, self.steps = copy, None, 0
                if folder and not was_whole:
                    name = _stored_name(use)
                    folder.later(name, partial(folder.write, name, Entry({"blocks": copy.blocks})))
            return []


def _begin(
    use: ModelUse, folder: StateDir | None, decoder: FusedDecoder, text: Sequence[int]
) -> quantized.QuantizedCopy | None:
    """The stored copy, or one that is yet to be rounded. None if there is no room."""
    free = memory.free_bytes(torch.device("cpu")) - memory.mapped_bytes()
    if free < HEADROOM * quantized.bytes_of_copy(decoder):
        return None
    try:
        stored = folder.read(_stored_name(use)) if folder else None
        blocks = stored.tensors["blocks"] if stored else None
        return quantized.QuantizedCopy(decoder, text, blocks, is_gradual=True)
    except (MemoryError, RuntimeError) as error:
        if not memory.is_out_of_memory(error):
            raise
        return None


def _stored_name(use: ModelUse) -> str:
    """The copy's layout depends on the processor's instructions."""
    return name_of(COPY, use.lasting_identity, native.host_cpu())
