"""What each way to run a model supplies: a `Backend`, and the `Runner` that this makes.

Prefix reuse, length limits, batches and the server are written against these alone.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from hf_hybrid_spec.backends.use import ModelUse
from hf_hybrid_spec.engine.runner import Forward, Verifier
from hf_hybrid_spec.policy.cost import Cost, CostByContext, knee_of
from hf_hybrid_spec.policy.draft import Draft, Id
from hf_hybrid_spec.prefixes.cache import Found
from hf_hybrid_spec.target.knowledge import Knowledge
from hf_hybrid_spec.target.kv import KV
from hf_hybrid_spec.target.model import Prefilled

# The tokens of a long prompt that one step reads while other rows wait: on a CPU, and elsewhere.
CPU_CHUNK_TOKENS, DEVICE_CHUNK_TOKENS = 256, 2048
NO_ADVICE = ""  # how a backend declines where the user has nothing to learn from it


class HandBack(Protocol):
    """Leaves a call's Transformers cache as plain decoding would have."""

    def set_aside(self, id: Id) -> None:
        """Keep what the cache will need of a row that the runner is about to release."""

    def finish(self, fed: list[list[int]], wanted: list[list[int]]) -> None:
        """After its prompt, each row has run `fed` and is to hold `wanted`. No pass follows."""


class Unrolling(NamedTuple):
    """Passes that each take the token which the one before has chosen, with no read between."""

    passes: int
    settings: np.ndarray  # integers [rows, any number] for `choose`
    # From a pass's logits [rows, vocab], its number and the settings: the rows' tokens, and more.
    choose: Callable[[Tensor, int, Tensor], tuple[Tensor, Any]]
    outputs: Callable[[list[Any]], list[Tensor]]  # from the second part of each choice
    key: Hashable  # all that those two depend on, beside their arguments


class Runner(Verifier, Protocol):
    """Holds the rows' keys and values, and runs passes on them.

    If the model has a `tap`, each `Forward` also has the hidden states that this names.
    """

    # Whether the rows share one padded cache. They then keep equally many tokens, and join only
    # when none is left.
    lockstep: bool = False

    def prefill(self, prompts: dict[Id, list[int]], past: dict[Id, Any] | None = None) -> Forward:
        """Add rows, or go on with the prompts of rows that it has.

        `past` holds, for some new rows, the `Prefix` of their first tokens. This is needed only
        where the backend's `prefills_itself` can be true.
        """

    def snapshot(self, id: Id) -> Any:
        """A row's `Prefix`, for the prefix cache. Rows in lockstep are not asked for one."""

    @contextmanager
    def aside(self, id: Id) -> Iterator["Runner"]:
        """The runner in which a long prompt grows between this one's passes.

        When the block ends, the row is this runner's.
        """
        yield self

    def adopt(self, prefilled: Prefilled) -> None:
        """Take over the rows that the model's own forward has prefilled.

        This is needed only where the backend's `prefills_itself` can be false.
        """
        raise NotImplementedError("This runner cannot take rows from a Transformers cache.")

    def unroll(self, texts: dict[Id, list[int]], plan: Unrolling) -> tuple[list[Tensor], bool]:
        """Add tokens to the rows' texts, and go on from there with tokens that are then forgotten.

        Returns the plan's outputs, which may have more rows, and whether the run was cold. This is
        needed only where the backend `unrolls`.
        """
        raise TypeError("This runner cannot choose tokens between its passes.")

    def hand_back(self, given: Prefilled) -> HandBack:
        """Straight after the prefill, promise its rows to the call's cache.

        This is needed only for a use that `wants_cache`, or whose model `may_change`.
        """
        raise NotImplementedError("This runner cannot fill a Transformers cache.")


class SmallCopy(Protocol):
    """A copy of the model in fewer bits, which drafts on top of the runner's own cache."""

    is_worthwhile: bool  # whether the model is so large that a pass of the copy saves time
    cost: Cost | None  # None: it counts as free
    advice: list[str]  # why it could not be made

    @property
    def is_made(self) -> bool: ...

    def make_if_due(self, text: list[int], tokens_ahead: int, at_once: bool) -> None:
        """Count a step that went without it. `text` shows which of the weights matter most."""

    def times(self, target: Cost, tokens: np.ndarray) -> np.ndarray:
        """The times of passes over these numbers of nodes, in the units of the `target`'s cost."""

    def run(self, trees: dict[Id, tuple[Draft, int]]) -> Tensor | None:
        """The logits of each tree's nodes from the given one on, or None if the copy has gone.

        The nodes before that one are those of the row's last such pass.
        """


