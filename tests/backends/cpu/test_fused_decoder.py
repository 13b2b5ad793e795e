import copy
import functools
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

from hf_hybrid_spec.backends.cpu import feed
from hf_hybrid_spec.backends.cpu.decoder import FusedDecoder
from hf_hybrid_spec.backends.cpu.feed import Feed
from hf_hybrid_spec.backends.cpu.kernels import native
from hf_hybrid_spec.backends.eager import linear
from hf_hybrid_spec.target.caches import export_row, load_row, recurrence_of
from hf_hybrid_spec.target.kv import KV
from tests import tiny
from tests.backends import bits
from tests.backends.cpu.families import FAMILIES, VOCAB, build
from tests.backends.cpu.kernels.machine import each_width, misaligned, threads  # noqa: F401


def fuse(model):
    decoder = FusedDecoder.of(model)
    assert isinstance(decoder, FusedDecoder), decoder
    return decoder


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=length)


def chain(cache, tokens, skip=0):
    return Feed(cache, tokens, list(range(-1, len(tokens) - 1)), cache.length, skip)


def prefilled(decoder, tokens):
    cache = decoder.new_cache()
    decoder.forward([chain(cache, tokens, skip=len(tokens))])
    cache.keep(list(range(len(tokens))))
    return cache


def random_tree(size, seed):
    pick = random.Random(seed)
    return text(size, seed), [pick.randint(max(-1, node - 4), node - 1) for node in range(size)]


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]


@torch.no_grad()
def plain(model, tokens, **options):
    return model(input_ids=torch.tensor([tokens]), **options)


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=2e-5 * float(expected.abs().max()))


def check_ragged_trees(model):
    decoder, oracle = fuse(model), copy.deepcopy(model).float()
    assert decoder.matches(model)
    feeds, expected = [], []
    for seed, (length, size, skip) in enumerate([(0, 3, 0), (37, 12, 2), (4, 2, 2), (9, 1, 0)]):
        prompt, (tokens, parents) = text(length, seed + 10), random_tree(size, seed)
        feeds.append(Feed(prefilled(decoder, prompt), tokens, parents, length, skip))
        for node in range(skip, size):
            branch = [tokens[index] for index in path_to(node, parents)]
            expected.append(plain(oracle, prompt + branch).logits[0, -1])
    logits, hidden = decoder.forward(feeds)
    assert hidden is None
    assert_close(logits, torch.stack(expected))


@pytest.mark.parametrize("dtype", native.DTYPES)
@pytest.mark.parametrize("family", [*FAMILIES, "gemma3"])
def test_ragged_trees_give_the_float32_models_logits(family, dtype):
    check_ragged_trees(build(family, dtype))


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("dtype", native.DTYPES)
def test_each_vector_width(dtype):
    with threads(2):
        check_ragged_trees(build("gemma3_text", dtype, head_dim=24, intermediate_size=300))


@pytest.mark.parametrize("offsets", [[12], [4, 4, 20]])
def test_weights_may_start_anywhere_in_a_cache_line(offsets):
    model = build("qwen3", torch.bfloat16, hidden_size=64, intermediate_size=96)
    for parameter, offset in zip(model.parameters(), itertools.cycle(offsets)):
        parameter.data = misaligned(parameter.data, offset)
    check_ragged_trees(model)


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("window", [5, 600])
def test_a_long_prompt_runs_in_chunks(window):
    model, tokens = build("qwen2", sliding_window=window), text(1200)
    decoder = fuse(model)
    with threads(2):
        logits, _ = decoder.forward([chain(decoder.new_cache(), tokens, skip=500)])
    assert_close(logits, plain(model, tokens).logits[0, 500:])


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize(
    ("family", "length"),  # at 505 the tree crosses into a second span
    [("qwen2", 20), ("qwen2", 505), ("qwen2", 1100), ("qwen3_next", 300), ("gpt_oss", 300)],
)
def test_a_token_gets_the_same_bits_on_any_threads_and_in_any_chunks(family, length, monkeypatch):
    model, results = build(family, torch.bfloat16), []
    for count, chunk in ((1, 288), (2, 288), (3, 7)):
        monkeypatch.setattr(feed, "MAX_CHUNK_TOKENS", chunk)
        with threads(count), bits.backend_of(model, "fused") as backend:
            results.append(bits.assert_same_in_any_pass(backend, length, nodes=40))
    assert all(map(results[0].equal, results))


def test_keep_makes_a_branch_the_cached_text():
    model, prompt, (tokens, parents) = build(), text(7), random_tree(200, 2)
    decoder, path = fuse(model), path_to(199, parents)
    cache = prefilled(decoder, prompt)
    decoder.forward([Feed(cache, tokens, parents, 7, 200)])
    assert cache.length == 7
    cache.keep(path)
    whole = [*prompt, *(tokens[node] for node in path), 5]
    assert cache.length == len(whole) - 1
    assert_close(decoder.forward([chain(cache, [5])])[0], plain(model, whole).logits[0, -1:])


