import numpy as np
import pytest
import torch

from hf_hybrid_spec.backends.cpu import quantized
from hf_hybrid_spec.backends.cpu.feed import Feed
from hf_hybrid_spec.backends.cpu.kernels import native, structs
from hf_hybrid_spec.backends.cpu.kernels.structs import Matrix, OpKind
from hf_hybrid_spec.backends.cpu.program import LOGITS, Buffer, Op, assemble
from tests.backends.cpu.families import FAMILIES, build
from tests.backends.cpu.kernels.machine import each_width, threads  # noqa: F401
from tests.backends.cpu.test_fused_decoder import (
    chain,
    fuse,
    prefilled,
    random_tree,
    text,
)


def rounded(weights, stretch=None):
    """The bytes of a matrix's 4-bit copy."""
    library, (rows, columns) = native.library(weights.dtype), weights.shape
    stretch = torch.ones(columns) if stretch is None else stretch
    stretch = torch.nn.functional.pad(stretch, (0, -columns % 32))
    data = np.zeros(library.int4_bytes(rows, columns), np.uint8)
    matrix = Matrix(weights.data_ptr(), rows=rows, columns=columns)
    operands = matrix.packed(), stretch.data_ptr(), data.ctypes.data
    library.round_to_int4(native.openmp(), torch.get_num_threads(), *operands)
    return data


