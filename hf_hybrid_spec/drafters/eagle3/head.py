"""The EAGLE-3 network (arXiv 2503.01840), under the tensor names of the speculators layout."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, Unpack

import torch
from torch import Tensor, nn

from hf_hybrid_spec.backends.eager.attention import grouped_attention
from hf_hybrid_spec.drafters.eagle3 import checkpoint
from hf_hybrid_spec.drafters.eagle3.config import HeadConfig
from hf_hybrid_spec.storage import hub
from hf_hybrid_spec.storage.files import PathLike, write_files
from hf_hybrid_spec.target import compat


class Eagle3Head(nn.Module):
    """A drafter that reads the target's hidden states. Pass it as a generator's `assistant_model`.

    Make one with `from_pretrained`, or train one with `hf-hybrid-spec train-eagle3`.
    """

    d2t: Tensor  # draft token i is the target's token i + d2t[i]

    def __init__(
        self, config: HeadConfig, own_embeddings: bool = False, own_lm_head: bool = True
    ) -> None:
        super().__init__()
        self.config = config
        sizes = config.layer
        width = sizes.hidden_size
        features = config.states * config.target_hidden_size

        def norm(size: int) -> nn.Module:
            return compat.llama("LlamaRMSNorm")(size, sizes.rms_norm_eps)

        self.embed_tokens = nn.Embedding(sizes.vocab_size, width) if own_embeddings else None
        self.input_norm = norm(features) if config.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(
            norm(config.target_hidden_size) if config.fc_norm else nn.Identity()
            for _ in range(config.states)
        )
        self.fc = nn.Linear(features, width, bias=False)
        family = "Qwen3" if sizes.model_type == "qwen3" else "Llama"
        layer = compat.llama(f"{family}DecoderLayer")(sizes, 0)
        layer.hidden_norm = norm(width)
        for name in "q_proj", "k_proj", "v_proj":
            outputs = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * width, outputs, sizes.attention_bias))
        self.layers: Any = nn.ModuleList([layer])
        self.norm = norm(width)
        self.lm_head: Any = (
            nn.Linear(width, config.draft_vocab_size, bias=False) if own_lm_head else None
        )
        self.register_buffer("d2t", torch.zeros(config.draft_vocab_size, dtype=torch.long))
        with torch.device("cpu"):  # not a submodule, so that `to` cannot round its frequencies
            self._rotary = (compat.llama("LlamaRotaryEmbedding")(config.rotary),)

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: PathLike,
        *,
        layer_ids: Sequence[int] | None = None,
        rope_theta: float | None = None,
        **options: Unpack[hub.Download],
    ) -> Self:
        """Load the flat or the speculators layout, from a folder or the Hub.

        Args:
            layer_ids: The indices of the target's `hidden_states` to read, whatever is declared.
            rope_theta: The base that the head was trained with, if it declares another.
            options: `revision`, `token`, `cache_dir` and `local_files_only`.
        """
        hub.check_names(options, hub.Download)
        if rope_theta is not None and not rope_theta > 1:
            raise ValueError(f"`rope_theta` must be a number above 1, not {rope_theta!r}.")
        try:
            config = HeadConfig.from_dict(checkpoint.read_config(name_or_path, **options))
            if layer_ids is not None:
                config = replace(config, layer_ids=list(layer_ids))
            if rope_theta is not None:
                config.layer.rope_parameters["rope_theta"] = float(rope_theta)
            saved = checkpoint.read_tensors(name_or_path, **options)
            with torch.device("meta"):
                head = cls(
                    config, checkpoint.EMBEDDINGS in saved, checkpoint.needs_lm_head(saved, config)
                )
            head.load_state_dict(checkpoint.matched(saved, head.state_dict(), config), assign=True)
        except OSError:
            raise
        except Exception as error:  # Transformers has errors of its own for a bad configuration
            reason = f"config.json lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"Cannot load {name_or_path} as an EAGLE-3 head: {reason}.") from error
        return head.to(head.fc.weight.dtype).eval().requires_grad_(False)

    def save_pretrained(self, folder: PathLike) -> None:
        """Write the speculators layout, which vLLM reads too: whole, or not at all."""
        checkpoint.check_destination(Path(folder))
        write_files(Path(folder), checkpoint.files(self.config, self.state_dict()))

    def project(self, features: Tensor) -> Tensor:
        """The first states [..., width], from the target's, joined along the last axis."""
        parts = zip(
            self.fc_norm, self.input_norm(features).chunk(len(self.fc_norm), -1), strict=True
        )
        return self.fc(torch.cat([norm(part) for norm, part in parts], -1))

    def keys_and_values(
        self, states: Tensor, embedded: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The tokens' keys and values, each [rows, heads, tokens, head size].

        `states` and `embedded` are [rows, tokens, width].
        """
        attention = self.layers[0].self_attn
        joined = self._joined(states, embedded)
        keys = self._rotated(self._heads(attention.k_proj(joined)), "k_norm", positions)
        return keys, self._heads(attention.v_proj(joined))

    def forward(
        self,
        states: Tensor,
        embedded: Tensor,
        positions: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor,
    ) -> Tensor:
        """The next states. `keys` and `values` include those of these tokens themselves."""
        layer = self.layers[0]
        joined = self._joined(states, embedded)
        queries = self._rotated(self._heads(layer.self_attn.q_proj(joined)), "q_norm", positions)
        if queries.is_cpu:
            seen = nn.functional.scaled_dot_product_attention(
                queries, keys, values, mask, enable_gqa=queries.shape[1] != keys.shape[1]
            )
        else:
            seen = grouped_attention(queries, keys, values, mask[(None,) * (4 - mask.ndim)])
        residual = joined.chunk(2, -1)[1] if self.config.norm_before_residual else states
        states = residual + layer.self_attn.o_proj(seen.transpose(1, 2).flatten(2))
        states = states + layer.mlp(layer.post_attention_layernorm(states))
        return self.norm(states) if self.config.norm_output else states

    def logits(self, states: Tensor, borrowed: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """The logits over the draft vocabulary. A head with no output layer uses `borrowed`."""
        layer: Any = borrowed if self.lm_head is None else self.lm_head
        return layer(states if self.config.norm_output else self.norm(states))

    def over_target(self, logits: Tensor, vocab_size: int) -> Tensor:
        """Spread `logits` [tokens, draft vocabulary] over the target's `vocab_size` tokens."""
        ids = self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)
        size = len(logits), max(vocab_size, self.config.layer.vocab_size)
        return logits.new_full(size, -torch.inf).index_copy_(1, ids, logits)[:, :vocab_size]

    def place_rotary(self) -> None:
        """Move the rotary frequencies to the head's device.

        They are no part of the module, and would otherwise be uploaded for every pass.
        """
        self._rotary[0].to(self.fc.weight.device)

    def _joined(self, states: Tensor, embedded: Tensor) -> Tensor:
        layer = self.layers[0]
        return torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(states)], -1)

    def _heads(self, flat: Tensor) -> Tensor:
        return flat.unflatten(2, (-1, self.config.layer.head_dim)).transpose(1, 2)

    def _rotated(self, heads: Tensor, norm: str, positions: Tensor) -> Tensor:
        if hasattr(self.layers[0].self_attn, norm):
            heads = getattr(self.layers[0].self_attn, norm)(heads)
        cos, sin = self._rotary[0](heads, positions)
        turning, rest = heads[..., : cos.shape[-1]], heads[..., cos.shape[-1] :]
        first, second = turning.chunk(2, -1)
        turned = turning * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
        return torch.cat([turned, rest], -1) if rest.shape[-1] else turned
