import gc
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import peft.helpers
import pytest
import torch
from transformers import GenerationConfig

from hf_hybrid_spec import History, HybridCandidateGenerator, ModelCandidateGenerator
from hf_hybrid_spec.backends import use
from hf_hybrid_spec.machine import memory
from hf_hybrid_spec.prefixes import cache as prefix_cache
from hf_hybrid_spec.runners.reuse import CHECKED_TOKENS, PrefixReuse
from hf_hybrid_spec.target import identity
from hf_hybrid_spec.target.model import CausalLM, left_padded
from tests import tiny
from tests.drafters.eagle3 import heads
from tests.hf.test_caches import states

TEXT = tiny.prompts(200)["input_ids"][0].tolist()
both_runners = pytest.mark.parametrize("fast", [False, True])


def new(**options):
    return HybridCandidateGenerator(**{"cost": tiny.FLAT, "max_draft_tokens": 6} | options)


def run(model, generator, *prompts, **options):
    """Plain decoding's logits, which show a stale key long before a token would. Returns rows."""
    options = {
        "max_new_tokens": 6,
        "output_logits": True,
        "return_dict_in_generate": True,
    } | options
    inputs = left_padded(list(prompts), model.device)
    plain = model.generate(**inputs, **options)
    ours = model.generate(**inputs, **options, candidate_generator=generator)
    assert ours.sequences.equal(plain.sequences)
    torch.testing.assert_close(ours.logits, plain.logits, atol=3e-4, rtol=0)
    return ours.sequences.tolist()


def reused(model, generator, *prompts, **options):
    run(model, generator, *prompts, **options)
    return generator.last_stats.reused_tokens


def held(generator):
    return generator._setup.prefixes.nbytes


@both_runners
@pytest.mark.parametrize(
    "name", ["llama", "gpt2", "mistral", "gemma3_text", "mixtral", "bloom", "lfm2", "qwen3_next"]
)
def test_a_chats_next_turn_runs_only_what_is_new(name, fast):
    model, generator = tiny.shared(name), new(fast_linear=fast)
    (first,) = run(model, generator, TEXT[:40])
    assert generator.last_stats.reused_tokens == 0
    expected = 40 if generator.last_stats.runner == "chains" else 45  # they keep only the prompt
    assert reused(model, generator, first + TEXT[50:60]) == expected


def test_the_reused_tokens_are_not_run_but_for_a_check(model):
    generator = new()
    with tiny.counting(model) as shapes:
        for end in TEXT[100:105], TEXT[110:117]:
            shapes.clear()
            model.generate(
                torch.tensor([TEXT[:50] + end]), max_new_tokens=1, assistant_model=generator
            )
    assert shapes == [(1, CHECKED_TOKENS + 7)]


@both_runners
def test_rows_of_a_batch_share_a_prefix_and_copies_share_all(model, fast):
    rows = [[*TEXT[:50], row + 2, *TEXT[100 : 103 + 5 * row]] for row in range(3)]
    assert reused(model, new(fast_linear=fast), *rows, TEXT[150:170]) == 2 * 50
    generator = new(fast_linear=fast)
    options = {"do_sample": True, "top_k": 1, "num_return_sequences": 4}
    assert reused(model, generator, TEXT[:40], **options) == 3 * 39
    config, generator = GenerationConfig(max_new_tokens=5), new(fast_linear=fast)
    outputs = model.generate_batch(rows, config, candidate_generator=generator).values()
    assert generator.last_stats.reused_tokens == 2 * 50
    for ids, output in zip(rows, outputs, strict=True):
        expected = model.generate(torch.tensor([ids]), config)[0, -5:].tolist()
        assert expected == output.generated_tokens


@both_runners
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "lfm2"])
def test_a_returned_cache_holds_the_reused_part(name, fast):
    model, generator = tiny.shared(name), new(fast_linear=fast)
    ids = torch.tensor([run(model, generator, TEXT[:40])[0] + TEXT[50:55]])
    options = {"max_new_tokens": 5, "return_dict_in_generate": True}
    ours = model.generate(ids, **options, candidate_generator=generator)[tiny.CACHE]
    assert generator.last_stats.reused_tokens
    plain = model.generate(ids, **options)[tiny.CACHE]
    torch.testing.assert_close(states(ours), states(plain), atol=2e-4, rtol=0)


