"""What a DFlash network is made of, whichever layout it was saved in."""

from dataclasses import dataclass
from typing import Any

from hf_hybrid_spec.drafters.layouts import Saved, require_value, whole_number

MARKOV_KINDS = ("vanilla", "gated", "rnn")
DSPARK_KEYS = (
    *("markov_rank", "markov_head_type"),
    *("enable_confidence_head", "confidence_head_with_markov"),
)
DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")


@dataclass(frozen=True)
class Sight:
    """What a place in the block sees in one layer."""

    is_causal: bool = False  # whether the later places of the block are hidden
    reach: int | None = None  # the furthest that a visible token may be, if there is a window
    from_anchor: bool = False  # the window is measured from the block's start, and spares the block


@dataclass(frozen=True)
class DSparkParts:
    markov_rank: int  # 0 if there is no Markov head
    markov_kind: str
    has_confidence: bool
    confidence_reads_token: bool

    @classmethod
    def from_dict(cls, saved: Saved) -> "DSparkParts":
        require_value(saved, "markov_head_type", *MARKOV_KINDS)
        rank = whole_number(saved, "markov_rank", 0)
        has_confidence = bool(saved.get("enable_confidence_head"))
        reads_token = has_confidence and bool(saved.get("confidence_head_with_markov"))
        if reads_token and not rank:
            raise ValueError("its `confidence_head_with_markov` needs a `markov_rank` above 0")
        return cls(rank, saved.get("markov_head_type") or "vanilla", has_confidence, reads_token)


@dataclass(frozen=True)
class DFlash2Parts:
    taps: int
    group_size: int
    selector_rank: int
    candidates: int

    @classmethod
    def from_dict(cls, saved: Saved, layer: Any) -> "DFlash2Parts":
        parts = cls(*(whole_number(saved, key) for key in DFLASH2_KEYS))
        if layer.hidden_size % parts.group_size:
            raise ValueError("its `conv_group_size` does not divide its `hidden_size`")
        if parts.candidates > layer.vocab_size:
            raise ValueError("its `selector_top_k` exceeds its `vocab_size`")
        return parts


@dataclass(frozen=True)
class DFlashConfig:
    """A block is the last token of the text, which is its anchor, and then mask tokens."""

    layer: Any  # a Qwen3Config
    sights: tuple[Sight, ...]  # one for each layer
    state_ids: tuple[int, ...]  # the indices of the target's `hidden_states` that it reads
    block_size: int
    mask_token_id: int
    anchor_predicts: bool = False  # each place predicts the token after its own, the anchor's too
    norms_last_state: bool = False  # it reads the last layer's output after the target's final norm
    has_embeddings: bool = False  # if not, it borrows the target's
    embedding_scale: float | None = 1.0  # None leaves the target's embeddings as it scales them
    has_lm_head: bool = False  # if not, it borrows the target's
    draft_vocab_size: int | None = None  # if its `lm_head` covers only a part of the vocabulary
    copies_target: bool = False  # its checkpoint may hold copies of what it borrows
    logit_scale: float = 1.0
    logit_cap: float | None = None
    dspark: DSparkParts | None = None
    dflash2: DFlash2Parts | None = None
    # What the checkpoint says of its target, if anything, and what errors call `state_ids`.
    target_layers: int | None = None
    states_key: str = "target_layer_ids"

    @property
    def depth(self) -> int:
        """How many tokens a block predicts."""
        return self.block_size if self.anchor_predicts else self.block_size - 1

    @property
    def has_vocabulary(self) -> bool:
        """Whether any of its weights are indexed by token."""
        return bool(self.has_embeddings or self.has_lm_head or self.dspark or self.dflash2)
