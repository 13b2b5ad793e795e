"""Static caches and compiled models. The backend runs each graph as it is, and counts them."""

import random
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from transformers import CompileConfig, GenerationConfig, StaticCache

from hf_hybrid_spec import FallbackWarning, HybridCandidateGenerator
from hf_hybrid_spec.backends.eager import static as static_runner
from hf_hybrid_spec.backends.eager.kv_cache import StaticKVCache
from hf_hybrid_spec.backends.needs import Needs
from hf_hybrid_spec.backends.table import choose_backend
from hf_hybrid_spec.policy.cost import FixedCost
from hf_hybrid_spec.policy.draft import Draft
from hf_hybrid_spec.target.taps import HiddenStateTap
from tests import tiny
from tests.drafters import networks
from tests.drafters.eagle3 import heads

ATTENTION = torch.nn.functional.scaled_dot_product_attention


class Backend:
    def __init__(self):
        self.graphs, self.runs, self.heads = 0, [], set()

    def __deepcopy__(self, _):
        return self

    def __call__(self, graph, _):
        def run(*inputs):
            """Notes the shape and address of each of the cache's tensors."""
            static = [x for x in inputs if hasattr(x, "_dynamo_static_input_type")]
            self.runs.append([(x.shape, x.data_ptr()) for x in static if x.ndim == 4])
            return graph(*inputs)

        for node in graph.graph.find_nodes(op="call_function", target=ATTENTION):
            self.heads.add(node.args[1].meta["example_value"].shape[1])  # of the keys
        self.graphs += 1
        return run

    def options(self, **changes):
        config = CompileConfig(fullgraph=True, backend=self, mode=None, **changes)
        config._compile_all_devices = True
        return {"cache_implementation": "static", "compile_config": config}


@pytest.fixture
def backend():
    yield Backend()
    torch._dynamo.reset()


def assert_compiled(model, reference, inputs, asked=None, settings=None, **options):
    """The tokens of `reference`, which is not compiled."""
    options = {"max_new_tokens": 30, **inputs, **options}
    torch.manual_seed(0)
    plain = reference.generate(**options)
    generator = tiny.primed(plain, **settings or {})
    torch.manual_seed(0)
    assert model.generate(**options, **asked or {}, candidate_generator=generator).equal(plain)
    assert generator.last_stats.runner == "static"
    return generator.last_stats


def test_fifty_varied_calls_compile_nothing_new_and_leave_the_users_graphs_alone(backend):
    model, reference = (tiny.build(num_hidden_layers=1) for _ in range(2))
    model.forward = forward = torch.compile(model.forward, fullgraph=True, backend=backend)
    users_call = partial(
        model.generate, **tiny.prompts(9), max_new_tokens=5, cache_implementation="static"
    )
    before, users = users_call(), backend.graphs
    for lengths in (9,), (9, 4):
        for most in 0, 64:
            settings = {"max_draft_tokens": most}
            assert_compiled(model, reference, tiny.prompts(*lengths), settings=settings)
    ours, rng, accepted = backend.graphs - users, random.Random(0), 0
    assert 0 < ours <= 4
    for seed in range(50):
        lengths = [rng.choice([1, 7, 40, 300]) + seed for _ in range(rng.choice([1, 1, 2, 5]))]
        options = {"max_new_tokens": rng.randint(2, 16), "eos_token_id": [7, 8, 9]}
        options |= {"do_sample": len(lengths) == 1 and seed % 2 == 0}
        asked = {"cache_implementation": "static"} if seed % 3 else {}
        settings = {"max_draft_tokens": rng.choice([0, 3, 20, 64])}
        inputs = tiny.prompts(*lengths, seed=seed)
        stats = assert_compiled(model, reference, inputs, asked, settings, **options)
        accepted += stats.accepted.total()
    assert accepted > 200
    assert backend.graphs == users + ours
    runs, model._previous_max_cache_length = len(backend.runs), 0
    assert users_call().equal(before) and model.forward is forward
    assert (backend.graphs, len(backend.runs)) == (users + ours, runs + 5)


def test_a_static_cache_is_compiled_where_transformers_would_and_keeps_its_addresses(
    backend, batch
):
    model, asked = tiny.build("gemma3_text"), backend.options()
    for options in {"cache_implementation": "static"}, asked | {"disable_compile": True}:
        assert tiny.assert_same(model, batch, **options)[1].last_stats.runner != "static"
    assert backend.graphs == 0
    for _ in range(2):
        stats = assert_compiled(model, model, batch, asked, {"max_draft_tokens": 6})
        assert stats.target_passes < 15
    assert len(backend.runs[0]) == 4 and all(run == backend.runs[0] for run in backend.runs)
    assert backend.heads == {2}, "no graph repeats the cache for each head of the queries"


