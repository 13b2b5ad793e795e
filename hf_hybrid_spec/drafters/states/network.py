"""What each kind of draft network supplies, whoever chooses the nodes that it looks at."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor

from hf_hybrid_spec.drafters.states.step import DraftStep, Level
from hf_hybrid_spec.policy.draft import Path
from hf_hybrid_spec.target.taps import HiddenStateTap

UNLIMITED = 2**31


class NetworkOutput(NamedTuple):
    logits: Tensor  # [places, vocabulary]
    outputs: Tensor | None = None  # [rows, nodes, ...]: what the nodes' children take in
    confidence: Tensor | None = None  # [places]: that the likeliest token will be accepted


class DraftNetwork:
    """A network beside a target, for one call. A node needs a later pass than its parent.

    Its methods must not wait for the device, or there can be no graph of them.
    """

    depth = UNLIMITED  # of its deepest draft
    is_blockwise = False
    reads_in_full = False  # whether a new state takes as much work as a node

    def __init__(self, module: Any, weight: Tensor, tap: HiddenStateTap) -> None:
        """`weight` is on the device, and of the dtype, that the module's inputs must have."""
        self.module, self.tap = module, tap
        self.device, self.dtype = weight.device, weight.dtype

    def read(self, step: DraftStep) -> None:
        """Put the step's new states into the cache."""
        raise NotImplementedError

    def root(self, step: DraftStep) -> NetworkOutput:
        """What follows each row's text, once that has been read."""
        raise NotImplementedError

    def extend(self, step: DraftStep, level: Level) -> NetworkOutput:
        """What follows these nodes."""
        raise NotImplementedError

    def likeness(self, path: Path) -> Hashable:
        """All that the scores after `path` depend on."""
        return path


class BlockNetwork(DraftNetwork):
    """Its layers run once a step, in `read`, and guess at every depth."""

    is_blockwise = True
    memory = 0  # how many of the drafted tokens before a place its scores depend on

    def root(self, step: DraftStep) -> NetworkOutput:
        no_path = step.tokens[:, None, :0]
        return self.extend(step, Level(no_path, step.ends * 0, no_path))

    def likeness(self, path: Path) -> Hashable:
        return len(path), path[max(len(path) - self.memory, 0) :]
