"""The fused decoder: trees of tokens in, float32 logits out."""

import ctypes
import threading
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from hf_hybrid_spec.backends.cpu import routes
from hf_hybrid_spec.backends.cpu.cache import SequenceKV
from hf_hybrid_spec.backends.cpu.feed import Feed, FeedTree, chunks
from hf_hybrid_spec.backends.cpu.kernels import native, structs
from hf_hybrid_spec.backends.cpu.program import AssembledProgram, assemble
from hf_hybrid_spec.backends.cpu.reference import float32_logits, reads_quantized_layers
from hf_hybrid_spec.backends.cpu.weights import Weights
from hf_hybrid_spec.backends.cpu.wide import run_routed
from hf_hybrid_spec.backends.modules import Unsupported
from hf_hybrid_spec.target.provenance import Provenance

PROBE_TOKENS = 6
MAX_ERROR = 2e-4  # of the largest logit; float32 rounding causes about a hundredth of it
# Transformers' own delta rule, on several tokens at once, can differ from its steps by more.
MAX_RECURRENT_ERROR = 2e-3


class _Workspace(threading.local):
    memory: Tensor | None = None

    def address(self, floats: int) -> int:
        if self.memory is None or len(self.memory) < floats:
            self.memory = native.floats(floats)
        return self.memory.data_ptr()


