"""The decoder layer that EAGLE-3 heads and DFlash networks are made of, step by step.

A layer is one of Transformers', which holds the weights. We do not call its `forward`, because a
drafter's keys and values do not come from the same inputs as its queries.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hf_hybrid_spec.backends.eager.attention import grouped_attention
from hf_hybrid_spec.drafters.layouts import is_gemma
from hf_hybrid_spec.target import compat
from hf_hybrid_spec.target.rotary import Angles, rotated


class RotaryAngles:
    """Not a module, so that converting a network to another dtype cannot round its frequencies."""

    def __init__(self, config: Any) -> None:
        with torch.device("cpu"):
            self._embedding = compat.llama("LlamaRotaryEmbedding")(config)

    def at(self, positions: Tensor, like: Tensor) -> Angles:
        """The angles of `positions` [rows, tokens], in the dtype of `like`."""
        if self._embedding.inv_freq.device != like.device:  # or every pass would upload them
            self._embedding.to(like.device)
        return self._embedding(like, positions)


def rms_norm(size: int, sizes: Any) -> Any:
    return compat.llama("LlamaRMSNorm")(size, sizes.rms_norm_eps)


def build_layer(sizes: Any) -> Any:
    """A Llama, Qwen3 or Gemma 4 layer. The last is Qwen3's with more norms and no query scale."""
    family = "Qwen3" if sizes.model_type == "qwen3" else "Llama"
    layer = compat.llama(f"{family}DecoderLayer")(sizes, 0)
    if is_gemma(sizes):
        layer.pre_feedforward_layernorm = rms_norm(sizes.hidden_size, sizes)
        layer.post_feedforward_layernorm = rms_norm(sizes.hidden_size, sizes)
        layer.register_buffer("layer_scalar", torch.ones(1))
        attention = layer.self_attn
        attention.v_norm = nn.RMSNorm(sizes.head_dim, sizes.rms_norm_eps, elementwise_affine=False)
        attention.scaling = 1.0
        if sizes.attention_k_eq_v:
            attention.v_proj = None
    return layer


def keys_and_values(layer: Any, inputs: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
    """Keys and values [rows, heads, tokens, head size] for `inputs` [rows, tokens, width]."""
    attention = layer.self_attn
    keys = _split(attention, attention.k_proj(inputs))
    values = keys if attention.v_proj is None else _split(attention, attention.v_proj(inputs))
    keys = rotated(_normed(attention, "k_norm", keys), angles)
    return keys, _normed(attention, "v_norm", values)


def attend(
    layer: Any, inputs: Tensor, angles: Angles, keys: Tensor, values: Tensor, mask: Tensor
) -> Tensor:
    """The attention's output. `keys` and `values` include those of the `inputs` themselves."""
    attention = layer.self_attn
    queries = _split(attention, attention.q_proj(inputs))
    queries = rotated(_normed(attention, "q_norm", queries), angles)
    if queries.is_cpu:
        is_grouped = queries.shape[1] != keys.shape[1]
        seen = nn.functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=attention.scaling, enable_gqa=is_grouped
        )
    else:
        mask = mask[(None,) * (4 - mask.ndim)] if mask.ndim < 4 else mask
        seen = grouped_attention(queries, keys, values, mask, scale=attention.scaling)
    return attention.o_proj(seen.transpose(1, 2).flatten(2))


def finish(layer: Any, residual: Tensor, attended: Tensor) -> Tensor:
    """The layer's output, from that of its attention."""
    if hasattr(layer, "layer_scalar"):  # Gemma 4
        states = residual + layer.post_attention_layernorm(attended)
        fed = layer.mlp(layer.pre_feedforward_layernorm(states))
        return (states + layer.post_feedforward_layernorm(fed)) * layer.layer_scalar
    states = residual + attended
    return states + convolved(layer, "mlp_conv", layer.mlp, layer.post_attention_layernorm(states))


def convolved(layer: Any, name: str, step: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """`step(inputs)`, inside the layer's convolution of this name if it has one (DFlash2)."""
    convolution = getattr(layer, name, None)
    return step(inputs) if convolution is None else convolution(step, inputs)


def _split(attention: Any, flat: Tensor) -> Tensor:
    return flat.unflatten(2, (-1, attention.head_dim)).transpose(1, 2)


def _normed(attention: Any, name: str, heads: Tensor) -> Tensor:
    norm = getattr(attention, name, None)
    return heads if norm is None else norm(heads)
