"""Other libraries' quantized weights, read in place."""

import copy

import bitsandbytes as bnb
import pytest
import torch
from optimum import quanto
from torch import nn

from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.backends.cpu import formats
from hf_hybrid_spec.backends.cpu.decoder import FusedDecoder
from hf_hybrid_spec.backends.cpu.kernels import gemm, native, structs
from hf_hybrid_spec.backends.cpu.pins import Pins
from tests import tiny
from tests.backends.cpu import families
from tests.backends.cpu.kernels.machine import each_width, threads  # noqa: F401
from tests.backends.cpu.schemes import SCHEMES, dequantized, quantize, repacked_forward  # noqa: F401
from tests.backends.cpu.test_fused_decoder import assert_close, chain, fuse, plain, text

HOST = native.CPUS.get(torch.backends.cpu.get_cpu_capability(), "baseline")
WIDE = {"hidden_size": 128, "intermediate_size": 192, "initializer_range": 0.08}


def multiplier(layer, dtype):
    pins = Pins(dtype)
    matrix = formats.matrix_of(pins, layer, layer.in_features)
    if matrix.type == structs.QUANTO_INT4_CPU and not native.host_cpu().startswith(HOST):
        pytest.skip("PyTorch packs these weights for the processor's own vector width")
    return lambda x: gemm.multiply(matrix, pins.dtype, x)


def layer_of(scheme, dtype, rows, columns, bias=False):
    torch.manual_seed(0)
    layer = nn.Linear(columns, rows, bias, dtype=dtype)
    layer.weight.data[::3] *= 0.002  # float16 rounds these as subnormal numbers
    return SCHEMES[scheme](layer)


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("dtype", native.DTYPES)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_weight_is_the_dequantizers(scheme, dtype):
    layer = layer_of(scheme, dtype, 192, 1152)
    got, expected = multiplier(layer, dtype)(torch.eye(1152)).T, dequantized(layer)
    assert got.equal(expected)


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize(("rows", "columns"), [(6, 96), (70, 160), (1, 32)])
@pytest.mark.parametrize("scheme", ["nf4 nested", "nf4 in blocks of 256", "bnb 8-bit"])
def test_blocks_may_run_across_rows_and_tiles_may_be_partial(scheme, rows, columns):
    layer = layer_of(scheme, torch.float32, rows, columns)
    assert multiplier(layer, torch.float32)(torch.eye(columns)).T.equal(dequantized(layer))


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_tokens_result_is_the_same_in_any_batch_and_on_any_threads(scheme):
    layer, x = layer_of(scheme, torch.bfloat16, 1024, 2304, bias=True), torch.randn(150, 2304)
    multiply = multiplier(layer, torch.bfloat16)
    with threads(1):
        whole = multiply(x)
    assert_close(whole, x @ dequantized(layer).T + layer.bias.data)
    with threads(3):
        for count in *range(1, 9), 13, 150:
            assert multiply(x[:count]).equal(whole[:count])


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize(("rows", "columns"), [(4, 70), (70, 4), (16, 1100), (1100, 16)])
def test_a_float32_adapter_of_any_shape_in_a_16_bit_model(rows, columns):
    weight, x = torch.randn(rows, columns), torch.randn(9, columns)
    matrix = formats.adapter_matrix(Pins(torch.bfloat16), weight, columns)
    for count in 1, 2, 9:
        assert_close(gemm.multiply(matrix, torch.bfloat16, x[:count]), x[:count] @ weight.T)


@pytest.mark.usefixtures("repacked_forward")
@pytest.mark.parametrize("dtype", native.DTYPES)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_generate_gives_the_tokens_of_the_dequantized_model(scheme, dtype):
    if "256" in scheme and bnb.functional.has_avx512bf16():
        pytest.skip("here bitsandbytes' own forward fails on blocks that are longer than a row")
    model, inputs = tiny.build(**WIDE, attention_bias=True).to(dtype), tiny.prompts(9, 4, 13)
    expected = quantize(model, scheme).generate(**inputs, max_new_tokens=40)
    generator = tiny.primed(expected)
    assert model.generate(**inputs, max_new_tokens=40, candidate_generator=generator).equal(
        expected
    )
    tiny.assert_speculated(generator, 40)
    assert generator.last_stats.runner == "fused"