class Lasting(Protocol):
    """Something learned about a model, which a `state_dir` keeps for later processes."""

    def export(self) -> Any:
        """It as plain data."""

    def restore(self, exported: Any) -> None: ...


class Backend:
    """One way to run a model, for one use of it.

    A subclass needs a `name`, `accept` and `new_runner`. What should outlive the use, such as
    recorded graphs or a pool of memory, it keeps in `use.knowledge`.
    """

    name: ClassVar[str]  # as in `last_stats.runner`
    takes_trees: ClassVar[bool] = True  # otherwise each draft is one chain
    # Whether its keys and values are those of the model's own forward, as tensors. Prefixes then
    # go both ways between its runner and the model's own prefill.
    runs_models_forward: ClassVar[bool] = False
    is_frugal: ClassVar[bool] = True  # whether a row takes no more memory than in plain decoding

    def __init__(self, use: ModelUse) -> None:
        self.use = use

    @classmethod
    def accept(cls, use: ModelUse) -> "Backend | str":
        """The backend for this use, or else a sentence that tells the user why not.

        It raises a `Refusal` if no other backend should be tried.
        """
        raise NotImplementedError

    @classmethod
    def let_go(cls, knowledge: Knowledge) -> None:
        """Free the memory that it keeps for a model between uses."""

    def new_runner(self) -> Runner:
        """A runner without rows. Any earlier one is not used again."""
        raise NotImplementedError

    @property
    def prefills_itself(self) -> bool:
        """Whether the runner prefills the prompts, and does not adopt the model's own prefill."""
        return self.use.is_text

    @property
    def unrolls(self) -> bool:
        """Whether its runner can `unroll`."""
        return False

    @property
    def runs_aside(self) -> bool:
        """Whether a pass may take only some of the rows, and leaves the host free meanwhile."""
        return False

    @property
    def prefix_pool(self) -> Hashable:
        """Names the memory that its prefixes point into. None if they hold their own tensors."""
        return None

    @property
    def reach(self) -> float:
        """The length from which a prompt's prefix can only be resumed at a checkpoint."""
        return self.use.reach

    def in_tensors(self, found: Found) -> Found | None:
        """A kept prefix in the form that the model's own prefill takes, if it can have that."""
        return found if isinstance(found.prefix, KV) else None

    def bytes_needed(self, prompts: dict[Id, list[int]]) -> int:
        """A generous guess at the free memory that these new rows need."""
        return self.use.model.bytes_needed(prompts, self.use.needs.budget)

    @property
    def is_full_precision(self) -> bool:
        """Whether the runner computes in at least float32."""
        return self.use.model.is_full_precision

    @property
    def chunk_tokens(self) -> int:
        return CPU_CHUNK_TOKENS if self.use.model.device.type == "cpu" else DEVICE_CHUNK_TOKENS

    @cached_property
    def cost(self) -> Cost:
        """The time of a pass by its tokens, as the scheduler is to see it."""
        return self.measured_cost()

    @property
    def padding(self) -> float:
        """What it costs to pad a row's draft by one slot, as a share of a token."""
        return 0.0

    def measured_cost(self) -> CostByContext:
        return self.cost_curves(self.name, knee_of(self.use.model.device.type))

    def cost_curves(self, subject: str, knee: float) -> CostByContext:
        """What the model's passes of one kind have taken, in this call and earlier ones.

        Until some are measured, a pass of `knee` tokens is taken to be bound by arithmetic.
        """
        use, model = self.use, self.use.model
        name = repr((subject, use.needs.fast, model.device, model.dtype, torch.get_num_threads()))
        curves: dict[Any, Any] = use.knowledge.once((Cost, name), dict)
        # A layer has about 12 * width ** 2 weights, and attention 2 * width products for a token.
        return CostByContext(curves, knee, 6 * model.width, use.sparsity, name)

    def lasting(self) -> dict[str, Lasting]:
        """What it learns, by names that mean the same in every process."""
        cost = self.measured_cost()
        return {cost.name: cost}

    def small_copy(self) -> SmallCopy | str:
        """The copy that the source "self" drafts with, or why there is none."""
        return "it needs the fused CPU decoder"

    def precision_notice(self) -> str | None:
        """What to tell the user, if the output can differ from plain decoding's."""
        if self.use.model.is_full_precision:
            return None
        return (
            "this model computes in reduced precision, so where two tokens are almost equally "
            "likely, its text can differ from plain decoding's, as it can in a batch."
        )