@pytest.mark.parametrize("family", ["qwen3", "gemma4_text", "qwen3_next", "lfm2"])
@pytest.mark.parametrize("length", [2, 21])
def test_the_cache_is_read_and_written_in_transformers_layout(family, length):
    model, tokens = build(family), text(length + 1)
    decoder, expected = fuse(model), plain(model, tokens).logits[0, -1:]
    with torch.inference_mode():
        exported = prefilled(decoder, tokens[:-1]).export(length)
    load_row(stock := transformers.DynamicCache(config=model.config), exported)
    assert_close(plain(model, tokens[-1:], **{tiny.CACHE: stock}).logits[0], expected)

    stock = plain(model, tokens[:-1], use_cache=True)[tiny.CACHE]
    kv, cache = export_row(stock, length), decoder.new_cache()
    kv.states = {index: recurrence_of(layer, 0) for index, layer in kv.states.items()}
    cache.load(kv)
    assert_close(decoder.forward([chain(cache, tokens[-1:])])[0], expected)


def test_rotary_positions_need_not_be_cache_slots():
    model, tokens = build(), text(6)
    decoder = fuse(model)
    logits, _ = decoder.forward(
        [chain(prefilled(decoder, tokens[:4]), tokens[4:])._replace(position=900)]
    )
    positions, mask = torch.tensor([[0, 1, 2, 3, 900, 901]]), torch.ones(1, 6)
    assert_close(
        logits, plain(model, tokens, position_ids=positions, attention_mask=mask).logits[0, 4:]
    )


@pytest.mark.parametrize("layers", [(1, 0), (0, 2)])
def test_hidden_states_cover_every_node(layers, monkeypatch):
    monkeypatch.setattr(feed, "MAX_CHUNK_TOKENS", 4)
    model, tokens = build("gemma3_text"), text(9)
    output = plain(model, tokens, output_hidden_states=True)  # leaves its idle hooks behind
    decoder = fuse(model)
    logits, hidden = decoder.forward([chain(decoder.new_cache(), tokens, skip=8)], layers)
    assert_close(logits, output.logits[0, 8:])
    for layer, state in zip(layers, hidden.chunk(2, -1), strict=True):
        normed = model.model.norm(state).detach() if layer == 2 else state
        assert_close(normed, output.hidden_states[layer][0])


def test_threads_share_a_decoder():
    decoder = fuse(build())

    def run(seed):
        return decoder.forward([chain(decoder.new_cache(), text(50 + seed, seed))])[0]

    expected = [run(seed) for seed in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(run, range(24)), expected))


def test_default_dtype_and_device_do_not_matter():
    model = build()
    expected = plain(model, text(5)).logits[0]
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"):
            decoder = fuse(model)
            logits, _ = decoder.forward([chain(decoder.new_cache(), text(5))])
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(logits, expected)


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"tokens": [1, VOCAB]}, IndexError),
        ({"tokens": [-1, 1]}, IndexError),
        ({"tokens": [1, float("nan")]}, TypeError),
        ({"parents": [-1, 1]}, ValueError),
        ({"parents": [-2, 0]}, ValueError),
        ({"parents": [-1]}, ValueError),
        ({"skip": 3}, ValueError),
        ({"skip": -1}, ValueError),
    ],
)
def test_a_bad_feed_is_refused(changes, error):
    decoder = fuse(build())
    with pytest.raises(error):
        decoder.forward([chain(decoder.new_cache(), [1, 2])._replace(**changes)])


def test_misuse_of_a_cache_is_refused():
    decoder = fuse(build())
    cache = decoder.new_cache()
    assert decoder.forward([Feed(cache, [1, 2, 3], [-1, -1, 1], 0, 3)])[0].shape == (0, VOCAB)
    for misuse, match in (
        (lambda: cache.keep([0, 2]), "path"),
        (lambda: cache.keep([3]), "path"),
        (lambda: cache.truncate(-1), "negative"),
        (lambda: cache.load(KV(1, [torch.zeros(2, 1, 8)], 1)), "tensors"),
        (lambda: prefilled(fuse(build("qwen3_next")), [1, 2]).truncate(1), "cut back"),
        (lambda: decoder.forward([chain(cache, [1])] * 2), "of its own"),
        (lambda: decoder.forward([chain(cache, [1])], (3,)), "hidden_layers"),
        (lambda: fuse(build("qwen3")).forward([chain(cache, [1])]), "new_cache"),
    ):
        with pytest.raises(ValueError, match=match):
            misuse()


def test_replaced_weights_stay_alive_until_the_next_decoder():
    model = build(vocab_size=250_000)  # large enough to be unmapped when it is freed
    decoder, expected = fuse(model), plain(model, [3]).logits[0]
    model.lm_head.weight.data = -model.lm_head.weight.data
    assert_close(decoder.forward([chain(decoder.new_cache(), [3])])[0], expected)
    decoder = fuse(model)
    assert_close(decoder.forward([chain(decoder.new_cache(), [3])])[0], -expected)


