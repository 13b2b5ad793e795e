"""The matmuls and the other small kernels, each against PyTorch in float64."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.backends.cuda.harness import DEVICE

pytest.importorskip("triton")
from hf_hybrid_spec.backends.cuda.kernels import interpreter, sums
from hf_hybrid_spec.backends.cuda.kernels.experts import Routing
from hf_hybrid_spec.backends.cuda.kernels.projections import Projection, Projector
from hf_hybrid_spec.backends.cuda.plan import BANDS
from hf_hybrid_spec.backends.cuda.stand_ins.linear import four_bit_projection
from hf_hybrid_spec.backends.lora import LowRankUpdate

pytestmark = pytest.mark.kernels
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * (DEVICE.type == "cuda")]
ROWS = 1, 17, 65, 513  # one of each band
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def drawn(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(DEVICE, dtype)


def assert_close(got, exact, dtype):
    """Within a few roundings of the result."""
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5) * float(exact.abs().max())
    torch.testing.assert_close(got.double(), exact, atol=tolerance, rtol=0)


def assert_steady(run, exact, inputs):
    """The last row is right, and has the same bits in a pass of each band.

    A GPU whose tiles disagree may fail this, and still get the same bits from the tiles it keeps.
    """
    projector = Projector(DEVICE, BANDS)
    results = [run(projector, inputs[-rows:].clone()) for rows in ROWS]
    assert_close(results[-1], exact(inputs.double()), inputs.dtype)
    assert all(result[-1].equal(results[0][-1]) for result in results)


@each_dtype
@pytest.mark.parametrize("form", ["three with biases", "transposed", "few columns", "two adapters"])
def test_linear_layers(form, dtype):
    depth = 1100 if form in ("few columns", "two adapters") else 300
    layers = [Projection(drawn(70, depth, dtype=dtype), dtype, dtype)]
    if form == "three with biases":
        weights = [drawn(columns, depth, dtype=dtype) for columns in (70, 1, 19)]
        layers = [Projection(w, dtype, dtype, drawn(len(w), dtype=dtype)) for w in weights]
    elif form == "transposed":
        layers = [layers[0]._replace(weight=drawn(depth, 70, dtype=dtype).T)]
    elif form == "two adapters":
        updates = [LowRankUpdate(drawn(rank, depth), drawn(70, rank), 1 / rank) for rank in (3, 8)]
        layers = [layers[0]._replace(updates=updates)]

    def exact(inputs):
        results = []
        for weight, _, _, bias, updates in layers:
            merged = weight.double() + sum(scale * up @ down for down, up, scale in updates)
            results.append(inputs @ merged.T + (0 if bias is None else bias))
        return torch.cat(results, 1)

    def run(projector, inputs):
        return torch.cat(projector.each(inputs, layers), 1)

    assert_steady(run, exact, drawn(ROWS[-1], depth, dtype=dtype))


@each_dtype
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_a_gated_pair(activation, dtype):
    gate, up = (
        Projection(drawn(40, 300, dtype=dtype, seed=seed) / 8, dtype, dtype) for seed in (1, 2)
    )

    def exact(inputs):
        gates = inputs @ gate.weight.double().T
        is_silu = activation == "silu"
        gates = functional.silu(gates) if is_silu else functional.gelu(gates, approximate="tanh")
        return gates * (inputs @ up.weight.double().T)

    def run(projector, inputs):
        return projector.gated(inputs, gate, up, activation)

    assert_steady(run, exact, drawn(ROWS[-1], 300, dtype=dtype))


@each_dtype
@pytest.mark.parametrize(
    "options",
    [
        {"compress_statistics": False},
        {"compress_statistics": True, "quant_storage": torch.bfloat16},
        {"quant_type": "fp4", "blocksize": 128},  # whose blocks cross from row to row
    ],
)
def test_four_bits_are_read_as_bitsandbytes_dequantizes_them(options, dtype):
    bnb = pytest.importorskip("bitsandbytes")
    layer, weight = bnb.nn.Linear4bit(320, 70, compute_dtype=dtype), drawn(70, 320, dtype=dtype)
    options = {"quant_type": "nf4", **options}
    layer.weight = bnb.nn.Params4bit(weight.cpu(), False, module=layer, **options)
    layer.to(DEVICE)
    weight = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state).double()

    def run(projector, inputs):
        return projector.each(inputs, [four_bit_projection(inputs, layer)])[0]

    with torch.no_grad():
        inputs = drawn(ROWS[-1], 320, dtype=dtype)
        assert_steady(run, lambda inputs: inputs @ weight.T + layer.bias, inputs)


@pytest.mark.parametrize(("shape", "axis"), [((5, 3000), 1), ((4, 7, 33), 1), ((3, 1), 1)])
def test_a_sum_along_an_axis(shape, axis):
    inputs = drawn(*shape)
    result = sums.along(inputs, axis, torch.float32, divisor=3)
    assert_close(result, inputs.double().sum(axis) / 3, torch.float32)
    assert sums.along(inputs[-1:], axis, torch.float32, divisor=3).equal(result[-1:])


def route(chosen, real, experts=6):
    real = torch.tensor([real], dtype=torch.int32, device=DEVICE)
    return Routing(Projector(DEVICE, BANDS), chosen.to(DEVICE), experts, real)


@each_dtype
def test_experts_take_any_crowd_of_tokens_and_no_padding(dtype):
    """Expert 2 takes several tiles, 5 takes no token, and 6 stands for none."""
    chosen = torch.stack([torch.full((300,), 2), torch.tensor([0, 1, 3, 4, 6]).repeat(60)], 1)
    inputs, shares = drawn(300, 40, dtype=dtype), drawn(300, 2, dtype=dtype)
    weights, bias = drawn(6, 24, 40, dtype=dtype), drawn(6, 24, dtype=dtype)

    def run(count, real):
        routing = route(chosen[:count], real)
        return routing.mix(routing.multiply(inputs[:count], weights, bias), shares[:count], dtype)

    known = chosen.clamp(max=5)
    exact = torch.einsum("td,tced->tce", inputs.double(), weights[known].double()) + bias[known]
    exact = (exact * (shares * (chosen < 6).to(DEVICE))[:, :, None]).sum(1)
    exact[290:] = 0
    result = run(300, 290)
    assert_close(result, exact, dtype)
    assert run(3, 3).equal(result[:3])


@pytest.mark.skipif(DEVICE.type == "cuda", reason="only the interpreter shows the loads")
def test_each_needed_expert_is_read_once(monkeypatch):
    weights, reads, check = drawn(6, 24, 40), Counter(), interpreter._checked

    def count(name, extents, original, pointers, *rest):
        if name == "create_masked_load":
            mask = np.broadcast_to(rest[0].data, pointers.data.shape) != 0
            offsets = pointers.data[mask].astype(np.int64) - weights.data_ptr()
            inside = offsets[(offsets >= 0) & (offsets < weights.nbytes)]
            reads.update((inside // weights[0].nbytes).tolist())
        return check(name, extents, original, pointers, *rest)

    monkeypatch.setattr(interpreter, "_checked", count)
    chosen = torch.tensor([[0, 3], [3, 4], [0, 4], [4, 3], [1, 2]])  # the last token is padding
    route(chosen, 4).multiply(drawn(5, 40), weights, None, "silu")
    assert reads == dict.fromkeys([0, 3, 4], weights[0].numel())
