"""The EAGLE-3 network (arXiv 2503.01840), under the tensor names of the speculators layout."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, Unpack

import torch
from torch import Tensor, nn

from hf_hybrid_spec.drafters import layers
from hf_hybrid_spec.drafters.eagle3 import checkpoint
from hf_hybrid_spec.drafters.eagle3.config import HeadConfig
from hf_hybrid_spec.drafters.tensors import EMBEDDINGS
from hf_hybrid_spec.drafters.vocabulary import soft_capped, spread
from hf_hybrid_spec.storage import hub
from hf_hybrid_spec.storage.files import PathLike, write_files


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
            return layers.rms_norm(size, sizes)

        self.embed_tokens = nn.Embedding(sizes.vocab_size, width) if own_embeddings else None
        self.input_norm = norm(features) if config.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(
            norm(config.target_hidden_size) if config.fc_norm else nn.Identity()
            for _ in range(config.states)
        )
        self.fc = nn.Linear(features, width, bias=False)
        layer = layers.build_layer(sizes)
        layer.hidden_norm = norm(width)
        for name in "q_proj", "k_proj", "v_proj":
            if (narrow := getattr(layer.self_attn, name)) is not None:
                wide = nn.Linear(2 * width, narrow.out_features, sizes.attention_bias)
                setattr(layer.self_attn, name, wide)
        self.layers: Any = nn.ModuleList([layer])
        self.norm = norm(width)
        self.lm_head: Any = (
            nn.Linear(width, config.draft_vocab_size, bias=False) if own_lm_head else None
        )
        self.register_buffer("d2t", torch.zeros(config.draft_vocab_size, dtype=torch.long))
        self.rotary = layers.RotaryAngles(config.rotary)

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: PathLike,
        *,
        layer_ids: Sequence[int] | None = None,
        rope_theta: float | None = None,
        **options: Unpack[hub.Download],
    ) -> Self:
        """Load the flat layout, or that of speculators or DeepSpec, from a folder or the Hub.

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
                head = cls(config, EMBEDDINGS in saved, checkpoint.needs_lm_head(saved, config))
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
        inputs, _ = self.inputs_and_residual(states, embedded)
        return layers.keys_and_values(self.layers[0], inputs, self.rotary.at(positions, inputs))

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
        inputs, residual = self.inputs_and_residual(states, embedded)
        angles = self.rotary.at(positions, inputs)
        attended = layers.attend(layer, inputs, angles, keys, values, mask)
        states = layers.finish(layer, residual, attended)
        return self.norm(states) if self.config.norm_output else states

    def logits(self, states: Tensor, borrowed: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """The logits over the draft vocabulary. A head with no output layer uses `borrowed`."""
        layer: Any = borrowed if self.lm_head is None else self.lm_head
        logits = layer(states if self.config.norm_output else self.norm(states))
        return soft_capped(logits, self.config.logit_cap)

    def over_target(self, logits: Tensor, vocab_size: int) -> Tensor:
        """Spread `logits` [tokens, draft vocabulary] over the target's `vocab_size` tokens."""
        size = max(vocab_size, self.config.layer.vocab_size)
        return spread(logits, self.d2t, size)[:, :vocab_size]

    def inputs_and_residual(self, states: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
        """What the attention reads, which is twice as wide, and what its output is added to."""
        layer = self.layers[0]
        normed = layer.hidden_norm(states)
        inputs = torch.cat([layer.input_layernorm(embedded), normed], -1)
        return inputs, normed if self.config.norm_before_residual else states
