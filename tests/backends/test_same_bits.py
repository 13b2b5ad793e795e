"""In both of our own backends, a token's logits have the same bits in any pass, and are right."""

import copy

import pytest
import torch

from tests.backends import bits
from tests.backends.cpu.families import FAMILIES, build
from tests.backends.cuda.harness import DEVICE

QUICK = {("llama", torch.float16), ("qwen3_5_moe_text", torch.float32)}  # under the interpreter
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * (DEVICE.type == "cuda")]


def cases():
    for family in *FAMILIES, "gemma3":
        for dtype in DTYPES:
            name = f"{family}-{dtype}"
            yield pytest.param("fused", family, dtype, id=f"fused-{name}")
            marks = () if (family, dtype) in QUICK else pytest.mark.slow
            yield pytest.param("graphs", family, dtype, id=f"graphs-{name}", marks=marks)


def error(logits, exact):
    return float((logits - exact).norm() / exact.norm())


@pytest.mark.parametrize(("name", "family", "dtype"), list(cases()))
def test_a_token_gets_the_same_bits_in_any_pass(name, family, dtype):
    if name == "graphs":
        pytest.importorskip("triton")
    model = build(family, dtype).to(DEVICE if name == "graphs" else "cpu")
    model.set_experts_implementation("eager")  # the other takes only some sizes
    with bits.backend_of(model, name) as backend:
        logits = bits.assert_same_in_any_pass(backend)
        assert not backend.use.advice
    exact = bits.plain_logits(copy.deepcopy(model).float())
    if dtype == torch.float32:
        assert error(logits, exact) < 1e-4
    else:  # each is one draw of the rounding errors
        assert error(logits, exact) < 1.5 * error(bits.plain_logits(model), exact)