class FusedDecoder:
    """Runs a model's weights, as they were when `of` read them. Threads may share one."""

    def __init__(self, weights: Weights, library: ctypes.CDLL) -> None:
        self.weights = weights
        self.library = library
        self.picks_routes = False  # whether wide matmuls may leave our kernel, if that is faster
        self._workspace = _Workspace()
        self._programs: dict[tuple[Hashable, ...], AssembledProgram] = {}  # by what they tap

    @classmethod
    def of(cls, model: nn.Module, code: Provenance | None = None) -> "FusedDecoder | str":
        """A decoder for the model as it is now, or the reason why there is none."""
        try:
            weights = Weights(model, code)
        except Unsupported as reason:
            return str(reason)
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
            return f"the model has an unknown structure ({error!r})"
        if weights.dtype not in native.DTYPES:
            return f"there are no kernels for {weights.dtype}"
        library = native.library(weights.dtype)
        return "the compiled kernels are unavailable" if library is None else cls(weights, library)

    def matches(self, model: nn.Module) -> bool:
        """Whether the logits of a few tokens are those of the model's own forward in float32."""
        vocab_size = self.weights.input_vocab_size
        # Special tokens sit at the two ends of a vocabulary.
        tokens = [vocab_size * (i + 1) // (PROBE_TOKENS + 2) for i in range(PROBE_TOKENS)]
        quantized = self.weights.quantized_layers
        try:
            with torch.autocast("cpu", enabled=False):
                if not reads_quantized_layers(quantized, self.weights.dtype):
                    return False
                expected = float32_logits(model, self.weights.dtype, tokens, quantized)
        except Exception:  # a forward that needs more than token ids is not the one fused here
            return False
        logits, _ = self.forward([Feed(self.new_cache(), tokens, range(-1, len(tokens) - 1), 0)])
        if logits.shape != expected.shape:
            return False
        recurs = any(shape.state for shape in self.weights.layout.parts)
        allowed = (MAX_RECURRENT_ERROR if recurs else MAX_ERROR) * expected.abs().max()
        return bool((logits - expected).abs().max() <= allowed)

    def new_cache(self, keeps_all: bool = False) -> SequenceKV:
        return SequenceKV(self.weights.layout, self.library, keeps_all)

    def forward(
        self, feeds: Sequence[Feed], hidden_layers: tuple[Hashable, ...] = ()
    ) -> tuple[Tensor, Tensor | None]:
        """Runs one pass, and returns its logits [wanted nodes, vocab] and hidden states.

        The states that `hidden_layers` names lie side by side, in a row for every node.

        State 0 is the first layer's input, and state i the output of the i-th layer, before any
        final norm; target/taps.py names others. The nodes wait in each cache until its `keep`.
        """
        weights = self.weights
        if hidden_layers not in self._programs:
            ops = weights.ops(hidden_layers)
            self._programs[hidden_layers] = assemble(ops, weights.dtype.itemsize)
        logits, hidden = self.run(self._programs[hidden_layers], feeds)
        return logits, hidden if hidden_layers else None

    def run(self, program: AssembledProgram, feeds: Sequence[Feed]) -> tuple[Tensor, Tensor]:
        """Runs any program of this model's shape, and returns its logits and what it taps."""
        weights = self.weights
        if any(feed.cache.layout is not weights.layout for feed in feeds):
            raise ValueError("each feed's cache must come from this decoder's new_cache()")
        if len({id(feed.cache) for feed in feeds}) < len(feeds):
            raise ValueError("each feed must have a cache of its own")
        trees = [FeedTree(feed, weights.input_vocab_size, weights.family.aliases) for feed in feeds]
        logits = native.floats(sum(tree.size - tree.skip for tree in trees), weights.vocab_size)
        nodes = sum(tree.size - tree.done for tree in trees)
        hidden = native.floats(nodes, program.tap_floats).zero_()  # some taps skip some nodes
        done = answered = 0
        for chunk in chunks([(tree, tree.done, tree.size) for tree in trees]):
            call, _arrays = self._describe(chunk, program, logits[answered:], hidden[done:])
            if self.picks_routes and call.all.tokens >= routes.MIN_TOKENS:
                with torch.autocast("cpu", enabled=False):
                    run_routed(self.library, call, program, weights.dtype)
            else:
                self.library.forward(ctypes.byref(call))
            done += call.all.tokens
            answered += call.wanted.tokens
        for feed, tree in zip(feeds, trees, strict=True):
            feed.cache.hold(tree.parents)
        weights.family.finish(logits)
        return logits, hidden

    def _describe(
        self,
        chunk: list[tuple[FeedTree, int, int]],
        program: AssembledProgram,
        logits: Tensor,
        hidden: Tensor,
    ) -> tuple[structs.Pass, object]:
        """The argument of one native call, and the arrays that must be kept alive for it."""
        whole, tails = [], []  # segments: of all nodes, and of those whose logits are wanted
        positions: list[int] = []
        last_positions: list[int] = []
        wanted = 0
        for tree, first, stop in chunk:
            tail = min(max(first, tree.skip), stop)
            whole.append(tree.segment(first, stop, len(positions)))
            tails.append(tree.segment(tail, stop, wanted))
            positions += tree.positions[first:stop]
            last_positions += [tree.last_position] * (stop - first)
            wanted += stop - tail
        segments = np.array([whole, tails], np.int64)
        angles = self._angles(positions, last_positions)
        call = structs.Pass(
            openmp=ctypes.cast(native.openmp() or 0, ctypes.c_void_p),
            program=ctypes.addressof(program),
            stop=program.count,
            all=structs.Batch(segments[0].ctypes.data, len(chunk), len(positions)),
            wanted=structs.Batch(segments[1].ctypes.data, len(chunk), wanted),
            angles=angles.data_ptr(),
            angle_floats=angles.shape[1],
            threads=torch.get_num_threads(),
            logits=logits.data_ptr(),
            hidden=hidden.data_ptr(),
        )
        call.workspace = self._workspace.address(self.library.workspace_floats(ctypes.byref(call)))
        self.weights.check_in_place()
        return call, (segments, angles)

    def _angles(self, positions: list[int], last_positions: list[int]) -> Tensor:
        """The rotary angles of each token: [tokens, all the tables side by side]."""
        column = torch.tensor(positions, dtype=torch.float32, device="cpu")[:, None]
        tables = [table.angles(column, last_positions) for table in self.weights.rotaries]
        return tables[0] if len(tables) == 1 else torch.cat([column[:, :0], *tables], 1)
