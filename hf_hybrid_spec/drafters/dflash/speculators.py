"""The layout of speculators, for DFlash, DSpark and DFlash2."""

from typing import Any

from hf_hybrid_spec.drafters import layouts
from hf_hybrid_spec.drafters.dflash.config import (
    DFLASH2_KEYS,
    DSPARK_KEYS,
    DFlash2Parts,
    DFlashConfig,
    DSparkParts,
    Sight,
)
from hf_hybrid_spec.drafters.layouts import SLIDING, SPECULATOR_TYPE, Saved

TYPES = {
    "dflash": (),
    "dspark": DSPARK_KEYS,
    "dflash2": DFLASH2_KEYS,
}  # with the keys that each adds
_LAYER, _STATES = "transformer_layer_config", "aux_hidden_state_layer_ids"
_NON_CAUSAL, _FROM_ANCHOR = "sliding_window_non_causal", "sample_from_anchor"
_SETTINGS = (*layouts.SPECULATORS_KEYS, _STATES, _NON_CAUSAL, _FROM_ANCHOR, "block_size")


def read(saved: Saved) -> DFlashConfig:
    kind = saved[SPECULATOR_TYPE]
    layouts.refuse_unknown(saved, (*_SETTINGS, *TYPES[kind]))
    layer = layouts.qwen3_layer(layouts.required(saved, _LAYER))
    layouts.refuse_unknown(saved[_LAYER], layouts.LAYER_KEYS, _LAYER)
    layouts.require_value(saved, "target_hidden_size", layer.hidden_size)
    if kind == "dflash2":
        layouts.require_value(saved, "draft_vocab_size", layer.vocab_size)
    draft_vocab_size = layouts.whole_number(saved, "draft_vocab_size")
    is_reduced = draft_vocab_size != layer.vocab_size
    block_size = layouts.whole_number(saved, "block_size", 2)
    is_causal = not saved.get(_NON_CAUSAL, kind == "dflash2")
    # Where the key is missing, the length of its drafts tells whether a DSpark's anchor predicts.
    drafts_whole_block = kind == "dspark" and layouts.speculative_tokens(saved) != block_size - 1
    return DFlashConfig(
        layer,
        sights=tuple(_sight(layer, layer_type, is_causal) for layer_type in layer.layer_types),
        state_ids=tuple(layouts.whole_numbers(saved, _STATES, 0)),
        block_size=block_size,
        mask_token_id=layouts.whole_number(saved, "mask_token_id", 0),
        anchor_predicts=bool(saved.get(_FROM_ANCHOR, drafts_whole_block)),
        has_lm_head=is_reduced,
        draft_vocab_size=draft_vocab_size if is_reduced else None,
        copies_target=True,
        dspark=DSparkParts.from_dict(saved) if kind == "dspark" else None,
        dflash2=DFlash2Parts.from_dict(saved, layer) if kind == "dflash2" else None,
        states_key=_STATES,
    )


def _sight(layer: Any, layer_type: str, is_causal: bool) -> Sight:
    """The mask that it is trained under. Only a layer with a window can be causal."""
    if layer_type != SLIDING or layer.sliding_window is None:
        return Sight()
    return Sight(is_causal, layer.sliding_window, from_anchor=True)
