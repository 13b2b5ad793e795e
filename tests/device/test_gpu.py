"""Equality on CUDA, in float32. `make gpu-check-tiny` runs these on the CPU, lest they rot."""

import os
from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_hybrid_spec.backends import table
from hf_hybrid_spec.machine.interpreting import SWITCH
from tests import tiny
from tests.device import cases

DEVICE = os.environ.get("GPU_CHECK_DEVICE", "cuda")
IS_CUDA = DEVICE == "cuda"
pytestmark = [
    pytest.mark.skipif(IS_CUDA and not torch.cuda.is_available(), reason="needs a GPU"),
]


@pytest.fixture(params=["graphs", "trees"])
def runner(request, monkeypatch):
    names = {request.param, "trees", "chains"}
    monkeypatch.setattr(table, "BACKENDS", [each for each in table.BACKENDS if each.name in names])
    if not IS_CUDA:
        monkeypatch.setenv(SWITCH, "1")
    return request.param


ON_DEVICE = torch.device(DEVICE, 0 if IS_CUDA else None), lambda model: model.to(DEVICE)


@pytest.mark.parametrize("name", cases.CASES)
def test_it_gives_the_tokens_of_the_cpu(name, runner):
    stats = cases.check(cases.CASES[name], *ON_DEVICE)
    assert stats.runner == ("chains" if (name, runner) == ("chains", "trees") else runner)


def test_one_seeded_row_gives_plain_samplings_tokens(runner):
    assert cases.check_seeded_row(*ON_DEVICE).runner == runner


def test_a_mix_of_jobs_gives_the_tokens_of_the_cpu(runner):
    pytest.importorskip("llguidance")
    assert cases.check_mixed_jobs(*ON_DEVICE).runner == runner


def test_bfloat16_needs_no_unfused_attention(batch, runner):
    batch = {name: value.to(DEVICE) for name, value in batch.items()}
    model = tiny.build(hidden_size=256, initializer_range=0.05).to(DEVICE, torch.bfloat16)
    fused = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with sdpa_kernel(fused) if IS_CUDA else nullcontext():
        plain = model.generate(**batch, max_new_tokens=30)
        generator = tiny.primed(plain, fast_linear=False)
        tiny.assert_same_up_to_a_tie(model, batch, generator)
    assert generator.last_stats.runner == runner