def test_a_draft_model_reuses_its_own(model):
    drafter = tiny.imitator(model)
    generator = ModelCandidateGenerator(drafter, cost=tiny.FLAT, prefix_cache=True)
    with tiny.counting(drafter) as shapes:
        run(model, generator, TEXT[:60])
        shapes.clear()
        run(model, generator, TEXT[:50] + TEXT[100:104], max_new_tokens=30)
    assert (1, 4) in shapes and generator.last_stats.accepted["model"]
    assert generator.last_stats.reused_tokens == 50


@both_runners
@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_head_gets_the_states_of_the_reused_tokens(name, fast):
    model, head, text = heads.target(name), heads.head(), [t % heads.VOCAB for t in TEXT]
    widths = []
    for size in True, False:
        generator = ModelCandidateGenerator(
            head, cost={1: 1, 64: 3}, prefix_cache=size, fast_linear=fast
        )
        (first,) = run(model, generator, text[:40])
        assert bool(reused(model, generator, first + text[50:55], max_new_tokens=30)) == size
        widths.append(generator.last_stats.pass_widths)
    assert widths[0] == widths[1] and max(widths[0]) > 1


def step(model):
    model(torch.tensor([TEXT[:9]]), labels=torch.tensor([TEXT[:9]])).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    model.zero_grad()


def swap_rows(model, name="model.layers.0.self_attn.k_proj"):
    weight = model.get_submodule(name).weight.data
    weight[[0, 1]] = weight[[1, 0]]


def replace_forward(model):
    norm = model.model.layers[0].input_layernorm
    norm.forward = lambda state: 1.1 * type(norm).forward(norm, state)


CHANGES = {
    "an optimizer's step": step,
    "one embedding": lambda model: model.get_input_embeddings().weight.data[TEXT[3]].mul_(1.1),
    "two rows swapped": swap_rows,
    "load_state_dict": lambda model: model.load_state_dict(tiny.build(seed=1).state_dict()),
    "a buffer": lambda model: model.model.rotary_emb.inv_freq.data.mul_(1.1),
    "an attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.1),
    "two rows of embeddings swapped": lambda model: swap_rows(model, "model.embed_tokens"),
    "a number of NumPy's": lambda model: setattr(
        model.model.rotary_emb, "attention_scaling", np.float64(1.1)
    ),
    "a tensor that is no weight": lambda model: setattr(
        model.model.rotary_emb, "attention_scaling", torch.tensor(1.1)
    ),
    "a setting of the config": lambda model: model.config.rope_parameters.update(factor=2.0),
    "another dtype": lambda model: model.double(),
    "training mode": lambda model: model.train(),
    "a forward": replace_forward,
    "a hook": lambda model: model.model.norm.register_forward_hook(lambda *_: None),
}


@both_runners
@pytest.mark.parametrize("change", CHANGES)
def test_nothing_is_served_after_a_change(change, fast, monkeypatch):
    """The key alone must see to that."""
    monkeypatch.setattr(PrefixReuse, "confirms", lambda *_: True)
    model, generator = tiny.build(), new(fast_linear=fast, trust_custom_code=True)
    run(model, generator, TEXT[:40])
    assert reused(model, generator, TEXT[:40]) == 39
    CHANGES[change](model)
    assert reused(model, generator, TEXT[:40]) == 0


@pytest.mark.filterwarnings("ignore::hf_hybrid_spec.FallbackWarning")
def test_a_hook_on_the_ids_that_is_switched_on():
    model, generator, on = tiny.build(), new(), []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: args[0].flip(1) if on else None
    )
    run(model, generator, TEXT[:40])
    on.append(True)
    assert reused(model, generator, TEXT[:45]) == 0


def test_adapters_keep_apart():
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model, generator = peft.get_peft_model(tiny.build(), config, "one"), new()
    model.add_adapter("two", config)
    model.eval()
    counts = []
    for name in "one", "two", "one":
        model.set_adapter(name)
        counts.append(reused(model, generator, TEXT[:40]))
    with model.disable_adapter():
        counts.append(reused(model, generator, TEXT[:40]))
    model.merge_adapter()
    counts.append(reused(model, generator, TEXT[:40]))
    model.unmerge_adapter()
    model.delete_adapter("one")
    model.add_adapter("one", config)
    model.set_adapter("one")
    counts.append(reused(model.eval(), generator, TEXT[:40]))
    assert counts == [0, 0, 39, 0, 0, 0]


