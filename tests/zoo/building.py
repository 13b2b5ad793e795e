"""A tiny random model of any type that Transformers can generate text with."""

import dataclasses
import re

import torch
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto import modeling_auto as auto

TASKS = {
    "causal": auto.MODEL_FOR_CAUSAL_LM_MAPPING,
    "image": auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    "seq2seq": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    "speech": auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
}
VOCAB, LAYERS, MAX_PARAMETERS = 512, 6, 40e6
# A setting is cut down to the first of these that its name matches.
_CAPS = [
    (VOCAB, r"(\w+_)?vocab_size(_base|_per_layer_input)?|encoder_hash_byte_group_vocab"),
    (32, r"index_topk|indexer_budget|keep_window_size"),
    (16, r"(sliding_|attention_|local_attention_)?window(_size|_len)?|(\w+_)?chunk_size"),
    (8, r"mamba_(n_heads|num_heads|d_state)|(ssm_)?state_size|qk_\w+_head_dim|rotary_dim"),
    (2, r"(\w+_)?(kv|key_value)_heads|linear_num_key_heads|num_query_groups"),
    (64, r"index(er)?_n(um)?_heads"),  # few would make ties of many scores
    (4, r"(\w+_)?heads|n_head"),
    (16, r"(\w+_)?(head_?dim|head_?size|d_head|rank)|d_kv|dim_head|kv_channels"),
    (2, r"\w*(per_tok|top_?k(_experts|_group)?|n_groups?)"),
    (8, r"(\w+_)?n(um)?(_local|_routed)?_experts|zero_expert_num"),
    (128, r"mamba_d_ssm"),
    (64, r"\w*(hidden|intermediate|embed\w*|ffn|mlp|proj\w*|output|expert)_(dim|size)\w*"),
    (64, r"d_model|d_?ff|dim_ff|d_inner|n_embd|emb_dim|lru_width|feed_forward_size"),
]
_DEPTH = r"n(um)?_((hidden|encoder|decoder)_)?layers?|(en|de)coder_layers|depth"


def _alternating(*kinds):
    return list(kinds) * (LAYERS // 2)


def _special(kind):
    """Settings that checkpoints have and the defaults lack, or that must shrink together."""
    shared = {"num_kv_shared_layers": 2}
    shared["layer_types"] = _alternating("sliding_attention", "full_attention")
    if re.fullmatch(
        r"(qwen2\w*_(vl|omni)|paddleocr_vl|hunyuan_vl|glm4v|glm_ocr|cosmos3_edge)_text", kind
    ):
        return {"rope_parameters": {"mrope_section": [2, 3, 3], "rope_theta": 1e4}}
    if re.fullmatch(r"(qwen2_5_(vl|omni)|exaone4_5)_vision\w*", kind):
        return {"window_size": 56}
    experts = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
    indexer = {"budget": 32, "compress_ratio": 2, "head_dim": 16, "kv_heads": 1, "n_heads": 64}
    convolutions = {"layer_types": _alternating("conv", "full_attention")}
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    hybrid = {"layers_block_type": _alternating("linear_attention", "hybrid")}
    return {
        "bamba": {"attn_layer_indices": [1, 3]},
        "deepseek_v2": experts,
        "dory": {"n_input_layers": 2, "n_output_layers": 2},
        "dots1": experts,
        "gemma3n_text": shared | {"intermediate_size": 64},
        "gemma4_text": shared | {"global_head_dim": 32},
        "gpt_neo": {"attention_types": [[["global", "local"], LAYERS // 2]]},
        "granitemoehybrid": {"layer_types": _alternating("linear_attention", "full_attention")},
        "kolibri1_1": {"index_compression": 2, "index_num_heads": 2, "index_pool_size": 32},
        "gemma3": {"mm_tokens_per_image": 4},
        "gemma4": {"vision_config": {"model_type": "gemma4_vision"} | vision},
        "mllama_vision_model": {"intermediate_layers_indices": [0], "vision_output_dim": 128},
        "qwen2_5_omni_thinker": {"vision_start_token_id": 21},
        "llama4_vision_model": {"intermediate_size": 256},
        "vipllava": {"vision_feature_layers": [-1, -2]},
        "lfm2": convolutions,
        "lfm2_moe": convolutions,
        "llama4_text": {"floor_scale": 8},
        "longcat_flash": {"head_dim": 8},
        "mamba2": {"num_heads": 8},
        "mllama_text_model": {"cross_attention_layers": [1, 4]},
        "nemotron": {"num_key_value_heads": 2},
        "qwen4_exp_text": {f"indexer_{name}": value for name, value in indexer.items()},
        "zamba": hybrid,
        "zamba2": hybrid,
    }.get(kind, {})


def _smaller(name, value, default, config, depth):
    """None leaves the setting to be derived again."""
    if type(value) is int and re.fullmatch(_DEPTH, name):
        return depth
    if type(value) is int and re.search(r"token_(id|index)$", name):
        return value if value < VOCAB else VOCAB - 1 - value % 61
    if type(value) in (int, list) and default in (None, "auto"):
        return None
    if type(value) is int and name == "image_size" and type(vars(config).get("patch_size")) is int:
        return 12 * config.patch_size
    if type(value) is int:
        return min(value, next((cap for cap, key in _CAPS if re.fullmatch(key, name)), value))
    is_by_layer = type(value) is list and len(value) == vars(config).get("num_hidden_layers")
    return value[:depth] if is_by_layer else value


def _shrunk(config, depth, decodes=True):
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    settings = {}
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            writes = value is config.get_text_config(decoder=True)
            settings[name] = _shrunk(value, depth if writes else 2, writes)
        elif name in defaults and not name.startswith(("_", "per_layer")):
            settings[name] = _smaller(name, value, defaults[name], config, depth)
    settings = {name: value for name, value in settings.items() if value is not None}
    if "kv_lora_rank" in defaults:
        settings["num_key_value_heads"] = settings.get("num_attention_heads")
    if "head_dim" in defaults and "qk_rope_head_dim" not in defaults:
        settings["head_dim"] = 16
    if "is_decoder" in defaults and decodes and not config.is_encoder_decoder:
        settings["is_decoder"] = True
    return type(config)(**settings | _special(config.model_type))


def all_types():
    return [(task, kind) for task, classes in TASKS.items() for kind in classes._model_mapping]


def build(task, kind, seed=0):
    config = AutoConfig.for_model(kind)
    config = _shrunk(config, 2 if config.is_encoder_decoder and task != "causal" else LAYERS)
    classes = TASKS[task][type(config)]
    model_class = classes[0] if isinstance(classes, tuple) else classes
    if model_class.config_class is config.sub_configs.get("text_config"):
        config = config.text_config
    with torch.device("meta"):
        size = model_class(config).num_parameters()
    if size > MAX_PARAMETERS:
        raise MemoryError(f"{kind} does not shrink below {size:,} parameters")
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = model_class(config).float().eval()
        for name, weight in model.named_parameters():
            if "gate" in name and weight.numel() == 1:  # closed, it would hide the image
                weight.fill_(1.0)
            elif weight.ndim > 1 and "norm" not in name:  # smaller ones make it repeat a token
                weight.normal_(std=0.05 if len(weight) == VOCAB else 0.15)
    settings = model.generation_config
    settings.update(eos_token_id=None, forced_eos_token_id=None, pad_token_id=0, num_beams=1)
    if config.is_encoder_decoder and settings.decoder_start_token_id is None:
        settings.decoder_start_token_id = 2
    return model
