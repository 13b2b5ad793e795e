"""What a caller asks of a backend."""

from dataclasses import dataclass, field

from hf_hybrid_spec.policy.draft import Id
from hf_hybrid_spec.storage.state import StateDir
from hf_hybrid_spec.target.inputs import NO_EXTRA, ExtraInputs
from hf_hybrid_spec.target.prompts import Prompts


@dataclass(frozen=True)
class Needs:
    """How a model is to be used."""

    fast: bool = False  # whether our kernels may stand in for the model's layers
    measured: bool = True  # whether choices may depend on a clock
    is_target: bool = True  # False for a drafter, whose logits cannot affect the output
    batch: bool = False  # whether there may be several rows; `prompts` say that for themselves
    pads: bool = True  # whether prompts of different lengths may share a padded prefill
    shares_prefixes: bool = False  # whether rows that begin alike may run that part only once
    budget: int = 256  # the most new tokens of a row
    prompts: Prompts | None = None  # None: each row is only its tokens, and rows come and go
    extra: ExtraInputs = NO_EXTRA  # for such rows, the inputs beside their tokens
    reads_outputs: bool = False  # whether someone reads the model's outputs, and so its own cache
    trusts_custom_code: bool = False  # whether the user vouches for hooks and forward functions
    may_change: bool = False  # whether the user's code runs between passes, and may change it
    is_frugal: bool = False  # whether no more memory may be taken than plain decoding would
    salts: dict[Id, str] = field(default_factory=dict)  # as in `Job`, of the rows that have one
    state_dir: StateDir | None = None
