"""What is known about a loaded model. It outlives calls and generators, but not the model."""

import threading
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch

from hf_hybrid_spec.kernels import linear
from hf_hybrid_spec.models.causal_lm import CausalLM
from hf_hybrid_spec.models.fingerprint import structure_of
from hf_hybrid_spec.models.hidden_states import HiddenStateTap
from hf_hybrid_spec.models.hooks import HookWatch
from hf_hybrid_spec.models.probe import Trial, chain_trial, probe, tree_trial
from hf_hybrid_spec.models.tree_runner import layer_windows
from hf_hybrid_spec.policy.scheduling.cost import MeasuredCost

TREE, CHAIN, NOTHING = "tree", "chain", "nothing"
CPU_KNEE, ACCELERATOR_KNEE = 14, 200  # first guesses at where compute overtakes memory traffic
_MAX_VERDICTS = 64  # for a model that goes to and fro between adapters, or training and eval


def first_guess(device: torch.device) -> MeasuredCost:
    return MeasuredCost(CPU_KNEE if device.type == "cpu" else ACCELERATOR_KNEE)


@dataclass
class _Verdict:
    passed: bool | None = None  # None: not yet tried, or the trial raised
    uses: int = 0


@dataclass
class _Profile:
    verdicts: dict[Hashable, _Verdict] = field(default_factory=dict)
    costs: dict[Hashable, MeasuredCost] = field(default_factory=dict)
    lock: threading.RLock = field(default_factory=threading.RLock)


_profiles: WeakKeyDictionary[Any, _Profile] = WeakKeyDictionary()


@dataclass(frozen=True)
class Usage:
    """How a call means to use a model."""

    fast: bool = False  # whether our CPU code may run
    measured: bool = True  # whether choices may depend on a clock
    batch: bool = False  # whether there are several rows, or padding
    has_holes: bool = False  # whether padding stands between a row's tokens
    has_readers: bool = False  # see HookWatch
    tap: HiddenStateTap | None = None


class ProfiledModel(CausalLM):
    """A model for one call, until `stack` closes. It is probed again whenever it changes."""

    def __init__(self, module: Any, usage: Usage, stack: ExitStack) -> None:
        super().__init__(module, usage.fast, usage.measured, usage.tap)
        self._usage, self._profile = usage, _profiles.setdefault(module, _Profile())
        self.watch = HookWatch(module, stack, usage.has_readers)
        self.structure = structure_of(module, self.watch.keys)
        if self.fast:
            stack.enter_context(linear.attached(module))

    @cached_property
    def windows(self) -> list[int | None] | None:
        """Each layer's sliding window, if the model can take trees in this call."""
        windows, usage = layer_windows(self), self._usage
        # The runner of trees drops the padding, which a window and some models' positions count.
        if windows is None or (usage.has_holes and any(windows)):
            return None
        if usage.batch and self.numbers_by_column:
            return None
        return windows if self.passes_probe(tree_trial) else None

    @cached_property
    def verify_mode(self) -> str:
        if self.windows is not None:
            return TREE
        return CHAIN if self.passes_probe(chain_trial) else NOTHING

    @property
    def trees(self) -> bool:
        return self.verify_mode == TREE

    @property
    def cost(self) -> MeasuredCost:
        key = self.device, self.dtype, self.fast, torch.get_num_threads()
        return self._profile.costs.setdefault(key, first_guess(self.device))

    @property
    def padding(self) -> float:
        """What a slot of padding costs, over a token."""
        packs = self._usage.batch and self.fast and self.trees and linear.covers(self.module)
        return linear.PADDING if packs else 1.0

    def passes_probe(self, trial: Trial) -> bool:
        """A trial that raised is run again on the 2nd, 4th, 8th... call, as its cause may pass."""
        batch, verdicts = self._usage.batch, self._profile.verdicts
        key = trial, batch, self.structure.key, self.device, self.dtype
        with self._profile.lock:
            verdict = verdicts[key] = verdicts.pop(key, _Verdict())
            if len(verdicts) > _MAX_VERDICTS:
                del verdicts[next(iter(verdicts))]
            if verdict.passed is None and (verdict.uses + 1).bit_count() == 1:
                verdict.passed = probe(
                    CausalLM(self.module, self.fast, self.measured), trial, batch
                )
            verdict.uses += 1
            return bool(verdict.passed)