def unpacked(data, rows, columns):
    """The stretched weights and the input's factors, by the layout that csrc/int4.h describes."""
    lanes = 16 if "v4" in native.host_cpu() else 8 if "v3" in native.host_cpu() else 4
    steps, groups = -(-columns // 32), -(-rows // lanes)
    block = np.dtype([("nibbles", "u1", (4, lanes, 4)), ("grid", "u2", lanes)])
    blocks = np.frombuffer(data, block, groups * steps, steps * 128).reshape(groups, steps)
    halves = np.stack([blocks["nibbles"] & 15, blocks["nibbles"] >> 4], 2)
    nibbles = halves.transpose(0, 4, 1, 2, 3, 5).reshape(groups, lanes, steps, 32)
    grid = blocks["grid"].transpose(0, 2, 1)[..., None].astype(int)
    scale = 2.0 ** ((grid >> 11) - 24) * (1 + (grid >> 6 & 31) / 32)
    weights = (scale * (nibbles - (grid & 63) / 4)).reshape(groups * lanes, -1)
    factors = np.frombuffer(data, "f4", steps * 32)
    return torch.tensor(weights[:rows]), torch.tensor(factors)


def multiplied(data, rows, x):
    """By a program that embeds each token as a row of `x`, and multiplies."""
    decoder, inputs = fuse(build(vocab_size=rows)), Buffer("x", x.shape[1])
    matrix = Matrix(data.ctypes.data, 0, structs.INT4, rows, x.shape[1])
    ops = (
        Op(OpKind.EMBED, inputs, matrix=Matrix(x.data_ptr(), 0, 0, *x.shape), settings=(1.0,)),
        Op(OpKind.MATMUL, Buffer(LOGITS, rows), inputs, matrix),
    )
    return decoder.run(assemble(ops, 4), [chain(decoder.new_cache(), list(range(len(x))))])[0]


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize(("rows", "columns"), [(37, 70), (600, 256)])
def test_the_matmul_is_that_of_the_rounded_weights_and_inputs(rows, columns):
    torch.manual_seed(0)
    weights, stretch = torch.randn(rows, columns), 0.5 + torch.rand(columns)
    weights[0], weights[1] = 1, 0  # with inputs that are all alike, the largest sums there can be
    with threads(2):
        data = rounded(weights, stretch)
        exact, factors = unpacked(data, rows, columns)
        for tokens in *range(1, 10), 19:
            x = torch.randn(tokens, columns)
            x[0] = -stretch
            steps = (torch.nn.functional.pad(x, (0, -columns % 32)) * factors).unflatten(
                1, (-1, 32)
            )
            largest = steps.abs().amax(2, True)
            inputs = (
                (steps * (largest.new_tensor(127) / largest)).round() * largest / 127
            ).flatten(1)
            expected = (inputs.double() @ exact.T).float()
            torch.testing.assert_close(multiplied(data, rows, x), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("dtype", native.DTYPES)
@pytest.mark.parametrize("size", [1e-4, 0.02, 30])
def test_rounding_is_nearer_than_a_grid_from_the_least_weight_to_the_greatest(dtype, size):
    torch.manual_seed(0)
    weights = (size * torch.randn(50, 128)).to(dtype)
    got, blocks = unpacked(rounded(weights), 50, 128)[0], weights.double().view(50, 4, 32)
    least, most = blocks.aminmax(dim=2, keepdim=True)
    step = (most - least) / 15
    plain = ((blocks - least) / step).round() * step + least
    assert (got - weights).norm() < (plain - blocks).norm() < 0.085 * blocks.norm()


def test_weights_that_are_not_finite_spoil_only_their_own_rows():
    weights = torch.randn(40, 64)
    clean = unpacked(rounded(weights), 40, 64)[0]
    weights[0, 3], weights[1, 40] = torch.nan, torch.inf
    assert unpacked(rounded(weights), 40, 64)[0][2:].equal(clean[2:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", [*FAMILIES, "gemma3"])
def test_the_copys_logits_are_near_the_models(family, dtype):
    decoder = fuse(build(family, dtype, initializer_range=0.06))
    copy, cache = quantized.QuantizedCopy(decoder, text(40)), prefilled(decoder, text(20))
    feeds = [Feed(cache, *random_tree(30, 1), 20)]
    exact, got = decoder.forward(feeds)[0], decoder.run(copy.program(decoder), feeds)[0]
    assert 0 < (got - exact).norm() < 0.5 * exact.norm()  # unrelated logits would give 1.4


def test_the_likeliest_logits_come_from_the_exact_output_layer():
    model = build(vocab_size=3001, initializer_range=0.5, attention_bias=False, mlp_bias=False)
    for layer in model.model.layers:  # so that only the output layer's rounding is left
        layer.mlp.down_proj.weight.data.zero_()
        layer.self_attn.o_proj.weight.data.zero_()
    decoder = fuse(model)
    copy, feeds = quantized.QuantizedCopy(decoder, text(40)), [chain(decoder.new_cache(), text(9))]
    exact, got = decoder.forward(feeds)[0], decoder.run(copy.program(decoder), feeds)[0]
    best = got.argmax(1, True)
    torch.testing.assert_close(got.gather(1, best), exact.gather(1, best), rtol=0, atol=1e-3)
    assert (got - exact).abs().median() > 0.05


def test_columns_that_meet_large_activations_are_rounded_more_finely(monkeypatch):
    model = build("qwen3", hidden_size=128, tie_word_embeddings=False)
    for name, gains in model.named_parameters():
        if "layernorm" in name:
            gains.data[::32] *= 12
            gains.data /= 3
    decoder = fuse(model)
    feeds = [chain(prefilled(decoder, text(20)), text(60, 1))]

    def error():
        copy = quantized.QuantizedCopy(decoder, text(40))
        return (decoder.run(copy.program(decoder), feeds)[0] - decoder.forward(feeds)[0]).norm()

    informed = error()
    monkeypatch.setattr(quantized, "_FLOOR", 1e9)  # every column then counts alike
    assert informed < 0.8 * error()


def test_a_tree_may_be_run_in_parts_while_the_cache_grows():
    decoder, (tokens, parents) = fuse(build()), random_tree(300, 3)
    cache = prefilled(decoder, text(5))
    parts = [
        decoder.forward([Feed(cache, tokens[:end], parents[:end], 5, done, done)])[0]
        for done, end in ((0, 4), (4, 5), (5, 300))
    ]
    assert torch.cat(parts).equal(decoder.forward([Feed(cache, tokens, parents, 5)])[0])
    cache.keep([])
    with pytest.raises(ValueError, match="done"):
        decoder.forward([Feed(cache, tokens, parents, 5, 4, 4)])


def test_the_copy_takes_four_and_a_half_bits_a_weight():
    decoder = fuse(
        build(dtype=torch.bfloat16, hidden_size=768, head_dim=128, intermediate_size=1024)
    )
    assert 4.5 < 16 * quantized.bytes_of_copy(decoder) / quantized.bytes_of_original(decoder) < 4.6
