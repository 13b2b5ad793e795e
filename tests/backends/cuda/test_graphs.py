"""Whole calls in the graph runner: when graphs are made and dropped, and what is declined."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from transformers import CompileConfig, DynamicCache, GenerationConfig, StaticCache

from hf_hybrid_spec import FallbackWarning, HybridCandidateGenerator, ModelCandidateGenerator
from hf_hybrid_spec.backends.cuda import graphs, survey
from hf_hybrid_spec.backends.cuda.graphs import Graphs
from hf_hybrid_spec.policy.cost import FixedCost, SteppedCost
from tests import tiny
from tests.backends import test_limits
from tests.backends.cuda.harness import DEVICE, assert_same, build, pool_of, prompts

BATCH = 9, 4, 13


def stats_of(model, **options):
    return tiny.assert_same(model, prompts(9), **options)[1].last_stats


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_our_kernels_give_plain_decodings_tokens(name):
    assert not assert_same(build(name), prompts(*BATCH), max_new_tokens=24).advice


@pytest.mark.parametrize("lengths", [(9,), BATCH])
@pytest.mark.parametrize(
    ("name", "attention"), [("qwen3", "eager"), ("mistral", None), ("gpt2", None)]
)
def test_it_gives_plain_decodings_tokens_and_leaves_the_model_alone(name, attention, lengths):
    model = build(name, attention=attention)
    settings = model.config.to_dict(), model.config._attn_implementation
    assert_same(model, prompts(*lengths))
    assert (model.config.to_dict(), model.config._attn_implementation) == settings
    tiny.assert_unpatched(model)


def test_a_bucket_is_recorded_once_it_has_earned_it():
    model, generator = build(), HybridCandidateGenerator(prefix_cache=False)
    run = partial(model.generate, **prompts(20), candidate_generator=generator)
    run(max_new_tokens=1)
    recorded = pool_of(model).graphs
    before = recorded.recordings, recorded.replays
    run(max_new_tokens=1)  # the prompt's bucket has now run twice
    assert (recorded.recordings, recorded.replays) == (before[0] + 1, before[1])


def test_graphs_outlive_the_call_and_a_change_of_weights_in_place():
    model, inputs = build(), prompts(9)
    for _ in range(2):
        assert_same(model, inputs, most=3)
    recordings, before = (
        pool_of(model).graphs.recordings,
        model.generate(**inputs, max_new_tokens=30),
    )
    model.model.layers[0].mlp.down_proj.weight.data.mul_(-2)
    assert not model.generate(**inputs, max_new_tokens=30).equal(before)
    assert_same(model, inputs, most=3)
    assert pool_of(model).graphs.recordings <= recordings + 1  # a last, narrower pass may be new


def move_a_weight(model):
    weight = model.model.layers[0].mlp.down_proj.weight
    weight.data = -2 * weight.data


def change_a_setting(model):
    model.model.layers[0].self_attn.scaling *= 8


def replace_a_buffer(model):
    model.model.rotary_emb.inv_freq = 3 * model.model.rotary_emb.inv_freq


@pytest.mark.parametrize("change", [move_a_weight, change_a_setting, replace_a_buffer])
def test_graphs_go_when_an_address_or_a_setting_changes(change):
    model, inputs = build(), prompts(9)
    assert_same(model, inputs)
    before = model.generate(**inputs, max_new_tokens=30)
    change(model)
    assert not model.generate(**inputs, max_new_tokens=30).equal(before)
    assert_same(model, inputs)


def test_lora_runs_inside_the_graph_which_goes_when_the_adapter_changes():
    peft = pytest.importorskip("peft")
    config = partial(peft.LoraConfig, target_modules="all-linear", init_lora_weights=False)
    model, inputs, texts = peft.get_peft_model(build(), config(), "one"), prompts(9), set()
    model.add_adapter("two", config())
    model.eval()
    for adapter in "one", "two":
        model.set_adapter(adapter)
        assert_same(model, inputs)
        texts.add(str(model.generate(**inputs, max_new_tokens=30)))
    with model.disable_adapter():
        assert_same(model, inputs)
        texts.add(str(model.generate(**inputs, max_new_tokens=30)))
    assert len(texts) == 3


def test_bitsandbytes_runs_inside_the_graph(tmp_path):
    pytest.importorskip("bitsandbytes")
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    tiny.build(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=quantization, device_map=str(DEVICE)
    )
    plain = model.generate(**prompts(9), max_new_tokens=30)
    generator = tiny.primed(plain, max_draft_tokens=3)
    tiny.assert_same_up_to_a_tie(model, prompts(9), generator)
    assert generator.last_stats.runner == "graphs" and pool_of(model).graphs.replays > 2


@pytest.mark.skipif(DEVICE.type == "cuda", reason="there it first compiles kernels, for minutes")
def test_quanto_runs_inside_the_graph():
    quanto = pytest.importorskip("optimum.quanto")
    model = build(hidden_size=64, intermediate_size=128)
    quanto.quantize(model, weights=quanto.qint8, exclude=["lm_head"])
    quanto.freeze(model)
    generator = tiny.primed(model.generate(**prompts(9), max_new_tokens=30), max_draft_tokens=3)
    tiny.assert_same_up_to_a_tie(model, prompts(9), generator)
    assert generator.last_stats.runner == "graphs" and pool_of(model).graphs.replays > 2


def test_a_drafter_that_another_loop_asks_replays_nothing_since_it_may_be_changed():
    drafter, ids = build(), prompts(9)["input_ids"]
    generator = ModelCandidateGenerator(drafter, cost=tiny.FLAT, max_draft_tokens=2)
    for _ in range(6):
        drafted, _ = generator.get_candidates(ids)
        assert drafted[:, : ids.shape[1] + 1].equal(drafter.generate(ids, max_new_tokens=1))
        ids = drafted
    assert pool_of(drafter).graphs.replays == 2, "those of the check"


def test_inference_mode_and_autocast_leave_nothing_behind():
    model, inputs = build(), prompts(*BATCH)
    with torch.inference_mode():
        assert_same(model, inputs)
    assert_same(model, inputs)
    for _ in range(2):  # the second block has other copies of the weights
        with torch.autocast(DEVICE.type, torch.bfloat16):
            generator = tiny.primed(model.generate(**inputs, max_new_tokens=30), max_draft_tokens=3)
            tiny.assert_same_up_to_a_tie(model, inputs, generator, tie=0.3)
        assert generator.last_stats.runner == "graphs" and pool_of(model).graphs.replays > 2
    assert_same(model, inputs)


def test_threads_share_a_model_with_each_other_and_with_plain_decoding():
    model, generator = build(), HybridCandidateGenerator(cost=tiny.FLAT, max_draft_tokens=3)

    def run(seed, generator=None):
        inputs = prompts(20 + seed, seed=seed % 2)
        return model.generate(**inputs, max_new_tokens=20, candidate_generator=generator).tolist()

    expected = [run(seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(run, range(6), [generator, generator, None] * 2)) == expected
    assert generator.total_stats.runner == "graphs" and pool_of(model).graphs.replays > 10


def test_nothing_keeps_the_model_or_its_pool_alive():
    model = build()
    assert_same(model, prompts(9))
    references = weakref.ref(model), weakref.ref(pool_of(model))
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_a_users_cache_goes_in_and_comes_back(name, kind):
    model, batch, results = build(name), prompts(*BATCH), []
    generator = tiny.primed(model.generate(**batch, max_new_tokens=30))
    options = {"max_new_tokens": 10, "return_dict_in_generate": True, "output_logits": True}
    for turns in (None, None, None), (generator, generator, None):
        cache = (
            StaticCache(model.config, 64) if kind == "static" else DynamicCache(config=model.config)
        )
        inputs, logits = batch | {tiny.CACHE: cache, "disable_compile": True}, ()
        for turn_generator in turns:
            result = model.generate(**inputs, **options, candidate_generator=turn_generator)
            mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 10), value=1)
            inputs |= {"input_ids": result.sequences, "attention_mask": mask}
            logits += result.logits
        results.append(logits)
    tiny.assert_speculated(generator, 10)
    assert generator.last_stats.runner == "graphs"
    torch.testing.assert_close(*results, atol=5e-4, rtol=0)


def test_rows_that_end_early_come_back_in_the_cache_as_in_plain_decoding():
    model, batch = build(), prompts(*BATCH)
    options = {"max_new_tokens": 30, "eos_token_id": [7, 8, 9, 10], "return_dict_in_generate": True}
    plain = model.generate(**batch, **options)
    generator = tiny.primed(plain.sequences)
    ours = model.generate(**batch, **options, candidate_generator=generator)
    assert (plain.sequences[:, -2] == 0).any() and generator.last_stats.runner == "graphs"
    for expected, got in zip(plain[tiny.CACHE].layers, ours[tiny.CACHE].layers, strict=True):
        torch.testing.assert_close(got.keys[:, :, 9:], expected.keys[:, :, 9:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("length", [9, 30])
@pytest.mark.parametrize("make", [test_limits.phi3, test_limits.long_llama])
@pytest.mark.filterwarnings("ignore::hf_hybrid_spec.FallbackWarning")
def test_longrope_switches_inside_a_graph_and_its_cache_comes_back(make, length):
    model, options = make().to(DEVICE), {"max_new_tokens": 30, "return_dict_in_generate": True}
    plain = model.generate(**prompts(length), **options)
    generator = tiny.primed(plain.sequences, max_draft_tokens=3)
    ours = model.generate(**prompts(length), **options, candidate_generator=generator)
    assert ours.sequences.equal(plain.sequences)
    keys = (output[tiny.CACHE].layers[-1].keys for output in (ours, plain))
    torch.testing.assert_close(*keys, atol=2e-4, rtol=0)
    stats = generator.last_stats
    if stats.fallback_reason or "reads a value back" in str(stats.advice):
        pytest.skip("this release of Transformers switches on the host")
    assert stats.runner == "graphs" and pool_of(model).graphs.replays > 4


def test_a_model_that_changes_in_mid_call_is_not_replayed():
    def run(generator):
        model = build()

        def swap(ids, _):
            if ids.shape[1] == 30:
                move_a_weight(model)
            return ids.new_zeros(len(ids), dtype=torch.bool)

        options = {"stopping_criteria": [swap], "candidate_generator": generator}
        return model.generate(**prompts(*BATCH), max_new_tokens=30, **options)

    plain = run(None)
    generator = tiny.primed(plain, max_draft_tokens=3)
    with pytest.warns(FallbackWarning, match="changed the model"):
        assert run(generator).equal(plain)
    assert generator.last_stats.runner == "graphs"


@pytest.mark.parametrize("how", ["the model", "a static cache"])
def test_a_call_that_would_be_compiled_compiles_nothing(how):
    def compiler(*_):
        raise AssertionError

    model, inputs, asked = build(), prompts(9), {}
    plain = model.generate(**inputs, max_new_tokens=30)
    if how == "the model":
        model.compile(fullgraph=True, backend=compiler)
    else:
        config = CompileConfig(backend=compiler, mode=None)
        config._compile_all_devices = True
        asked = {"cache_implementation": "static", "compile_config": config}
    generator = tiny.primed(plain, max_draft_tokens=3)
    ours = model.generate(**inputs, **asked, max_new_tokens=30, candidate_generator=generator)
    assert ours.equal(plain) and generator.last_stats.runner == "graphs"
    tiny.assert_speculated(generator, 30)


def test_generate_batch_and_a_draft_model_use_it():
    model, config = build(), GenerationConfig(max_new_tokens=12, eos_token_id=[7, 8])
    drafter = tiny.imitator(tiny.build()).to(DEVICE)
    texts = [prompts(3 + seed, seed=seed)["input_ids"] for seed in range(6)]
    expected = [model.generate(ids, config)[0, ids.shape[1] :].tolist() for ids in texts]
    generator = HybridCandidateGenerator(drafter, cost=tiny.FLAT, max_draft_tokens=3)
    texts = [ids[0].tolist() for ids in texts]
    outputs = model.generate_batch(texts, config, candidate_generator=generator)
    assert [output.generated_tokens for output in outputs.values()] == expected
    assert generator.last_stats.runner == "graphs" and generator.last_stats.accepted["model"] > 5
    assert pool_of(drafter).graphs.replays > 2


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the tests' server runs on the CPU")
def test_the_server_uses_it(tmp_path):
    harness = pytest.importorskip("tests.serving.harness")
    from tests.serving import models

    with harness.in_thread(models.saved(tmp_path), max_draft_tokens=3) as server:
        replies = [server.chat("to be repeated " * 3, max_tokens=12) for _ in range(2)]
        model, tokenizer = server.served.model, server.served.tokenizer
        messages = harness.user("to be repeated " * 3)
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        plain = model.generate(**inputs, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
        assert pool_of(model).graphs.replays > 4 and server.tokens("drafted") > 0
    expected = tokenizer.decode(plain, skip_special_tokens=True)
    assert [harness.text_of(reply) for reply in replies] == [expected] * 2
    assert replies[1].usage.prompt_tokens_details.cached_tokens > 40


def test_a_capture_that_fails_later_costs_only_speed(monkeypatch):
    model, attempts = build(), []
    assert_same(model, prompts(9), most=1)

    def fail(self, work):
        attempts.append(work)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Graphs, "_record", fail)
    for _ in range(3):
        before = len(attempts)
        generator = tiny.primed(model.generate(**prompts(9), max_new_tokens=30), max_draft_tokens=3)
        assert stats_of(model, generator=generator).runner == "graphs"
    assert len(attempts) == before > 0, "each bucket is tried only once"


def test_a_model_that_cannot_be_captured_keeps_another_runner(monkeypatch):
    monkeypatch.setattr(Graphs, "_record", lambda *_: 1 / 0)
    stats = stats_of(model := build())
    assert stats.runner != "graphs" and "a recorded pass failed" in stats.advice[0]
    assert pool_of(model).nbytes == 0


@pytest.mark.kernels
@pytest.mark.parametrize("fault", ["does not compile", "is wrong"])
def test_plain_pytorch_stands_in_for_a_kernel_that(monkeypatch, fault):
    from hf_hybrid_spec.backends.cuda.triton_attention import TritonAttention

    def attend(self, fields, most_parts, site, queries, *_):
        return queries if fault == "is wrong" else 1 / 0

    monkeypatch.setattr(TritonAttention, "_attend", attend)
    assert "Attention ran in plain PyTorch" in assert_same(build(), prompts(9)).advice[0]


def test_the_check_goes_past_the_window(monkeypatch):
    site = survey.Site
    monkeypatch.setattr(survey, "Site", lambda *fields: site(*fields)._replace(window=None))
    model = build("mistral", sliding_window=50)
    assert stats_of(model, max_new_tokens=20).runner == "graphs"
    stats = stats_of(model, max_new_tokens=60)
    assert stats.runner != "graphs" and "did not give the logits" in stats.advice[0]


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("lfm2", {}, "recurrent layers that our kernels can run"),
        ("gpt_neo", {}, "not CUDA graphs"),
        ("mixtral", {"experts_implementation": "eager"}, "cannot record these experts"),
    ],
)
def test_advice_says_why_a_model_gets_no_graphs(name, changes, cause):
    stats = stats_of(build(name, **changes))
    assert stats.runner != "graphs"
    assert cause in stats.advice[0]


def test_an_offloaded_model_keeps_the_tree_runner(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    here = 0 if DEVICE.type == "cuda" else "cpu"
    places = dict.fromkeys(["embed_tokens", "rotary_emb", "layers.0", "norm"], here)
    places = {f"model.{name}": place for name, place in (places | {"layers.1": "disk"}).items()}
    model = accelerate.dispatch_model(
        tiny.build(), places | {"lm_head": here}, offload_dir=tmp_path
    )
    stats = stats_of(model)
    assert stats.runner == "trees" and "offloaded, or lies on several devices" in stats.advice[0]


def test_a_pass_is_priced_as_its_bucket():
    cost = SteppedCost(FixedCost({1: 1, 1000: 1000}), graphs.BUCKETS)
    tokens = np.array([1, 2, 3, 4.5, 16, 17, 65, 512, 600])
    assert cost.of(tokens).tolist() == [1, 2, 4, 8, 16, 32, 96, 512, 600]
    assert [graphs.bucket_of(count) for count in (1, 3, 65, 600)] == [1, 4, 96, 600]