def test_a_sweep_of_an_adapters_scale(monkeypatch):
    """NumPy gives each of these numbers the address that the last one has left."""
    monkeypatch.setattr(PrefixReuse, "confirms", lambda *_: True)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model, generator, counts = peft.get_peft_model(tiny.build(), config).eval(), new(), []
    for scale in [*np.linspace(0, 2, 11), np.float64(1)]:
        with peft.helpers.rescale_adapter_scale(model, scale):
            counts.append(reused(model, generator, TEXT[:40]))
    assert counts == [0] * 11 + [39]


def test_a_setting_that_cannot_be_read_rules_out_reuse():
    class Scale:
        def __rmul__(self, other):
            return other * state[0]

    model, generator, state = tiny.build(), new(fast_linear=False), [1.0]
    model.model.rotary_emb.attention_scaling = Scale()
    assert [reused(model, generator, TEXT[:40]) for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("distance", [1, 2, 64, 251, 1021, 2042, 1021 * 256])
@pytest.mark.parametrize("is_in_memory", [True, False])
def test_order_matters_to_the_checksum(distance, is_in_memory, monkeypatch):
    layer, checksum = torch.nn.Embedding(300_000, 2), identity.checksum
    if not is_in_memory:  # as on an accelerator
        monkeypatch.setattr(identity, "pin", lambda _: None)
    before = checksum(layer)
    layer.weight.data[[5, 5 + distance]] = layer.weight.data[[5 + distance, 5]]
    assert checksum(layer) != before
    layer.weight.data[[5, 5 + distance]] = layer.weight.data[[5 + distance, 5]]
    assert checksum(layer) == before


@pytest.mark.parametrize("place", [0, 7, 8, 18])
def test_the_checksum_of_a_large_model_sees_each_tensor(place):
    layers = torch.nn.ModuleList(torch.nn.Embedding(2**18, 1) for _ in range(19))
    before = identity.checksum(layers)
    layers[place].weight.data[-1] *= -1
    assert identity.checksum(layers) != before


@pytest.mark.parametrize("name", ["llama", "bloom"])
@both_runners
def test_keys_that_no_longer_hold_are_found_by_running_the_last_again(name, fast, monkeypatch):
    monkeypatch.setattr(use, "checksum", lambda *_: b"blind")
    model, generator = tiny.build(name), new(fast_linear=fast)
    run(model, generator, TEXT[:40])
    for weight in model.parameters():
        weight.data.mul_(1.02)
    assert [reused(model, generator, TEXT[:45]) for _ in range(2)] == [0, 44]


def test_a_share_of_the_free_memory(model, monkeypatch):
    monkeypatch.setattr(prefix_cache, "free_bytes", lambda device: 10**6)
    for size, expected in (0.02, 39), (0.005, 0):
        run(model, generator := new(prefix_cache=size), TEXT[:40])
        assert reused(model, generator, TEXT[:40]) == expected


def test_tenants_are_kept_apart(model, tmp_path):
    for options, expected in [
        ({"history": False}, 0),
        ({"prefix_cache": False}, 0),
        ({"history": False, "prefix_cache": 10**6}, 39),
    ]:
        run(model, generator := new(**options), TEXT[:40])
        assert reused(model, generator, TEXT[:40]) == expected
    run(model, generator := new(history=(history := History())), TEXT[:40])
    generator.save_pretrained(tmp_path, include_history=True)
    for twin in pickle.loads(pickle.dumps(generator)), type(generator).from_pretrained(tmp_path):
        assert reused(model, twin, TEXT[:40]) == 0 < held(twin)
        twin.history.clear()
        assert held(twin) == 0
    clearing = [lambda ids, scores: history.clear() or scores]
    run(model, generator, TEXT[:50], logits_processor=clearing)
    assert held(generator) == 0


@pytest.mark.parametrize("size", [-1, "1GB", float("nan")])
def test_a_bad_size_is_refused(size):
    with pytest.raises(ValueError, match="`prefix_cache`"):
        new(prefix_cache=size)


def test_the_least_recently_used_goes_first(model):
    one, two, three = TEXT[:40], TEXT[50:90], TEXT[100:140]
    run(model, generator := new(), one)
    size = held(generator)
    assert size == 45 * 2 * 2 * 2 * 8 * 4  # tokens, layers, keys and values, heads, size, bytes
    generator = new(prefix_cache=2 * size)
    counts = [reused(model, generator, text) for text in (one, two, one, three, one, two)]
    assert counts == [0, 0, 39, 0, 39, 0] and held(generator) == 2 * size


def test_memory_is_given_back(monkeypatch):
    model, generator, free = tiny.build(), new(fast_linear=False), [10**6]
    memory.give_back()  # of the other tests' generators
    for module in prefix_cache, memory:
        monkeypatch.setattr(module, "free_bytes", lambda device: free[0])
    for start in range(0, 160, 10):
        run(model, generator, TEXT[start : start + 40])
    assert 0.05 < held(generator) / (free[0] + held(generator)) <= 0.1 + 0.01
    before, free[0] = held(generator), 0
    run(model, generator, TEXT[:5])
    assert held(generator) <= before - 11 * 256  # what that call's own keys and values take
    free[0] = 10**9
    run(model, generator, TEXT[:40])
    del model
    gc.collect()
    assert held(generator) == 0


@pytest.mark.parametrize("method", ["prefill_prepared", "__call__"])
def test_a_call_that_runs_out_of_memory_takes_the_caches(model, monkeypatch, method):
    run(model, generator := new(fast_linear=False), TEXT[:40])
    stock, old = getattr(CausalLM, method), set(generator._setup.prefixes._recent)

    def tight(*arguments):
        result = stock(*arguments)
        if old & generator._setup.prefixes._recent.keys():
            raise torch.OutOfMemoryError
        return result

    monkeypatch.setattr(CausalLM, method, tight)
    run(model, generator, TEXT[100:140])
    assert reused(model, generator, TEXT[:40]) == 0


def test_threads_share_it(model):
    generator = new(prefix_cache=60_000)
    prompts = [TEXT[: 30 + job % 5] + TEXT[100 + job : 120 + job] for job in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda ids: reused(model, generator, ids), prompts)) > 200