def test_the_cache_grows_inside_inference_mode_and_serves_outside_it(backend, inputs, monkeypatch):
    monkeypatch.setattr(static_runner, "_AHEAD", 0)
    model, asked = tiny.build(num_hidden_layers=1), backend.options()
    with torch.inference_mode():
        assert_compiled(model, model, inputs, asked, max_new_tokens=200)
    assert len({run[0][0] for run in backend.runs}) > 1
    assert assert_compiled(model, model, inputs, asked).accepted.total() > 15


def test_static_shapes_are_kept_if_asked_for(backend, inputs):
    model = tiny.build(num_hidden_layers=1)
    asked, settings = backend.options(dynamic=False), {"max_draft_tokens": 3}
    stats = assert_compiled(model, model, inputs, asked, settings)
    assert backend.graphs == len({1 << (width - 1).bit_length() for width in stats.pass_widths})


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
    assert generator.last_stats.runner == "static" and generator.last_stats.accepted["model"] > 20


def test_what_a_drafter_hears_of_a_compiled_target(backend):
    """Transformers 5.17 gives the last state only after the final norm, but has no MTP."""
    model, heard = tiny.build(), []
    states = [0, 1] if transformers.__version__.startswith("5.17") else [0, 1, 2]
    for _ in range(2):
        with ExitStack() as stack, torch.no_grad():
            chosen = choose_backend(model, Needs(batch=True), stack)
            chosen.use.model.tap = HiddenStateTap.on(model, states)
            runner = chosen.new_runner()
            runner.prefill({0: [3, 4, 5], 1: [6]})
            feeds = {0: Draft.tree([(7,), (7, 8), (7, 9)]), 1: Draft.chain([5])}
            heard.append(runner.forward(feeds).hidden)
        model.compile(fullgraph=True, backend=backend)
    assert chosen.name == "static"
    torch.testing.assert_close(*heard)


def test_a_head_drafts_as_well_from_a_compiled_target():
    model, head = heads.target(num_hidden_layers=3), heads.head(layer_ids=[0, 1, 2])
    inputs, counts = tiny.prompts(9, vocab=heads.VOCAB), []
    for _ in range(2):
        generator = HybridCandidateGenerator(head, sources=["model"], cost=tiny.FLAT)
        with torch.compiler.set_stance("force_eager"):
            tiny.assert_same(model, inputs, generator)
        counts.append(generator.last_stats.accepted["model"])
        model.compile(backend="eager")
    assert generator.last_stats.runner == "static" and counts[0] == counts[1]


def test_a_gemma_4_assistant_says_that_it_cannot_see_into_a_compiled_target():
    pair, inputs = networks.with_gemma(), networks.prompts(9)
    plain = pair.target.generate(**inputs, max_new_tokens=8)
    pair.target.compile(backend="eager")
    generator = HybridCandidateGenerator(pair.assistant, cost=tiny.FLAT)
    with torch.compiler.set_stance("force_eager"), pytest.warns(match="is not drafting"):
        ours = pair.target.generate(**inputs, max_new_tokens=8, candidate_generator=generator)
    assert ours.equal(plain) and generator.last_stats.runner == "static"


def test_a_compiled_model_without_trees_falls_back(backend, inputs):
    model = tiny.build("bloom", num_hidden_layers=1)
    plain = model.generate(**inputs, max_new_tokens=2)
    model.compile(backend=backend)
    with pytest.warns(FallbackWarning, match="verify trees have compiled passes"):
        ours = model.generate(**inputs, max_new_tokens=2, candidate_generator=tiny.primed(plain))
    assert ours.equal(plain)


def test_a_pass_is_priced_as_it_runs():
    cost = static_runner.padded_cost(FixedCost({1: 1, 100: 100}), torch.device("cpu"))
    cost.select(3, 0)
    assert cost.of(3 * np.array([1, 2, 3, 4, 5])).tolist() == [3, 6, 12, 12, 24]
    cost.select(2, 0)  # the row that has ended goes along
    assert cost.of(2 * np.array([1, 3])).tolist() == [3, 12]


def test_a_static_cache_may_lie_on_another_gpu_than_the_current_one(monkeypatch):
    """`Tensor.__dlpack__` is what refuses such a tensor."""
    monkeypatch.delattr(torch.Tensor, "__dlpack__")
    cache = StaticKVCache({}, 256)
    cache.add([[torch.full((2, 9, 8), float(index)) for index in range(4)]])
    views = cache.tensors().values()
    assert [float(view[0, 0, 0, 0]) for view in views] == [0, 1, 2, 3]
    assert len({view.untyped_storage().data_ptr() for view in views}) == 4