def test_a_storage_freed_later_raises():
    model = build()
    decoder = fuse(model)
    up(model).weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        decoder.forward([chain(decoder.new_cache(), [3])])


@pytest.mark.parametrize("dtype", native.DTYPES)
def test_matches_notices_a_small_difference_and_spares_the_random_stream(dtype, monkeypatch):
    model, rotate = build(dtype=dtype), modeling_llama.rotate_half
    decoder, state = fuse(model), torch.get_rng_state()
    monkeypatch.setattr(
        modeling_llama, "rotate_half", lambda x: rotate(x) * (1.01 + 0 * torch.rand(()))
    )
    assert not decoder.matches(model)
    assert torch.equal(torch.get_rng_state(), state)


def up(model):
    return model.model.layers[1].mlp.up_proj


def wrapped(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


class Quantized(nn.Linear):
    pass


class Packed(torch.Tensor):
    pass


CHANGES = [
    ("not on the CPU", lambda m, _: m.to("meta")),
    ("training", lambda m, _: setattr(m.train().model.layers[0], "drop", nn.Dropout(0.1))),
    ("float64", lambda m, _: m.double()),
    ("differ in dtype", lambda m, _: up(m).half()),
    ("hook", lambda m, _: m.register_forward_hook(print)),
    ("hook", lambda m, _: m.model.layers[0].register_forward_hook(print)),
    ("hook", lambda m, _: m.model.rotary_emb.register_forward_hook(print)),
    ("hook", lambda m, _: m.model.layers[0].mlp.act_fn.register_forward_hook(print)),
    ("hook", lambda m, _: up(m).register_forward_pre_hook(print)),
    ("replaced", lambda m, p: p.setattr(up(m), "forward", wrapped(up(m).forward))),
    ("replaced", lambda m, p: p.setattr(nn.Linear, "forward", wrapped(nn.Linear.forward))),
    ("replaced", lambda m, p: p.setattr(type(m), "forward", wrapped(type(m).forward))),
    ("replaced", lambda _, p: p.setattr(modeling_llama, "rotate_half", torch.neg)),
    ("quantized", lambda m, p: p.setattr(up(m), "__class__", Quantized)),
    ("quantized", lambda m, p: p.setattr(up(m), "weight", nn.Parameter(Packed(70, 48)))),
    ("no storage", lambda m, _: up(m).weight.untyped_storage().resize_(0)),
    ("contiguous", lambda m, p: p.setattr(up(m).weight, "data", torch.ones(48, 70).T)),
    ("shape", lambda m, p: p.setattr(up(m).weight, "data", torch.ones(60, 48))),
    ("compiled", lambda m, _: m.model.compile(backend="eager")),
    ("compiled", lambda m, p: p.setattr(m, "forward", torch.compile(m.forward, backend="eager"))),
    ("flex_attention", lambda m, p: p.setattr(m.config, "_attn_implementation", "flex_attention")),
    ("not causal", lambda m, p: p.setattr(m.config, "is_causal", False, raising=False)),
    ("layer types", lambda m, p: p.setattr(m.config, "sliding_window", 4, raising=False)),
    ("unknown structure", lambda m, _: m.model.layers.pop(1)),
    ("unavailable", lambda _, p: p.setattr(native, "_library", lambda *_: None)),
]  # fmt: skip


@pytest.mark.parametrize(("reason", "change"), CHANGES, ids=[reason for reason, _ in CHANGES])
def test_it_steps_aside_once_the_model_is_changed(reason, change, monkeypatch):
    model = build()
    fuse(model)
    change(model, monkeypatch)
    assert reason in FusedDecoder.of(model)


def test_another_calls_routing_of_linear_layers_is_no_obstacle():
    model = build(dtype=torch.bfloat16, intermediate_size=400)
    assert linear.covers(model)
    with torch.no_grad(), linear.attached(model), linear.active():
        assert fuse(model).matches(model)


def test_it_steps_aside_for_other_models():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert "static" in FusedDecoder.of(build(rope_parameters=rope))
    assert "shape of heads" in FusedDecoder.of(build(head_dim=12))
    assert "unknown architecture" in FusedDecoder.of(build("olmo2"))
    assert "act_fn" in FusedDecoder.of(build(hidden_act="relu"))


def test_it_steps_aside_for_modes():
    model = build()
    with nn.modules.module.register_module_forward_hook(print):
        assert "global" in FusedDecoder.of(model)


def test_it_steps_aside_for_offloaded_layers():
    accelerate, model = pytest.importorskip("accelerate"), build()
    accelerate.cpu_offload(model.model.layers[1], "cpu")
    assert "offloaded" in FusedDecoder.of(model)
