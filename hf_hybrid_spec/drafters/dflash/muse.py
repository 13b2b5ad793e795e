"""Transformers' own DFlash, Muse Glimmer's assistant, to our network and back."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModel

from hf_hybrid_spec.drafters import layouts
from hf_hybrid_spec.drafters.dflash.config import DFlashConfig, Sight
from hf_hybrid_spec.drafters.dflash.network import DFlashNetwork
from hf_hybrid_spec.drafters.layouts import FULL, SLIDING
from hf_hybrid_spec.target.knowledge import knowledge_of

MODEL_TYPE = "muse_glimmer_assistant"
_SHARED_SETTINGS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"),
    *("num_key_value_heads", "rms_norm_eps", "rope_parameters", "max_position_embeddings"),
    "hidden_act",
)


def is_muse(model: Any) -> bool:
    return getattr(getattr(model, "config", None), "model_type", None) == MODEL_TYPE


def as_network(model: Any) -> DFlashNetwork:
    """A network made of the model's modules, so that it follows the model's device and dtype."""
    return knowledge_of(model).once(DFlashNetwork, lambda: _network(model))


def _network(model: Any) -> DFlashNetwork:
    saved = model.config
    windowed = Sight(reach=saved.sliding_window)
    config = DFlashConfig(
        layouts.qwen3_layer({key: getattr(saved, key) for key in _SHARED_SETTINGS}),
        sights=tuple(windowed if kind == SLIDING else Sight() for kind in saved.layer_types),
        state_ids=tuple(i + 1 for i in saved.target_layer_ids),
        block_size=saved.block_size,
        mask_token_id=saved.mask_token_id,
        norms_last_state=True,
        embedding_scale=None,
    )
    with torch.device("meta"):
        network = DFlashNetwork(config)
    network.fc, network.hidden_norm = model.encoder.fc, model.encoder.output_norm_enc
    network.layers, network.norm = model.layers, model.norm
    return network


def as_model(network: DFlashNetwork) -> Any:
    """The model for Transformers' own loop, or None if that would compute something else."""
    config = network.config
    is_scaled = config.embedding_scale != 1 or config.logit_scale != 1 or config.logit_cap
    is_masked_otherwise = any(sight.is_causal or sight.from_anchor for sight in config.sights)
    has_more = config.has_vocabulary or config.anchor_predicts or config.layer.attention_bias
    if is_scaled or is_masked_otherwise or has_more:
        return None
    settings = AutoConfig.for_model(
        MODEL_TYPE,
        **{key: getattr(config.layer, key) for key in _SHARED_SETTINGS},
        layer_types=[FULL if sight.reach is None else SLIDING for sight in config.sights],
        sliding_window=max(sight.reach or 0 for sight in config.sights),
        target_layer_ids=[i - 1 for i in config.state_ids],
        block_size=config.block_size,
        mask_token_id=config.mask_token_id,
    )
    tensors = network.state_dict()
    tensors["encoder.fc.weight"] = tensors.pop("fc.weight")
    tensors["encoder.output_norm_enc.weight"] = tensors.pop("hidden_norm.weight")
    with torch.device("meta"):
        model = AutoModel.from_config(settings)
    model.load_state_dict(tensors, assign=True)
    model.rotary_emb = type(model.rotary_emb)(settings).to(network.device)
    return model.eval().requires_grad_(False)
