"""DeepSpec's layout, for DSpark and DFlash: the target's config with the drafter's keys added."""

from hf_hybrid_spec.drafters import layouts
from hf_hybrid_spec.drafters.dflash.config import DSPARK_KEYS, DFlashConfig, DSparkParts, Sight
from hf_hybrid_spec.drafters.layouts import Saved

ARCHITECTURES = ("Qwen3DSparkModel", "Gemma4DSparkModel")  # its DFlash is DSpark without the heads
_SETTINGS = (*DSPARK_KEYS, "block_size", "mask_token_id", "num_anchors")


def read(saved: Saved) -> DFlashConfig:
    layer = layouts.deepspec_layer(saved, _SETTINGS)
    layer_ids = layouts.whole_numbers(saved, "target_layer_ids", -1)  # -1 is the embeddings
    return DFlashConfig(
        layer,
        sights=(Sight(),) * layer.num_hidden_layers,
        state_ids=tuple(i + 1 for i in layer_ids),
        block_size=layouts.whole_number(saved, "block_size"),
        mask_token_id=layouts.whole_number(saved, "mask_token_id", 0),
        anchor_predicts=True,
        has_embeddings=True,
        embedding_scale=layouts.embedding_scale(layer),
        has_lm_head=True,
        logit_cap=saved.get("final_logit_softcapping"),
        dspark=DSparkParts.from_dict(saved),
        target_layers=saved.get("num_target_layers"),
    )
