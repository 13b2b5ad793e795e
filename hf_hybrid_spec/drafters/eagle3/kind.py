"""EAGLE-3 and P-EAGLE heads as kinds of drafter."""

from typing import Any

from hf_hybrid_spec.drafters.eagle3 import parallel
from hf_hybrid_spec.drafters.eagle3.checkpoint import is_head
from hf_hybrid_spec.drafters.eagle3.drafter import HeadNetwork
from hf_hybrid_spec.drafters.eagle3.head import Eagle3Head
from hf_hybrid_spec.drafters.eagle3.matching import check_head
from hf_hybrid_spec.drafters.eagle3.parallel_drafter import ParallelNetwork
from hf_hybrid_spec.drafters.kind import DrafterKind
from hf_hybrid_spec.drafters.layouts import SPECULATOR_TYPE
from hf_hybrid_spec.drafters.states.opening import drafter_for
from hf_hybrid_spec.target.loading import loading, stored_config


def _load(name: str, argument: str, *_: Any) -> Eagle3Head | None:
    """A head follows the target's device and dtype, whatever is asked for."""
    if not is_head(name):
        return None
    with loading(argument, name):
        return Eagle3Head.from_pretrained(name)


def _load_parallel(name: str, argument: str, *_: Any) -> parallel.ParallelHead | None:
    saved = stored_config(name)
    if saved.get(SPECULATOR_TYPE) != parallel.TYPE:
        return None
    with loading(argument, name):
        return parallel.load(name, saved)


KIND = DrafterKind(
    "an EAGLE-3 head",
    lambda value: isinstance(value, Eagle3Head),
    lambda head, pairing: check_head(head, pairing.target.module),
    lambda head, pairing: drafter_for(HeadNetwork(head, pairing.target), pairing),
    _load,
)
PARALLEL_KIND = DrafterKind(
    "a P-EAGLE head",
    lambda value: isinstance(value, parallel.ParallelHead),
    lambda network, pairing: check_head(network.head, pairing.target.module),
    lambda head, pairing: drafter_for(ParallelNetwork(head, pairing.target), pairing),
    _load_parallel,
)
