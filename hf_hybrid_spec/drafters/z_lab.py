"""z-lab's DFlash checkpoints, loaded without the code that they bring.

Their network is the one that Transformers has for Muse Glimmer's drafter, under other names.
"""

from typing import Any

from transformers import MODEL_MAPPING, AutoConfig, Qwen3Config

from hf_hybrid_spec.drafters.eagle3.checkpoint import read_tensors
from hf_hybrid_spec.drafters.row_cache import FULL, SLIDING

_NAMES = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}
_REQUIRED = ("mask_token_id", "target_layer_ids")
_DEFAULTS = {"block_size": 16, "input_embedding_scale": 1.0, "output_multiplier": 1.0}
_DEFAULTS |= {"final_logit_softcapping": 0.0}
_SHARED_SETTINGS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"),
    *("num_key_value_heads", "rms_norm_eps", "rope_parameters", "max_position_embeddings"),
    *("hidden_act", "layer_types"),
)


def load(name: str, saved: dict[str, Any], dtype: str) -> Any:
    """Load a checkpoint. `saved` is its config.json, which is Qwen3's with a `dflash_config`."""
    settings = _DEFAULTS | saved | saved["dflash_config"]
    layers = Qwen3Config.from_dict(saved)
    for key in _REQUIRED:
        if settings.get(key) is None:
            raise ValueError(f"its config.json has no `{key}`")
    # Unless it says otherwise, a block is causal in the layers that have a window.
    causal = settings.get("is_causal", settings.get("causal"))
    causal_layer_types = [SLIDING]
    if causal is not None:
        causal_layer_types = [FULL, SLIDING] if causal else []
    config = AutoConfig.for_model(
        "muse_glimmer_assistant",
        **{key: getattr(layers, key) for key in _SHARED_SETTINGS},
        **{key: settings[key] for key in (*_REQUIRED, *_DEFAULTS)},
        sliding_window=(saved.get("sliding_window") or 1) - 1,  # theirs counts the query's place
        causal_layer_types=causal_layer_types,
    )
    tensors = {_NAMES.get(key, key): tensor for key, tensor in read_tensors(name).items()}
    options = {"config": config, "state_dict": tensors, "dtype": dtype, "output_loading_info": True}
    network, found = MODEL_MAPPING[type(config)].from_pretrained(None, **options)
    if strays := sorted({*found["missing_keys"], *found["unexpected_keys"]}):
        raise ValueError(f"its tensors are not those of the first DFlash, from `{strays[0]}` on")
    return network