@pytest.mark.parametrize("family", [n for n in (*families.FAMILIES, "gemma3") if "rope" not in n])
def test_every_family_mixes_quantized_layers_with_16_bit_ones(family):
    sizes = {"hidden_size": 192, "head_dim": 32, "intermediate_size": 128}
    model = families.build(family, torch.bfloat16, **sizes)
    oracle, decoder = quantize(model, "nf4"), fuse(model)
    assert decoder.weights.is_quantized
    assert decoder.matches(model)
    got = decoder.forward([chain(decoder.new_cache(), text(12))])[0]
    expected = plain(oracle, text(12)).logits[0]
    assert (got - expected).abs().max() < 1e-3 * expected.abs().max()


def test_the_check_leaves_the_weights_as_they_were():
    model = tiny.build(**WIDE).bfloat16()
    quantize(model, "nf4 nested")
    layer = model.model.layers[0].mlp.up_proj
    before = dequantized(layer)
    assert fuse(model).matches(model)
    assert layer.weight.quant_state.nested and dequantized(layer).equal(before)


def test_a_library_that_changes_its_layout_is_noticed(monkeypatch):
    model = tiny.build(**WIDE)
    quantize(model, "nf4")
    stock = bnb.matmul_4bit
    monkeypatch.setattr(bnb, "matmul_4bit", lambda *a, **k: stock(*a, **k).flip(-1))
    assert not fuse(model).matches(model)


@pytest.mark.parametrize("scheme", ["nf4", "nf4 nested", "bnb 8-bit", "quanto int8"])
def test_new_scales_are_never_served_old_keys(scheme):
    model, generator, inputs = tiny.build(**WIDE), HybridCandidateGenerator(), tiny.prompts(40)
    quantize(model, scheme)

    def reused():
        model.generate(**inputs, max_new_tokens=2, candidate_generator=generator)
        return generator.last_stats.reused_tokens

    assert [reused(), reused()] == [0, 39]
    weight = model.model.layers[0].self_attn.v_proj.weight
    state = getattr(weight, "quant_state", None)
    scales = (state.state2 or state).absmax if state else vars(weight).get("SCB")
    (weight._scale if scales is None else scales).data.mul_(2)
    assert reused() == 0


@pytest.mark.parametrize(
    ("options", "is_frozen", "reason"),
    [
        ({"weights": "qint8", "activations": "qint8"}, True, "activations are quantized"),
        ({"weights": "qfloat8"}, True, "quanto's qfloat8"),
        ({"weights": "qint2"}, True, "quanto's qint2"),
        ({"weights": "qint8"}, False, "`freeze`"),
    ],
)
def test_other_schemes_are_named(options, is_frozen, reason):
    model = tiny.build(**WIDE)
    quanto.quantize(model, **options)
    if is_frozen:
        quanto.freeze(model)
    assert reason in FusedDecoder.of(model)


def test_another_scheme_runs_its_own_forward_and_the_advice_says_so(inputs):
    model = tiny.build(**WIDE)
    quanto.quantize(model, weights="qfloat8")
    quanto.freeze(model)
    stats = tiny.assert_same(model, inputs)[1].last_stats
    assert stats.runner == "trees" and "quanto's qfloat8" in stats.advice[0]


def test_scales_of_the_wrong_size_are_refused():
    model = tiny.build(**WIDE)
    quantize(model, "nf4")
    state = model.model.layers[0].mlp.up_proj.weight.quant_state
    state.absmax = copy.deepcopy(state.absmax[:-1])
    assert "shape" in FusedDecoder.of(model)


def test_a_quantized_model_makes_no_copy_to_draft_with(inputs):
    model, generator = tiny.build(**WIDE), HybridCandidateGenerator(sources=("suffix", "self"))
    quantize(model, "bnb 8-bit")
    model.generate(**inputs, max_new_tokens=20, candidate_generator=generator)
    assert 'The source "self" was left out: the model is quantized.' in generator.last_stats.advice
