"""How many of our frames lie between a user's call and the model, on every path to a pass."""

import sys
import traceback
from collections import defaultdict
from pathlib import Path

import pytest

import hf_hybrid_spec
from hf_hybrid_spec import HybridCandidateGenerator
from hf_hybrid_spec.backends.cpu.decoder import FusedDecoder
from tests import tiny

PACKAGE = Path(hf_hybrid_spec.__file__).parent
TEXT = tiny.prompts(60)["input_ids"]
KINDS = {"propose": "drafting", "_prefill": "prefill"}  # by a function that is on the stack


@pytest.fixture
def deepest(model):
    """By the kind of pass, the most frames down to the compiled code or the model's forward.

    A profiler sees those calls, since a hook or a wrapper would change how the model runs.
    """
    depths = defaultdict(int)
    passes = {FusedDecoder.run.__code__, type(model.model.layers[0].mlp).forward.__code__}

    def note(frame, event, _):
        if event != "call" or frame.f_code not in passes:
            return
        stack = traceback.extract_stack(frame)
        names = [f.name for f in stack if Path(f.filename).is_relative_to(PACKAGE)]
        if "step" in names:  # and so not a probe of the backends
            kind = next((kind for name, kind in KINDS.items() if name in names), "verifying")
            depths[kind] = max(depths[kind], len(names))

    sys.setprofile(note)
    yield depths
    sys.setprofile(None)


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
    assert two_calls(model, deepest, sources=["suffix", "self"]) == "fused"
    assert deepest.keys() == {"prefill", "drafting", "verifying"}
    assert deepest["verifying"] <= 9 and deepest["drafting"] <= 10 and deepest["prefill"] <= 12


def test_in_the_models_own_forward(model, deepest):
    assert two_calls(model, deepest, fast_linear=False) == "trees"
    assert deepest.keys() == {"prefill", "verifying"}
    assert deepest["verifying"] <= 7 and deepest["prefill"] <= 14
