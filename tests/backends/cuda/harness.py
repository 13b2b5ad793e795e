"""These tests run on CUDA where there is one, and otherwise on the CPU under the interpreter."""

import torch

from hf_hybrid_spec.backends.cuda.pool import Pool
from hf_hybrid_spec.target.knowledge import knowledge_of
from tests import tiny

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def build(architecture="llama", **changes):
    return tiny.build(architecture, **changes).to(DEVICE)


def prompts(*lengths, **options):
    return {name: value.to(DEVICE) for name, value in tiny.prompts(*lengths, **options).items()}


def pool_of(model):
    return knowledge_of(model).made.get(Pool)


def assert_same(model, inputs, most=7, **options):
    """Plain decoding's tokens, from passes that were replayed. Returns the statistics."""
    options = {"max_new_tokens": 30, **options}
    torch.manual_seed(0)
    generator = tiny.primed(model.generate(**inputs, **options), max_draft_tokens=most)
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    before = {pool: pool.graphs.replays for pool in filter(None, [pool_of(inner)])}
    tiny.assert_same(model, inputs, generator, **options)
    assert generator.last_stats.runner == "graphs", generator.last_stats.advice
    assert pool_of(inner).graphs.replays > before.get(pool_of(inner), 0)
    return generator.last_stats
