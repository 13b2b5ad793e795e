import warnings
from contextlib import ExitStack

import pytest
import torch

from hf_hybrid_spec import FallbackWarning, HybridCandidateGenerator, ModelCandidateGenerator
from hf_hybrid_spec.backends.needs import Needs
from hf_hybrid_spec.backends.table import choose_backend
from tests import tiny

TREES = ["llama", "qwen3", "gpt2", "mistral", "gemma3_text", "mixtral"]
CHAINS = ["lfm2", "qwen3_next"]
SLOT_POSITIONS = ["bloom", "mpt", "gpt_neo"]
MODELS = [(name, attention) for name in TREES + CHAINS for attention in ("eager", "sdpa")]
MODELS += [(name, "eager") for name in SLOT_POSITIONS]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("name", "attention"), MODELS)
@pytest.mark.parametrize("batch", [False, True])
def test_the_probe_tells_trees_from_chains(name, attention, dtype, batch):
    model = tiny.build(name, attention).to(dtype)
    with torch.no_grad(), ExitStack() as stack:
        assert choose_backend(model, Needs(batch=batch), stack).takes_trees == (name in TREES)


@pytest.mark.parametrize("lengths", [(3,), (11,), (9, 4, 13)])
@pytest.mark.parametrize(("name", "attention"), MODELS)
@pytest.mark.usefixtures("own_forward")
def test_same_tokens_and_logits(name, attention, lengths):
    model, inputs = tiny.shared(name, attention), tiny.prompts(*lengths)
    plain, _ = tiny.assert_same(model, inputs, use_cache=True)
    options = {"max_new_tokens": 30, "return_dict_in_generate": True, "output_logits": True}
    options |= {**inputs, "use_cache": True}
    ours = model.generate(**options, candidate_generator=tiny.primed(plain))
    torch.testing.assert_close(ours.logits, model.generate(**options).logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["gpt2", "mistral", "gemma3_text", *CHAINS])
@pytest.mark.parametrize("lengths", [(9,), (9, 4, 13)])
@pytest.mark.usefixtures("own_forward")
def test_as_a_drafter_it_predicts_itself(name, lengths):
    model = tiny.shared(name, "sdpa")
    generator = ModelCandidateGenerator(model, policy="score", cost=tiny.FLAT)
    tiny.assert_same(model, tiny.prompts(*lengths), generator, max_new_tokens=31)
    assert generator.last_stats.accepted == generator.last_stats.drafted


def test_a_chain_drafter_for_a_tree_target(model, batch):
    generator = HybridCandidateGenerator(tiny.shared("lfm2", "sdpa"), cost=tiny.FLAT)
    generator.history.warm(model.generate(**batch, max_new_tokens=30))
    tiny.assert_same(model, batch, generator, eos_token_id=[7, 8])
    assert generator.last_stats.drafted["model"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mamba_comes_out_right(inputs, dtype):
    model = tiny.build("mamba").to(dtype)
    plain = model.generate(**inputs, max_new_tokens=30)
    generator = tiny.primed(plain)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        ours = model.generate(**inputs, max_new_tokens=30, candidate_generator=generator)
    assert ours.equal(plain)
    assert [warning.category for warning in caught].count(FallbackWarning) == 1
    assert "Mamba" in generator.last_stats.fallback_reason


def test_a_model_we_never_saw_that_looks_ahead_is_refused(inputs):
    model = tiny.build()
    model.model.norm.forward = lambda hidden: hidden + hidden.mean(1, True)
    plain = model.generate(**inputs, max_new_tokens=20)
    generator = tiny.primed(plain, trust_custom_code=True)
    with pytest.warns(FallbackWarning, match="gives other logits for several tokens in one pass"):
        ours = model.generate(**inputs, max_new_tokens=20, candidate_generator=generator)
    assert ours.equal(plain)


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.usefixtures("either_runner")
def test_long_outputs_grow_the_cache(name):
    tiny.assert_same(tiny.shared(name, "sdpa"), tiny.prompts(5, 8), max_new_tokens=420)


@pytest.mark.parametrize("lengths", [(9,), (9, 4)])
def test_a_draft_near_the_position_limit(lengths):
    model, inputs = tiny.build("gpt2", max_position_embeddings=40), tiny.prompts(*lengths)
    plain, _ = tiny.assert_same(model, inputs, max_new_tokens=32)
    # The length limit is far off, the cache has more to offer, and a criterion stops in time.
    generator = tiny.primed(torch.cat([plain, plain], 1))
    stop = [lambda ids, scores: torch.full((len(ids),), ids.shape[1] >= 41)]
    tiny.assert_same(model, inputs, generator, max_new_tokens=200, stopping_criteria=stop)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", TREES + CHAINS)
def test_on_a_gpu_with_the_drafter_on_the_cpu(name, batch):
    model = tiny.build(name)
    generator = HybridCandidateGenerator(tiny.imitator(model), cost=tiny.FLAT)
    tiny.assert_same(model.cuda(), {key: value.cuda() for key, value in batch.items()}, generator)
