"""Qwen3.5, its mixture and Qwen3-Next: gated delta nets, and a few layers of gated attention."""

from typing import Any

from hf_hybrid_spec.backends.cpu.families.llama import FULL
from hf_hybrid_spec.backends.cpu.families.qwen import Qwen3Moe
from hf_hybrid_spec.backends.cpu.kernels.structs import SIGMOID, SILU
from hf_hybrid_spec.backends.cpu.program import Buffer
from hf_hybrid_spec.backends.modules import Unsupported

LINEAR = "linear_attention"


class Qwen3_5(Qwen3Moe):
    layer_types = FULL, LINEAR
    gain_offset = 1.0
    has_position_axes = True

    def mix_tokens(self, layer: Any, index: int, source: Buffer) -> Buffer:
        if self.kinds[index] == LINEAR:
            return self.delta_net(self.part(layer, "linear_attn", "GatedDeltaNet"), index, source)
        build = self.build
        attention = self.part(layer, "self_attn", "Attention")
        pairs, keys, values = self.project(attention, source)
        size = attention.head_dim
        cached = self.cache(attention, index, keys, values)
        queries = build.gather("queries", (pairs, 0, size, 2 * size))
        gates = build.gather("gates", (pairs, size, size, 2 * size))
        attended = build.gate(self.attend(attention, index, queries, cached), gates, SIGMOID)
        return build.linear(attention, "o_proj", attended, "output")

    def delta_net(self, net: Any, index: int, source: Buffer) -> Buffer:
        build = self.build
        norm = self.part(net, "norm", "RMSNormGated")
        if not {net.activation, getattr(norm, "activation", "silu")} <= {"silu", "swish"}:
            raise Unsupported("a delta net has an unknown activation")
        projections, output_gates, gates = self.project_for_delta_net(net, source)
        convolved = build.convolve(net, "conv1d", index, projections, SILU)
        out = build.recur(net, index, convolved, gates)
        build.norm(norm.weight, out.name, out, net.head_v_dim, norm.variance_epsilon)
        return build.linear(net, "out_proj", build.gate(out, output_gates, SILU), "output")

    def project_for_delta_net(self, net: Any, source: Buffer) -> tuple[Buffer, Buffer, Buffer]:
        """Returns the joined queries, keys and values, the output's gates, and beta and decay."""
        projections = self.build.linear(net, "in_proj_qkv", source)
        gates = self.build.linear(net, "in_proj_z", source)
        beta = self.build.linear(net, "in_proj_b", source)
        decay = self.build.linear(net, "in_proj_a", source)
        pieces = ((buffer, 0, buffer.width, buffer.width) for buffer in (beta, decay))
        return projections, gates, self.build.gather("beta and decay", *pieces)

    def experts(self, block: Any, source: Buffer) -> Buffer:
        """One more expert takes every token, behind a gate of its own."""
        build = self.build
        routed = super().experts(block, source)
        gate = build.linear(block, "shared_expert_gate", source)
        shared = self.mlp(self.part(block, "shared_expert", "MLP"), source)
        return build.add(routed, build.gate(shared, gate, SIGMOID))


class Qwen3_5Moe(Qwen3_5):
    pass


class Qwen3Next(Qwen3_5):
    has_position_axes = False

    def project_for_delta_net(self, net: Any, source: Buffer) -> tuple[Buffer, Buffer, Buffer]:
        """Its projections are joined, and ordered by key head."""
        large = self.build.linear(net, "in_proj_qkvz", source)
        small = self.build.linear(net, "in_proj_ba", source)
        gather = self.build.gather
        group = net.num_v_heads // net.num_k_heads
        key, values = net.head_k_dim, group * net.head_v_dim
        spans = (0, key), (key, key), (2 * key, values), (2 * key + values, values)
        *projections, gates = ((large, start, size, 2 * (key + values)) for start, size in spans)
        pieces = ((small, start, group, 2 * group) for start in (0, group))
        return (
            gather("projections", *projections),
            gather("gates", gates),
            gather("beta and decay", *pieces),
        )
