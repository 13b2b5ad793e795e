"""Equality on CUDA, in float32. `make gpu-check-tiny` runs these on the CPU, lest they rot."""

import os
from contextlib import nullcontext

import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import CompileConfig

from tests import tiny
from tests.device import cases

DEVICE = os.environ.get("GPU_CHECK_DEVICE", "cuda")
IS_CUDA = DEVICE == "cuda"
pytestmark = [
    pytest.mark.skipif(IS_CUDA and not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("own_forward"),
]


def check(name, **asked):
    return cases.check(cases.CASES[name], torch.device(DEVICE), lambda m: m.to(DEVICE), **asked)


@pytest.mark.parametrize("name", cases.CASES)
def test_it_gives_the_tokens_of_the_cpu(name):
    assert check(name).runner == ("chains" if name == "chains" else "trees")


def test_one_seeded_row_gives_plain_samplings_tokens(inputs):
    inputs = {name: value.to(DEVICE) for name, value in inputs.items()}
    model, options = tiny.build().to(DEVICE), {"do_sample": True, "temperature": 0.3, "top_k": 20}
    torch.manual_seed(0)
    plain = model.generate(**inputs, **options, max_new_tokens=30)
    generator = tiny.primed(plain, fast_linear=IS_CUDA)
    tiny.assert_same(model, inputs, generator, **options)
    assert generator.last_stats.runner == "trees"


def test_trees_need_no_unfused_attention(batch):
    batch = {name: value.to(DEVICE) for name, value in batch.items()}
    model = tiny.build(hidden_size=256, initializer_range=0.05).to(DEVICE, torch.bfloat16)
    fused = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with sdpa_kernel(fused) if IS_CUDA else nullcontext():
        plain = model.generate(**batch, max_new_tokens=30)
        generator = tiny.primed(plain, fast_linear=False)
        tiny.assert_same_up_to_a_tie(model, batch, generator)
    assert generator.last_stats.runner == "trees"


@pytest.mark.parametrize("name", ["greedy", "a sampled batch"])
def test_compiled_passes_are_replayed_as_cuda_graphs(name):
    config = CompileConfig(fullgraph=True, **{} if IS_CUDA else {"backend": "eager", "mode": None})
    config._compile_all_devices = True
    counters.clear()
    assert check(name, cache_implementation="static", compile_config=config).runner == "static"
    assert not counters["inductor"]["cudagraph_skips"]
