"""What is known about a loaded model. It outlives calls and generators, but not the model."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hf_hybrid_spec.engine.runner import Runner
from hf_hybrid_spec.kernels import linear as fast_linear
from hf_hybrid_spec.models.causal_lm import CausalLM, Prefilled
from hf_hybrid_spec.models.chain_runner import ChainRunner
from hf_hybrid_spec.models.probe import TREE, probe
from hf_hybrid_spec.models.tree_runner import TreeRunner, layer_windows
from hf_hybrid_spec.policy.scheduling.cost import MeasuredCost

CPU_KNEE, ACCELERATOR_KNEE = 14, 200  # first guesses at where compute overtakes memory traffic


def first_guess(device: torch.device) -> MeasuredCost:
    return MeasuredCost(CPU_KNEE if device.type == "cpu" else ACCELERATOR_KNEE)


@dataclass
class _Profile:
    ability: str | None = None
    costs: dict[Any, MeasuredCost] = field(default_factory=dict)
    lock: threading.RLock = field(default_factory=threading.RLock)


_profiles: WeakKeyDictionary[Any, dict[Any, _Profile]] = WeakKeyDictionary()


class ProfiledModel(CausalLM):
    """A model that is probed on first use, and again if its device, dtype or attention changes."""

    @cached_property
    def _profile(self) -> _Profile:
        state = (self.device, self.dtype, self.config._attn_implementation, self.module.training)
        return _profiles.setdefault(self.module, {}).setdefault(state, _Profile())

    @property
    def ability(self) -> str:
        profile = self._profile
        with profile.lock:
            if profile.ability is None:
                profile.ability = probe(CausalLM(self.module, self.fast, self.measured))
            return profile.ability

    @property
    def trees(self) -> bool:
        return self.ability == TREE

    @property
    def cost(self) -> MeasuredCost:
        key = self.fast, torch.get_num_threads()
        return self._profile.costs.setdefault(key, first_guess(self.device))

    @cached_property
    def padding(self) -> float:
        """What a slot of padding costs, over a token. Ask while the model is in use."""
        packs = self.fast and self.trees and fast_linear.covers(self.module)
        return fast_linear.PADDING if packs else 1.0

    def runner(self, prefilled: Prefilled) -> Runner:
        windows = layer_windows(self) if self.trees else None
        if windows is None:
            return ChainRunner(self, prefilled)
        return TreeRunner(self, prefilled, windows)

    def start(self, ids: Tensor, mask: Tensor) -> Runner:
        return self.runner(self.prefill(ids, mask))


@contextmanager
def in_use(models: Iterable[Any]) -> Iterator[None]:
    with torch.no_grad(), ExitStack() as stack:
        for model in models:
            if model.fast:
                stack.enter_context(fast_linear.attached(model.module))
        yield
