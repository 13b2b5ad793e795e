"""An EAGLE-3 head as a kind of drafter."""

from typing import Any

from hf_hybrid_spec.drafters.eagle3.checkpoint import is_head
from hf_hybrid_spec.drafters.eagle3.drafter import HeadDrafter
from hf_hybrid_spec.drafters.eagle3.head import Eagle3Head
from hf_hybrid_spec.drafters.eagle3.matching import check_head
from hf_hybrid_spec.drafters.kind import DrafterKind
from hf_hybrid_spec.target.loading import loading


def _load(name: str, argument: str, *_: Any) -> Eagle3Head | None:
    """A head follows the target's device and dtype, whatever is asked for."""
    if not is_head(name):
        return None
    with loading(argument, name):
        return Eagle3Head.from_pretrained(name)


KIND = DrafterKind(
    "an EAGLE-3 head",
    lambda value: isinstance(value, Eagle3Head),
    lambda head, pairing: check_head(head, pairing.target.module),
    HeadDrafter,
    _load,
)
