"""Z Lab's layout, for DFlash, DFlash2 and JetSpec: Qwen3's config with a `dflash_config`."""

from hf_hybrid_spec.drafters import layouts
from hf_hybrid_spec.drafters.dflash.config import DFLASH2_KEYS, DFlash2Parts, DFlashConfig, Sight
from hf_hybrid_spec.drafters.layouts import SLIDING, Saved

SECTION = "dflash_config"
_DEFAULTS = {"block_size": 16, "input_embedding_scale": 1.0, "output_multiplier": 1.0}
_CAUSAL = ("causal_head", "is_causal", "causal")  # as JetSpec, Z Lab and vLLM spell it
# Each may be in the section or beside it.
_SETTINGS = (
    *_DEFAULTS,
    *_CAUSAL,
    *DFLASH2_KEYS,
    *("mask_token_id", "target_layer_ids", "num_target_layers", "final_logit_softcapping"),
    *("target_hidden_size", "draft_vocab_size", "use_aux_hidden_state"),
)


def read(saved: Saved) -> DFlashConfig:
    section = saved[SECTION] or {}
    layouts.refuse_unknown(saved, (*layouts.LAYER_KEYS, *_SETTINGS, SECTION))
    layouts.refuse_unknown(section, _SETTINGS, SECTION)
    settings = {**_DEFAULTS, **saved, **section}
    layer = layouts.qwen3_layer(saved)
    layouts.require_value(settings, "target_hidden_size", layer.hidden_size)
    layouts.require_value(settings, "draft_vocab_size", layer.vocab_size)
    layouts.require_value(settings, "use_aux_hidden_state", True)
    is_dflash2 = any(settings.get(key) for key in DFLASH2_KEYS)
    return DFlashConfig(
        layer,
        mask_token_id=layouts.whole_number(settings, "mask_token_id", 0),
        sights=tuple(_sight(kind, layer.sliding_window, settings) for kind in layer.layer_types),
        state_ids=tuple(i + 1 for i in layouts.whole_numbers(settings, "target_layer_ids", 0)),
        block_size=layouts.whole_number(settings, "block_size", 2),
        norms_last_state=True,
        embedding_scale=float(settings["input_embedding_scale"]),
        logit_scale=float(settings["output_multiplier"]),
        logit_cap=settings.get("final_logit_softcapping"),
        dflash2=DFlash2Parts.from_dict(settings, layer) if is_dflash2 else None,
    )


def _sight(kind: str, window: int | None, settings: Saved) -> Sight:
    """Unless the config says otherwise, a block is causal in the layers that slide."""
    slides = kind == SLIDING
    stated = (bool(settings[key]) for key in _CAUSAL if settings.get(key) is not None)
    reach = window - 1 if slides and window else None  # the window counts the query's place
    return Sight(next(stated, slides), reach)
