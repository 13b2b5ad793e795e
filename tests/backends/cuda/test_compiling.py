"""The interpreter accepts much that the compiler refuses, so each kernel is also compiled."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")
from tests.backends.cuda.compile_kernels import GPUS  # noqa: E402

pytestmark = pytest.mark.slow
PIPELINED = {"attend", "multiply", "multiply_gated", "_multiply"}
OTHERS = {"_rotate", "_store", "_normalize", "_add_up", "_sort", "_mix"}
OTHERS |= {"_convolve", "_recall", "_keep"}


@pytest.mark.parametrize("capability", GPUS)
def test_the_kernels_compile_within_a_gpus_shared_memory(capability):
    if capability == 120 and triton.__version__.startswith("3.2."):
        pytest.skip("this Triton is older than that GPU")
    command = [sys.executable, "-m", "tests.backends.cuda.compile_kernels", str(capability)]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True)
    kernels = json.loads(output.splitlines()[-1])
    assert {name for name, *_ in kernels} == {*PIPELINED, "multiply_four_bits", *OTHERS}
    for name, shared, has_tensor_cores, loads_ahead in kernels:
        assert shared <= 1024 * GPUS[capability][1], name
        assert has_tensor_cores == (name not in OTHERS), name
        assert loads_ahead == (name in PIPELINED), name
