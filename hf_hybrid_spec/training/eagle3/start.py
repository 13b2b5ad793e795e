"""A new head for a target, started where it already does something useful."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaConfig

from hf_hybrid_spec.drafters.eagle3.config import HeadConfig, usual_layer_ids
from hf_hybrid_spec.drafters.eagle3.head import Eagle3Head
from hf_hybrid_spec.target.model import position_limit

_HEAD_SIZES = (64, 32, 16, 8)
_LOGIT_SPREAD = 2.5  # about a trained model's; a short run cannot move a norm's weights far


def config_for(target: Any, draft_vocab_size: int) -> HeadConfig:
    text = target.config.get_text_config(decoder=True)
    width, layers = text.hidden_size, text.num_hidden_layers
    if layers < 4:
        raise ValueError(f"A head reads three of the target's layers; --model has only {layers}.")
    size = next((size for size in _HEAD_SIZES if width % size == 0), width)
    layer = LlamaConfig(
        vocab_size=text.vocab_size,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=1,
        num_attention_heads=width // size,  # with no sharing: the token reaches the head only here
        max_position_embeddings=position_limit(text),
    )
    ids = usual_layer_ids(layers) if layers > 6 else [1, 2, layers - 1]
    return HeadConfig(
        layer,
        draft_vocab_size,
        target_hidden_size=width,
        layer_ids=ids,
        norm_before_residual=True,
        fc_norm=True,
        norm_output=True,
        target_name=target.name_or_path,
        target_architectures=[type(target).__name__],
        target_layers=layers,
    )


@torch.no_grad()
def new_head(
    config: HeadConfig, target: Any, vocabulary: Tensor, sample: dict[str, Tensor]
) -> Eagle3Head:
    """An untrained head, whose output layer is the target's and stays so.

    `sample` is a few of the teacher's examples, joined.
    """
    head: Any = Eagle3Head(config)
    head.d2t.copy_(vocabulary - torch.arange(len(vocabulary)))
    head.lm_head.weight.copy_(target.get_output_embeddings().weight[vocabulary])
    head.lm_head.requires_grad_(False)
    layer = head.layers[0]
    # A few channels of a transformer's states dwarf the others, and would drown them out.
    states = sample["features"].chunk(config.states, 1)
    for norm, inputs in zip(
        [*head.fc_norm, layer.input_layernorm], [*states, sample["embedded"]], strict=True
    ):
        norm.weight.copy_(norm(inputs.cpu()).square().mean(0).add(1e-6).rsqrt())
    # The token enters only through attention. With queries equal to keys a row attends to itself,
    # and values that copy the embedding then carry the token through from the first step on.
    attention, width = layer.self_attn, config.layer.hidden_size
    nn.init.orthogonal_(attention.q_proj.weight)
    attention.k_proj.weight.copy_(attention.q_proj.weight)
    nn.init.eye_(attention.v_proj.weight)
    nn.init.orthogonal_(attention.o_proj.weight)
    head.norm.weight.fill_(_LOGIT_SPREAD / float(head.lm_head.weight.std(0).mean() * width**0.5))
    return head
