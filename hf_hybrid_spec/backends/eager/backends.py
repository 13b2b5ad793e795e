"""The three backends that run the model's own forward."""

from functools import cached_property

from hf_hybrid_spec.backends import refusals
from hf_hybrid_spec.backends.contract import NO_ADVICE, Backend
from hf_hybrid_spec.backends.eager import linear
from hf_hybrid_spec.backends.eager.chain import ChainRunner
from hf_hybrid_spec.backends.eager.static import StaticRunner, padded_cost
from hf_hybrid_spec.backends.eager.tree import TreeRunner
from hf_hybrid_spec.backends.eager.trials import chain_trial, tree_trial
from hf_hybrid_spec.backends.obstacles import obstacle_to_trees
from hf_hybrid_spec.backends.use import ModelUse
from hf_hybrid_spec.backends.windows import layer_windows
from hf_hybrid_spec.policy.cost import Cost
from hf_hybrid_spec.target import compat

_ONLY_CHAINS = "Each draft was one chain, not a tree, and rows advanced together: {}."


class TreeBackend(Backend):
    """Trees, through our masks and our cache."""

    name = "trees"
    runs_models_forward = True

    def __init__(self, use: ModelUse, windows: list[int | None]) -> None:
        super().__init__(use)
        self._windows = windows

    @classmethod
    def accept(cls, use: ModelUse) -> Backend | str:
        if obstacle := obstacle_to_trees(use):
            return _ONLY_CHAINS.format(obstacle)
        windows = layer_windows(use.model)
        if windows is None or not use.passes_probe(tree_trial):
            cause = "this architecture or attention kernel takes no mask of ours"
            return _ONLY_CHAINS.format(cause)
        return cls(use, windows)

    def new_runner(self) -> TreeRunner:
        return TreeRunner(self.use.model, self._windows, self.use.needs.pads)

    @property
    def prefills_itself(self) -> bool:
        return self.use.is_text and not self.use.asks_for_chunks

    @property
    def padding(self) -> float:
        """Our linear layers skip the padding."""
        model = self.use.model
        is_tuned = self.use.is_batch and model.tuning is not None and linear.covers(model.module)
        return linear.PADDING if is_tuned else 1.0


class StaticBackend(TreeBackend):
    """Trees in compiled passes, for a call that plain decoding would compile."""

    name = "static"

    @classmethod
    def accept(cls, use: ModelUse) -> Backend | str:
        if use.compiler is None:
            return NO_ADVICE
        answer = super().accept(use)
        return answer if isinstance(answer, Backend) else NO_ADVICE  # the next one gives the reason

    def new_runner(self) -> StaticRunner:
        use = self.use
        if use.model.tap is not None:
            compat.require(compat.install_capturing_hooks)
        return StaticRunner(use.model, self._windows, use.needs.pads, use.compiler, use.stack)

    @cached_property
    def cost(self) -> Cost:
        return padded_cost(self.measured_cost(), self.use.model.device)


class ChainBackend(Backend):
    """Chains, on the model's own cache and masks. This is the last resort before plain decoding."""

    name = "chains"
    takes_trees = False
    runs_models_forward = True

    @classmethod
    def accept(cls, use: ModelUse) -> Backend | str:
        if use.compiler is not None and use.needs.is_target:
            raise refusals.no_compiled_chains(use.structure.code)
        return cls(use) if use.passes_probe(chain_trial) else NO_ADVICE

    def new_runner(self) -> ChainRunner:
        return ChainRunner(self.use.model)

    @property
    def prefills_itself(self) -> bool:
        return False

    @property
    def padding(self) -> float:
        return 1.0
