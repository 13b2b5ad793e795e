"""How many of our frames lie between a user's call and the model, on every path to a pass."""

import traceback
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import hf_hybrid_spec
from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.backends.cpu.decoder import FusedDecoder
from tests import tiny

PACKAGE = Path(hf_hybrid_spec.__file__).parent
TEXT = tiny.prompts(60)["input_ids"]


@pytest.fixture
def deepest(model, monkeypatch):
    """By the kind of pass, the most frames down to the compiled code or the model's forward."""
    depths, run = defaultdict(int), FusedDecoder.run

    def note(unseen_frames=0):
        stack = [f for f in traceback.extract_stack() if Path(f.filename).is_relative_to(PACKAGE)]
        names = {frame.name for frame in stack}
        kinds = {"make_if_due": "making the copy", "propose": "drafting", "_prefill": "prefill"}
        if "step" in names:  # and so not a probe of the backends
            kind = next((kind for name, kind in kinds.items() if name in names), "verifying")
            depths[kind] = max(depths[kind], len(stack) + unseen_frames)

    monkeypatch.setattr(FusedDecoder, "run", lambda *args: note(1) or run(*args))
    embeddings = model.get_input_embeddings()
    with tiny.vouching(), embeddings.register_forward_pre_hook(lambda *_: note()):
        yield depths


def two_calls(model, deepest, **options):
    """The second reuses the first one's prefix. The verdicts of probes are known by then."""
    for _ in range(2):
        deepest.clear()
        generator = HybridCandidateGenerator(cost=tiny.FLAT, **options)
        for length in 40, 60:
            ids = TEXT[:, :length]
            ours = model.generate(ids, max_new_tokens=8, candidate_generator=generator)
            assert ours.equal(model.generate(ids, max_new_tokens=8))
    assert generator.last_stats.reused_tokens
    return generator.last_stats.runner


def test_in_the_fused_decoder(model, deepest):
    with torch.no_grad():
        assert two_calls(model, deepest, sources=["suffix", "self"]) == "fused"
    assert deepest.keys() == {"prefill", "drafting", "verifying"}
    assert deepest["verifying"] <= 9 and deepest["drafting"] <= 10 and deepest["prefill"] <= 12


def test_in_the_models_own_forward(model, deepest):
    assert two_calls(model, deepest, fast_linear=False) == "trees"
    assert deepest.keys() == {"prefill", "verifying"}
    assert deepest["verifying"] <= 7 and deepest["prefill"] <= 14
