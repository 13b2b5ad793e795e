"""Tiny random targets with Transformers' own drafters, and what its generators make of them."""

from dataclasses import dataclass
from typing import Any
from unittest import mock

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from hf_hybrid_spec.drafters.mtp.kind import missing_release
from tests import tiny

VOCAB = 12  # so small that a random drafter's tree holds the target's token
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.2, "head_dim": 8}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_ROUTED = {**_EXPERTS, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
_LINEAR = {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
_LINEAR |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
_GEMMA = {"global_head_dim": 16, "sliding_window": 6, "num_hidden_layers": 4}
_GEMMA |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
TARGETS = {
    "llama": {"num_hidden_layers": 4},
    "qwen3_5_text": {
        **_LINEAR,
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention"] * 2,
    },
    "gemma4_text": {**_GEMMA, "num_kv_shared_layers": 2},
    "gemma4_unified_text": {**_GEMMA, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "glm4_moe": {**_ROUTED, "num_mtp_layers": 1},
    "deepseek_v3": {
        **_ROUTED,
        **{"kv_lora_rank": 8, "q_lora_rank": 8, "num_key_value_heads": 4, "num_mtp_layers": 3},
        **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
    },
    "mellum": {
        **_EXPERTS,
        **{"num_experts": 4, "sliding_window": 6, "num_mtp_layers": 1},
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "inkling_text": {
        **_EXPERTS,
        **{"n_routed_experts": 4, "num_mtp_layers": 2, "mtp_local_layer_ids": [1]},
        **{"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 8},
        **{"sliding_window_size": 6, "logits_mup_width_multiplier": 2.0},
    },
    "qwen4_moe_text": {
        **_EXPERTS,
        **_LINEAR,
        **{"num_experts": 4, "shared_expert_intermediate_size": 16, "num_mtp_layers": 1},
        **{"hc_count": 2, "hc_lowrank": 8, "indexer_head_dim": 8, "indexer_budget": 256},
        "layer_types": ["linear_attention", "indexed_attention"],
    },
}


def _seeded(make, *args):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return make(*args).eval().requires_grad_(False)


def target(name, **changes):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this Transformers has no {name}")
    options = {"vocab_size": VOCAB, "num_hidden_layers": 2, "tie_word_embeddings": False}
    config = AutoConfig.for_model(name, **_SIZES | options | TARGETS[name] | changes)
    model = _seeded(AutoModelForCausalLM.from_config, config)
    model.get_input_embeddings().weight[0] = 0.1  # padding would have no logits at all
    if (norm := getattr(model.get_decoder(), "norm", None)) is not None:
        norm.weight += torch.linspace(-0.5, 0.5, len(norm.weight))  # so that skipping it shows
    return model


@dataclass
class Pair:
    target: Any
    network: Any
    asking: dict[str, Any]  # the arguments of generate() that ask for it
    assistant: Any  # and the generator's

    def transformers_generator(self):
        settings = {name: value for name, value in self.asking.items() if name != "assistant_model"}
        config, _ = self.target._prepare_generation_config(None, max_length=999, **settings)
        assistant, ids = self.asking.get("assistant_model"), torch.ones(1, 1, dtype=torch.long)
        self.target._prepare_special_tokens(config, device="cpu")
        return self.target._get_candidate_generator(config, ids, ids, None, {}, assistant)

    @torch.no_grad()
    def drafted(self, text):
        """Transformers' own draft after `text`, and its logits: from a new start, with no gap."""
        generator, ids = self.transformers_generator(), torch.tensor([text])
        outputs = self.target(ids[:, :-1], **generator.model_kwargs_overrides)
        inputs = {"position_ids": torch.arange(len(text))[None], "attention_mask": ids >= 0}
        candidates, logits = generator.get_candidates(ids, inputs, outputs, False, len(text) - 2)
        return tuple(candidates[0, len(text) :].tolist()), logits[0]


def with_dflash(name="llama", vocab=VOCAB, **changes):
    options = {"num_hidden_layers": 2, "target_layer_ids": [0, 3], "block_size": 5}
    options |= {"mask_token_id": 1, "sliding_window": 7}
    options |= {"layer_types": ["sliding_attention", "full_attention"]}
    config = AutoConfig.for_model("muse_glimmer_assistant", **_SIZES | options | changes)
    network = _seeded(AutoModel.from_config, config)
    asking = {"assistant_model": network, "speculation_type": "dflash"}
    return Pair(target(name, vocab_size=vocab), network, asking, network)


def with_gemma(name="gemma4_text", vocab=VOCAB, **changes):
    text = _SIZES | TARGETS[name] | {"vocab_size": vocab, "hidden_size": 16, "num_hidden_layers": 2}
    text |= {"layer_types": text["layer_types"][:2], "num_kv_shared_layers": 2}
    model, options = target(name, vocab_size=vocab), {"backbone_hidden_size": 32, **changes}
    config = AutoConfig.for_model(
        name.replace("text", "assistant"), text_config=AutoConfig.for_model(name, **text), **options
    )
    network = _seeded(AutoModelForCausalLM.from_config, config)
    network.generation_config.num_assistant_tokens = 4
    return Pair(model, network, {"assistant_model": network}, network)


def with_gemma_and_vision(name):
    """The class that published checkpoints load as. Its two towers are equally deep."""
    pair, vision = with_gemma(name), {**_SIZES, "num_hidden_layers": 4}
    text = pair.target.config.to_dict()
    config = AutoConfig.for_model("gemma4", text_config=text, vision_config=vision)
    config.tie_word_embeddings = False
    pair.target = _seeded(AutoModelForCausalLM.from_config, config)
    pair.target.generation_config.eos_token_id = None
    return pair


def with_mtp(name="glm4_moe", vocab=VOCAB):
    """Its layers are random, and `lending` hands them out as if they were stored with it."""
    if reason := missing_release():
        pytest.skip(reason)
    model = target(name, vocab_size=vocab)
    network = _seeded(MtpModel, model, model.config.num_mtp_layers)
    noise = torch.Generator().manual_seed(0)
    for weight in network.layers.parameters():  # Transformers leaves the experts empty
        weight.normal_(float(weight.ndim == 1), 0.2, generator=noise)
    vars(model)["stored_mtp"] = network
    return Pair(model, network, {"use_mtp": True}, "mtp")


def lending():
    return mock.patch.object(MtpModel, "from_pretrained", lambda model, **_: model.stored_mtp)


def prompts(*lengths):
    return tiny.prompts(*lengths, vocab=VOCAB)
