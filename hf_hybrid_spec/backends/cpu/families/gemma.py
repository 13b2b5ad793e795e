"""Gemma 3 and Gemma 4."""

from typing import Any

from torch import Tensor

from hf_hybrid_spec.backends.cpu.builder import Builder, Cached, require
from hf_hybrid_spec.backends.cpu.families.llama import FULL, SLIDING, Llama
from hf_hybrid_spec.backends.cpu.mixture import Mixture
from hf_hybrid_spec.backends.cpu.program import Buffer
from hf_hybrid_spec.backends.cpu.rotary import Rotary
from hf_hybrid_spec.target import taps


class Gemma3(Llama):
    layer_types = FULL, SLIDING
    head_norms = "q_norm", "k_norm"
    gain_offset = 1.0
    is_capped_when_wrapped = False

    def finish(self, logits: Tensor) -> None:
        cap = self.config.final_logit_softcapping
        if cap is not None and (self.is_capped_when_wrapped or not self.is_wrapped):
            logits.div_(cap).tanh_().mul_(cap)

    def read_rotaries(self, module: Any) -> dict[Any, Rotary]:
        return {kind: Rotary.of(module, kind) for kind in set(self.kinds)}

    def embed(self, name: str = "embed_tokens") -> Buffer:
        table = self.part(self.decoder, name, "ScaledWordEmbedding")
        return self.build.embed(table, name, float(table.embed_scale))

    def layer(self, layer: Any, index: int, state: Buffer) -> None:
        """Each block's output is normalized too."""
        output = self.mix_tokens(layer, index, self.norm(layer, "input_layernorm", state))
        self.add(state, self.norm(layer, "post_attention_layernorm", output))
        output = self.feed_forward(layer, self.norm(layer, "pre_feedforward_layernorm", state))
        self.add_experts(layer, state, output)
        self.add(state, self.norm(layer, "post_feedforward_layernorm", output))

    def add_experts(self, layer: Any, state: Buffer, output: Buffer) -> None:
        """Adds the experts' result to the MLP's `output`, in a family that has both."""


class Gemma4Unified(Gemma3):
    """Its last layers may attend to the keys and values of earlier ones."""

    gain_offset = 0.0
    is_capped_when_wrapped = True

    def __init__(self, build: Builder, model: Any, decoder: Any) -> None:
        self._shared_kv: dict[str, Cached] = {}  # by type of layer
        super().__init__(build, model, decoder)
        if self.is_wrapped:  # a placeholder without its image
            names = (f"{media}_token_id" for media in ("image", "video", "audio"))
            ids = (getattr(model.config, name) for name in names)
            self.aliases = {id: self.config.pad_token_id for id in ids if id is not None}

    def layer(self, layer: Any, index: int, state: Buffer) -> None:
        super().layer(layer, index, state)
        self.add_per_layer_input(layer, index, state)
        self.build.scale(state, float(layer.layer_scalar))

    def add_per_layer_input(self, layer: Any, index: int, state: Buffer) -> None:
        pass

    def mix_tokens(self, layer: Any, index: int, source: Buffer) -> Buffer:
        build = self.build
        attention = self.part(layer, "self_attn", "Attention")
        queries = build.linear(attention, "q_proj", source)
        if attention.is_kv_shared_layer:
            cached = self._shared_kv[attention.layer_type]
        else:
            keys = values = build.linear(attention, "k_proj", source)
            if attention.v_proj is not None:
                values = build.linear(attention, "v_proj", source)
            values = self.norm(attention, "v_norm", values, "values", attention.head_dim)
            cached = self.cache(attention, index, keys, values)
            build.offer((taps.KEYS, index), keys)
            build.offer((taps.VALUES, index), values)
        if attention.store_full_length_kv:
            self._shared_kv[attention.layer_type] = cached
        attended = self.attend(attention, index, queries, cached)
        return build.linear(attention, "o_proj", attended, "output")


class Gemma4(Gemma4Unified):
    """The small ones embed a token for each layer, and one size has experts beside each MLP."""

    def embed(self, name: str = "embed_tokens") -> Buffer:
        build, decoder = self.build, self.decoder
        state = super().embed(name)
        if size := decoder.hidden_size_per_layer_input:
            embedded = super().embed("embed_tokens_per_layer")
            require(build.ops[-1].matrix.rows >= build.ops[0].matrix.rows, "embeddings")
            inputs = build.linear(decoder, "per_layer_model_projection", state)
            build.scale(inputs, decoder.per_layer_model_projection_scale)
            self.norm(decoder, "per_layer_projection_norm", inputs, inputs.name, size)
            self._inputs = build.scale(build.add(inputs, embedded), decoder.per_layer_input_scale)
        return state

    def add_per_layer_input(self, layer: Any, index: int, state: Buffer) -> None:
        if size := layer.hidden_size_per_layer_input:
            build, inputs = self.build, self._inputs
            gates = build.linear(layer, "per_layer_input_gate", state)
            layer_input = build.gather("layer input", (inputs, index * size, size, inputs.width))
            build.gate(layer_input, gates, self.activation(layer))
            output = build.linear(layer, "per_layer_projection", layer_input, "output")
            self.add(state, self.norm(layer, "post_per_layer_input_norm", output))

    def add_experts(self, layer: Any, state: Buffer, output: Buffer) -> None:
        if not layer.enable_moe_block:
            return
        build = self.build
        router = self.part(layer, "router", "Router")
        self.norm(layer, "post_feedforward_layernorm_1", output, output.name)
        epsilon = self.epsilon(self.part(router, "norm", "RMSNorm"))  # which has no gains
        normed = build.norm(router.scale, "normed", state, state.width, epsilon)
        build.scale(normed, router.scalar_root_size)
        scores = build.linear(router, "proj", normed, "scores", sensitive=True)
        mixture = Mixture(build, scores, router.config.top_k_experts, True, router.per_expert_scale)
        experts = self.part(layer, "experts", "Experts")
        normed = self.norm(layer, "pre_feedforward_layernorm_2", state)
        mixed = mixture.gated(experts, normed, self.activation(experts))
        build.add(output, self.norm(layer, "post_feedforward_layernorm_2", mixed))
