"""Drafting with an EAGLE-3 head: one layer that continues the target's hidden states."""

from torch import Tensor

from hf_hybrid_spec.drafters.eagle3.head import Eagle3Head
from hf_hybrid_spec.drafters.eagle3.matching import beside, embed, logits_for, tap_for
from hf_hybrid_spec.drafters.states.network import DraftNetwork, NetworkOutput
from hf_hybrid_spec.drafters.states.step import CacheView, DraftStep, Level
from hf_hybrid_spec.target.model import CausalLM


class HeadNetwork(DraftNetwork):
    """A cache slot pairs a state with the token after it, and predicts the token after that.

    A node's state is its parent's output. With a single layer, the target's states need only keys
    and values, so reading them is nearly free. A slot's number is its position.
    """

    module: Eagle3Head
    _roots: tuple[Tensor, Tensor, Tensor]  # their states, embeddings and positions

    def __init__(self, head: Eagle3Head, target: CausalLM) -> None:
        head = beside(head, target)
        super().__init__(head, head.fc.weight, tap_for(head.config, target.module))
        self._target = target

    def read(self, step: DraftStep) -> None:
        states = self.module.project(step.states)
        embedded = embed(self.module, self._target, step.tokens)
        for index, tensor in enumerate(self.module.keys_and_values(states, embedded, step.slots)):
            step.write(index, tensor, step.slots)
        self._roots = states[:, -1:], embedded[:, -1:], step.slots[:, -1:]

    def root(self, step: DraftStep) -> NetworkOutput:
        mask = step.causal_mask(step.slots[:, -1:], self.module.config.window)
        outputs = self.module(*self._roots, *step.read(0, mask), mask.values)
        return NetworkOutput(logits_for(self.module, self._target, outputs[:, 0]), outputs)

    def extend(self, step: DraftStep, level: Level) -> NetworkOutput:
        head = self.module
        assert level.inputs is not None
        embedded = embed(head, self._target, level.tokens)
        inputs = level.inputs, embedded, step.ends - 1 + level.depths
        mask = step.level_mask(level, head.config.window)
        slots = step.spare_slots(level.first, embedded.shape[1])
        cache = CacheView(step, slots, {0: mask}, is_kept=False)
        outputs = head(*inputs, *cache.update(*head.keys_and_values(*inputs), 0), mask.values)
        return NetworkOutput(logits_for(head, self._target, level.pick(outputs)), outputs)
