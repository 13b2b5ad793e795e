"""A small random model of each family, with the settings that set its published sizes apart."""

import copy

import torch
import transformers

VOCAB = 101
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
LONG |= {"short_factor": [1.0, 1.1, 1.2], "long_factor": [1.5, 4.0, 9.0]}
EXPERTS = {"num_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 40,
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": 2 * MIXED["layer_types"],
    "sliding_window": 5,
    "global_head_dim": 16,
    "final_logit_softcapping": 3.0,
}
# By a name that begins with the model's type.
FAMILIES = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "max_position_embeddings": 32768,
        "rope_parameters": LLAMA3 | {"rope_theta": 5e5},
    },
    "mistral": {"sliding_window": 5, "num_key_value_heads": 6, "head_dim": 24},
    "qwen2": MIXED | {"use_sliding_window": True, "rope_parameters": YARN | {"rope_theta": 1e4}},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 64, "tie_word_embeddings": True},
    "smollm3": MIXED | {"use_sliding_window": True, "no_rope_layers": [1, 0]},
    "gemma3_text": MIXED | {"final_logit_softcapping": 3.0, "query_pre_attn_scalar": 11},
    "ministral": MIXED,
    "ministral3": {
        "max_position_embeddings": 64,
        "rope_parameters": YARN
        | {"rope_theta": 1e4, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.1},
    },
    "granite": {
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "attention_multiplier": 0.1,
        "logits_scaling": 8.0,
    },
    "phi3": {"sliding_window": 7},
    "phi3 with long rope": {
        "max_position_embeddings": 32768,
        "original_max_position_embeddings": 8192,
        "rope_parameters": LONG,
    },
    "lfm2": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "block_auto_adjust_ff_dim": False,
    },
    "mixtral": {"num_local_experts": 5, "intermediate_size": 68},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "gpt_oss": MIXED
    | {"num_local_experts": 6, "num_experts_per_tok": 4, "max_position_embeddings": 2**17}
    | {"intermediate_size": 68, "hidden_size": 52},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | EXPERTS | {"shared_expert_intermediate_size": 24},
    "qwen3_next": DELTA | EXPERTS | {"shared_expert_intermediate_size": 24},
    "gemma4_text": GEMMA4
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": VOCAB},
    "gemma4_text with experts": GEMMA4
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 9, "top_k_experts": 3, "moe_intermediate_size": 20},
    "gemma4_unified_text": GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
}


def build(family="llama", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    if family == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
        text = SIZES | FAMILIES["gemma3_text"] | changes
        config = transformers.Gemma3Config(
            text_config=text, vision_config=vision, mm_tokens_per_image=4
        )
        model = transformers.Gemma3ForConditionalGeneration(config)
    else:
        options = copy.deepcopy(SIZES | FAMILIES.get(family, {}) | changes)
        config = transformers.AutoConfig.for_model(family.split()[0], **options)
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, buffer in model.named_buffers():
        buffer.mul_(0.9 if name.endswith("layer_scalar") else 1)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # so that a recurrent state lasts for some tokens
            parameter.data -= 4
        if parameter.dim() == 1 or name.endswith("bias"):  # norms and biases start as constants
            parameter.data += 0.2 * torch.randn_like(parameter)
        if name.endswith("q_norm.weight") and "gemma4" in family:  # which does not scale its scores
            parameter.data /= len(parameter) ** 0.5
        parameter.data = parameter.data.to(dtype)  # as from_pretrained does, sparing the buffers
    return model.eval()