@both_runners
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3_text", "lfm2"])
def test_random_overlapping_prompts_evictions_and_changes(name, fast):
    rng, model = random.Random(len(name) + fast), tiny.build(name)
    generator, texts, total = new(prefix_cache=60_000, fast_linear=fast), [TEXT[:30]], 0
    for _ in range(40):
        if rng.random() < 0.12:
            rng.choice(list(model.parameters())).data.mul_(1.05)
        prompts = []
        for _ in range(rng.choice([1, 1, 1, 3])):
            text = rng.choice(texts[-4:])[: rng.choice([rng.randrange(1, 90), 90])]
            prompts.append(text + rng.sample(TEXT, rng.choice([0, 1, 5, 20])))
        rows = run(model, generator, *prompts, max_new_tokens=rng.randint(1, 8))
        texts.append(rows[0][max(map(len, prompts)) - len(prompts[0]) :])
        total += generator.last_stats.reused_tokens
        assert held(generator) <= 60_000
    assert total > 60


@pytest.mark.parametrize(("shared", "is_reused"), [(1500, True), (400, False)])
def test_reuse_never_takes_more_passes_or_more_arithmetic_than_a_plain_prefill(shared, is_reused):
    model, generator = tiny.build(num_hidden_layers=1), new(fast_linear=False)
    for seed in 1, 2:
        rest = tiny.prompts(2000 - shared, seed=seed)["input_ids"]
        ids = torch.cat([tiny.prompts(shared)["input_ids"], rest], 1)
        ours = model.generate(ids, max_new_tokens=1, candidate_generator=generator)
        assert ours.equal(model.generate(ids, max_new_tokens=1))
    stats = generator.last_stats
    assert (stats.reused_tokens, stats.target_passes) == (shared * is_reused, 1)


def test_weights_that_lie_side_by_side_are_summed_as_one_run():
    memory = torch.arange(100.0)
    parts = [memory[30:60].view(5, 6), memory[:30], memory[70:], memory[70:]]
    runs, order = identity.adjacent_runs(parts)
    assert [run.view(torch.float32).tolist() for run in runs] == [
        span.tolist() for span in (memory[:60], memory[70:], memory[70:])
    ]
    assert order == [1, 0, 2, 3]
