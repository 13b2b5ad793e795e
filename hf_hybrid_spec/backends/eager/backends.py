"""The two backends that run the model's own forward."""

from hf_hybrid_spec.backends import refusals
from hf_hybrid_spec.backends.contract import NO_ADVICE, Backend
from hf_hybrid_spec.backends.eager import linear
from hf_hybrid_spec.backends.eager.chain import ChainRunner
from hf_hybrid_spec.backends.eager.tree import TreeRunner
from hf_hybrid_spec.backends.eager.trials import chain_trial, tree_trial
from hf_hybrid_spec.backends.obstacles import obstacle_to_trees
from hf_hybrid_spec.backends.use import ModelUse
from hf_hybrid_spec.backends.windows import layer_windows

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
        if use.model.device.type != "cpu":  # on a CPU, compiling gains less than trees do
            refusals.check_not_compiled(use)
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


class ChainBackend(Backend):
    """Chains, on the model's own cache and masks. This is the last resort before plain decoding."""

    name = "chains"
    takes_trees = False
    runs_models_forward = True

    @classmethod
    def accept(cls, use: ModelUse) -> Backend | str:
        refusals.check_not_compiled(use)
        return cls(use) if use.passes_probe(chain_trial) else NO_ADVICE

    def new_runner(self) -> ChainRunner:
        return ChainRunner(self.use.model)

    @property
    def prefills_itself(self) -> bool:
        return False

    @property
    def padding(self) -> float:
        return 1.0
