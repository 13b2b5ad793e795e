"""The popular families and a seeded sample of the sweep that `make test-models` runs whole."""

import random

import pytest

from tests.zoo import building, sweep

POPULAR = [
    *(("image", kind) for kind in ("gemma4", "glm4v", "qwen2_vl", "qwen3_vl_moe", "smolvlm")),
    *(("causal", kind) for kind in ("gpt_oss", "llama4", "phi3")),
    ("seq2seq", "m2m_100"),
    ("speech", "moonshine"),
]


@pytest.mark.parametrize(("task", "kind"), POPULAR)
def test_a_popular_family(task, kind):
    verdict = sweep.check(task, kind)
    assert verdict.kind == sweep.FASTER, verdict.detail


@pytest.mark.filterwarnings("ignore::hf_hybrid_spec.FallbackWarning")
def test_a_sample_of_all_types(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # as `make test-models`
    cases = random.Random(0).sample(building.all_types(), 12)
    verdicts = {case: sweep.check(*case) for case in cases}
    assert not {case: verdict for case, verdict in verdicts.items() if verdict.kind in sweep.FAULTS}
    assert sum(verdict.kind == sweep.FASTER for verdict in verdicts.values()) >= 6
