"""The names of the features that native/expansion.h gives each proposed node, in their order."""

from hf_hybrid_spec.policy.estimation.shapes import SHAPES

_PARENT = (
    *("depth", "longest_match", "matches", "continuations"),
    *("top_after_1", "top_after_2", "top_after_3"),
)
_CHILD = (
    *("own_match", "earlier_match", "own_count", "earlier_count", "weight_share"),
    *("rank", "age", "in_prompt", "after_1", "after_2", "after_3"),
)
_RECENT = ("generated_length", "copy_rate_fast", "copy_rate_slow", "hit_rate")
NODE_FEATURES = (
    *_PARENT,
    *_CHILD,
    *_RECENT,
    *(f"parent_{shape}" for shape in SHAPES),
    *(f"token_{shape}" for shape in SHAPES),
)
