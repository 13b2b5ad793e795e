"""Llama, whose steps the other families override."""

import sys
from typing import Any, ClassVar

from torch import Tensor, nn

from hf_hybrid_spec.backends.cpu.builder import Builder, Cached
from hf_hybrid_spec.backends.cpu.kernels import structs
from hf_hybrid_spec.backends.cpu.mixture import Mixture
from hf_hybrid_spec.backends.cpu.program import LOGITS, Buffer
from hf_hybrid_spec.backends.cpu.rotary import Rotary
from hf_hybrid_spec.backends.modules import Unsupported, child
from hf_hybrid_spec.target import compat, taps

FULL, SLIDING = "full_attention", "sliding_attention"
_ACTIVATIONS = {
    nn.SiLU: structs.SILU,
    compat.activation("silu"): structs.SILU,
    compat.activation("gelu_pytorch_tanh"): structs.GELU,
    compat.activation("gelu_new"): structs.GELU,
}


class Llama:
    """Reads one model. A family's class has the name that the model's classes begin with."""

    # The types of layer that its masks tell apart. With none, one mask with any window serves all.
    layer_types: ClassVar[tuple[str, ...]] = (FULL,)
    gain_offset = 0.0  # what its norms add to their gains
    head_norms: ClassVar[tuple[str, ...]] = ()  # of the queries and the keys, if it has them
    output_norm = "norm"
    attention_output = "o_proj"
    has_position_axes = False  # whether it takes three positions a token, which for text are equal

    def __init__(self, build: Builder, model: Any, decoder: Any) -> None:
        self.build = build
        self.model = model
        self.decoder = decoder
        self.config = decoder.config
        self.is_wrapped = model._modules.get("model") is not decoder  # as by a vision model
        self.aliases: dict[int, int] = {}  # tokens that are embedded as another is
        count = self.config.num_hidden_layers
        self.kinds = getattr(self.config, "layer_types", None) or [None] * count
        self.windows = self._windows()
        self.rotaries = self.read_rotaries(self.part(decoder, "rotary_emb", "RotaryEmbedding"))
        state = self.embed()
        for index, name in zip(range(count), list(decoder.layers._modules)[:count], strict=True):
            build.offer(index, state)
            self.layer(self.part(decoder.layers, name, "DecoderLayer"), index, state)
        build.offer(count, state)
        normed = self.norm(decoder, self.output_norm, state)
        build.offer(taps.OUTPUT, normed, is_lasting=False)
        self.logits = build.linear(model, "lm_head", normed, LOGITS)

    def finish(self, logits: Tensor) -> None:
        """Changes the output layer's result in place, in a family that caps or scales it."""

    def read_rotaries(self, module: Any) -> dict[Any, Rotary]:
        """The rotary table for each type of layer."""
        return dict.fromkeys(self.kinds, Rotary.of(module))

    def embed(self) -> Buffer:
        return self.build.embed(child(self.decoder, "embed_tokens", nn.Embedding), "state")

    def layer(self, layer: Any, index: int, state: Buffer) -> None:
        """Writes one decoder layer, which adds to `state`, the residual stream."""
        self.add(state, self.mix_tokens(layer, index, self.norm(layer, "input_layernorm", state)))
        normed = self.norm(layer, "post_attention_layernorm", state)
        self.add(state, self.feed_forward(layer, normed))

    def add(self, state: Buffer, output: Buffer) -> None:
        self.build.add(state, output)

    def mix_tokens(self, layer: Any, index: int, source: Buffer) -> Buffer:
        attention = self.part(layer, "self_attn", "Attention")
        queries, keys, values = self.project(attention, source)
        cached = self.cache(attention, index, keys, values)
        attended = self.attend(attention, index, queries, cached)
        return self.build.linear(attention, self.attention_output, attended, "output")

    def project(self, attention: Any, source: Buffer) -> list[Buffer]:
        return [self.build.linear(attention, f"{name}_proj", source) for name in "qkv"]

    def cache(self, attention: Any, index: int, keys: Buffer, values: Buffer) -> Cached:
        self.position(attention, index, keys, is_keys=True)
        return self.build.store(keys, values, attention.head_dim, self.windows[index])

    def attend(self, attention: Any, index: int, queries: Buffer, cached: Cached) -> Buffer:
        self.position(attention, index, queries, is_keys=False)
        return self.build.attend(queries, cached, attention.scaling, self.sinks(attention))

    def position(self, attention: Any, index: int, heads: Buffer, is_keys: bool) -> None:
        if self.head_norms:
            self.norm(attention, self.head_norms[is_keys], heads, heads.name, attention.head_dim)
        if table := self.rotary(attention, index, is_keys):
            self.build.rope(heads, attention.head_dim, table)

    def rotary(self, attention: Any, index: int, is_keys: bool) -> Rotary | None:
        return self.rotaries[self.kinds[index]]

    def sinks(self, attention: Any) -> Tensor | None:
        return None

    def feed_forward(self, layer: Any, source: Buffer) -> Buffer:
        return self.mlp(self.part(layer, "mlp", "MLP"), source)

    def mlp(self, mlp: Any, source: Buffer) -> Buffer:
        gates = self.build.linear(mlp, "gate_proj", source)
        hidden = self.build.linear(mlp, "up_proj", source)
        self.build.gate(hidden, gates, self.activation(mlp))
        return self.build.linear(mlp, "down_proj", hidden, "output")

    def experts(self, block: Any, source: Buffer) -> Buffer:
        """Writes the router of a sparse block, and the experts that it picks from."""
        router = self.part(block, "gate", "TopKRouter")
        experts = self.part(block, "experts", "Experts")
        matrix = self.build.matrix(router.weight, None, source.width)
        scores = self.build.multiply(matrix, "scores", source, sensitive=True)
        mixture = Mixture(self.build, scores, router.top_k, getattr(router, "norm_topk_prob", True))
        return mixture.gated(experts, source, self.activation(experts))

    def norm(
        self, parent: Any, name: str, source: Buffer, out: str = "normed", size: int = 0
    ) -> Buffer:
        """Applies the norm `name` of `parent` to whole rows, or to each `size` floats of them."""
        norm = self.part(parent, name, "RMSNorm")
        epsilon = self.epsilon(norm)
        gains = norm._parameters["weight"] if vars(norm).get("with_scale", True) else None
        return self.build.norm(gains, out, source, size or source.width, epsilon, self.gain_offset)

    def epsilon(self, norm: Any) -> float:
        return norm.eps if "eps" in vars(norm) else norm.variance_epsilon

    def activation(self, parent: Any, name: str = "act_fn") -> int:
        return _ACTIVATIONS[type(child(parent, name, *_ACTIVATIONS))]

    def part(self, parent: Any, name: str, suffix: str) -> Any:
        """The checked submodule, which must be of the family's class with this suffix."""
        source = sys.modules[type(self.decoder).__module__]
        prefix = type(self).__name__
        kind = vars(source).get(f"{prefix}Text{suffix}") or getattr(source, prefix + suffix)
        if kind.__module__ != source.__name__:
            raise Unsupported(f"class {prefix}{suffix} is replaced")
        return child(parent, name, kind)

    def _windows(self) -> list[int]:
        """Each layer's sliding window, or 0 if it has none.

        A layer's cache follows the config, so the config must agree with the layer's mask.
        """
        window = getattr(self.config, "sliding_window", None) or 0
        default = SLIDING if window else FULL
        kinds = [kind or default for kind in self.kinds]
        if window < 0 or not set(kinds) <= set(self.layer_types or [default]):
            raise Unsupported("the model has unknown layer types")
        return [window if kind == SLIDING else 0 for kind in kinds]


class SmolLM3(Llama):
    layer_types = FULL, SLIDING

    def rotary(self, attention: Any, index: int, is_keys: bool) -> Rotary | None:
        return super().rotary(attention, index, is_keys) if attention.use_rope else None
