"""Static caches and compiled models, on a CPU. Our passes compile nothing."""

from functools import partial

import pytest
import torch
from transformers import GenerationConfig, StaticCache

from hf_hybrid_spec import FallbackWarning, HybridCandidateGenerator
from tests import tiny
from tests.drafters import networks
from tests.drafters.eagle3 import heads


class Compiler:
    """It runs each graph as it is, and counts."""

    def __init__(self):
        self.graphs = self.runs = 0

    def __call__(self, graph, _):
        def run(*inputs):
            self.runs += 1
            return graph(*inputs)

        self.graphs += 1
        return run


@pytest.fixture
def backend():
    yield Compiler()
    torch._dynamo.reset()


def test_varied_calls_leave_the_users_graphs_alone(backend):
    model, reference = (tiny.build(num_hidden_layers=1) for _ in range(2))
    model.forward = forward = torch.compile(model.forward, fullgraph=True, backend=backend)
    users_call = partial(
        model.generate, **tiny.prompts(9), max_new_tokens=5, cache_implementation="static"
    )
    before, counts = users_call(), (backend.graphs, backend.runs)
    for lengths in (1,), (40,), (9, 4), (7, 300, 40):
        options = {"max_new_tokens": 16, **tiny.prompts(*lengths)}
        plain = reference.generate(**options)
        generator = tiny.primed(plain)
        assert model.generate(**options, candidate_generator=generator).equal(plain)
        tiny.assert_speculated(generator, 16)
    assert (backend.graphs, backend.runs) == counts
    assert users_call().equal(before) and model.forward is forward
    assert (backend.graphs, backend.runs) == (counts[0], counts[1] + 5)


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_a_static_cache_comes_back_filled_and_is_gone_on_from(name, batch):
    model, results = tiny.shared(name), []
    generator = tiny.primed(model.generate(**batch, max_new_tokens=30))
    for turns in (None, None, None), (generator, generator, None):
        cache, inputs, logits = StaticCache(model.config, 64), batch, ()
        for turn_generator in turns:
            options = {"max_new_tokens": 10, "return_dict_in_generate": True, "output_logits": True}
            result = model.generate(
                **inputs, **options, **{tiny.CACHE: cache}, candidate_generator=turn_generator
            )
            assert result[tiny.CACHE] is cache
            mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 10), value=1)
            inputs = {"input_ids": result.sequences, "attention_mask": mask}
            logits += result.logits
        results.append(logits)
    tiny.assert_speculated(generator, 10)
    torch.testing.assert_close(*results, atol=2e-4, rtol=0)


def test_a_static_cache_that_is_too_small_does_what_it_does_in_plain_decoding(inputs):
    model = tiny.build("mistral", sliding_window=64)
    run = partial(model.generate, **inputs, max_new_tokens=20)
    plain = run(**{tiny.CACHE: StaticCache(model.config, 12)})
    with pytest.warns(FallbackWarning, match="outgrow its StaticCache"):
        cache = {tiny.CACHE: StaticCache(model.config, 12)}
        assert run(**cache, candidate_generator=tiny.primed(plain)).equal(plain)


def test_rows_join_and_leave_a_compiled_model_with_a_compiled_drafter(backend):
    model = tiny.build(num_hidden_layers=1)
    drafter, config = tiny.imitator(model), GenerationConfig(max_new_tokens=12, eos_token_id=[7, 8])
    prompts = [tiny.prompts(3 + seed, seed=seed)["input_ids"] for seed in range(12)]
    expected = [model.generate(ids, config)[0, ids.shape[1] :].tolist() for ids in prompts]
    for module in model, drafter:
        module.compile(fullgraph=True, backend=backend)
    generator = HybridCandidateGenerator(drafter, cost=tiny.FLAT)
    prompts = [ids[0].tolist() for ids in prompts]
    outputs = model.generate_batch(prompts, config, candidate_generator=generator)
    assert [output.generated_tokens for output in outputs.values()] == expected
    assert generator.last_stats.runner == "trees" and generator.last_stats.accepted["model"] > 20


def test_a_head_drafts_as_well_from_a_compiled_target():
    model, head = heads.target(num_hidden_layers=3), heads.head(layer_ids=[0, 1, 2])
    inputs, counts = tiny.prompts(9, vocab=heads.VOCAB), []
    for _ in range(2):
        generator = HybridCandidateGenerator(head, sources=["model"], cost=tiny.FLAT)
        with torch.compiler.set_stance("force_eager"):
            tiny.assert_same(model, inputs, generator)
        counts.append(generator.last_stats.accepted["model"])
        model.compile(backend="eager")
    assert generator.last_stats.runner == "trees" and counts[0] == counts[1]


def test_a_gemma_4_assistant_sees_into_a_compiled_target():
    pair, inputs = networks.with_gemma(), networks.prompts(9)
    plain = pair.target.generate(**inputs, max_new_tokens=8)
    pair.target.compile(backend="eager")
    generator = HybridCandidateGenerator(pair.assistant, cost=tiny.FLAT)
    ours = pair.target.generate(**inputs, max_new_tokens=8, candidate_generator=generator)
    assert ours.equal(plain) and generator.last_stats.drafter_passes


def test_a_compiled_model_without_trees_falls_back(backend, inputs):
    model = tiny.build("bloom", num_hidden_layers=1)
    plain = model.generate(**inputs, max_new_tokens=2)
    model.compile(backend=backend)
    with pytest.warns(FallbackWarning, match="plain decoding is compiled here"):
        ours = model.generate(**inputs, max_new_tokens=2, candidate_generator=tiny.primed(plain))
    assert ours.equal(plain)
