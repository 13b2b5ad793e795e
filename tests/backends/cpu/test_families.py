"""Each family's own parts, against Transformers' forward in float32."""

import copy
import warnings

import pytest
import torch
import transformers
from transformers.integrations import moe

from hf_hybrid_spec import FallbackWarning, HybridCandidateGenerator
from hf_hybrid_spec.backends.cpu import feed, quantized
from hf_hybrid_spec.backends.cpu.decoder import FusedDecoder
from hf_hybrid_spec.backends.cpu.kernels.structs import OpKind
from hf_hybrid_spec.backends.cpu.program import Buffer, Op, assemble
from hf_hybrid_spec.policy.cost import DENSE
from hf_hybrid_spec.target.model import sparsity_of
from tests import tiny
from tests.backends.cpu.families import FAMILIES, LONG, build
from tests.backends.cpu.kernels.machine import each_width, threads  # noqa: F401
from tests.backends.cpu.test_fused_decoder import (
    assert_close,
    chain,
    check_ragged_trees,
    fuse,
    plain,
    prefilled,
    text,
)
from tests.hf.test_caches import states
from tests.zoo import building

ENDLESS = {"eos_token_id": None}
MIXTURES = ["mixtral", "qwen3_moe", "qwen3_5_moe_text", "gpt_oss", "gemma4_text with experts"]


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3_5_text", "layers.0.linear_attn"),
        ("qwen3_next", "layers.0.linear_attn"),
        ("qwen3_5_text", "layers.1.self_attn"),
        ("lfm2", "layers.0.conv"),
        ("gpt_oss", "layers.0.self_attn"),
        ("gemma4_text", "layers.3.self_attn"),
        ("ministral3", "layers.1.self_attn"),
        ("phi3 with long rope", "layers.0.self_attn"),
        ("phi3", "layers.0.mlp"),
        ("gpt_oss", "layers.1.mlp"),
        ("mixtral", "layers.0.mlp"),
        ("qwen3_5_moe_text", "layers.0.mlp"),
    ],
)
def test_a_block_gives_its_modules_output(family, name):
    model, tokens, outputs = build(family), text(40), []
    decoder, layer = fuse(model), int(name.split(".")[1])
    with model.model.get_submodule(name).register_forward_hook(
        lambda *hooked: outputs.append(hooked[2])
    ):
        plain(model, tokens)
    expected = outputs[0][0] if isinstance(outputs[0], tuple) else outputs[0]
    ops = list(decoder.weights.ops((layer,)))
    start = next(index for index, op in enumerate(ops) if op.kind is OpKind.TAP)
    del ops[start]
    # A block's output is the first thing that is added or normalized under one of these names.
    ends = [
        index
        for index, op in enumerate(ops)
        if index >= start and op.source.name in ("output", "mixed") and op.out.name != "mixed"
    ]
    end = ends[name.endswith("mlp")]
    source = Buffer(ops[end].source.name, model.config.hidden_size)
    ops.insert(end, Op(OpKind.TAP, source=source, settings=(0,), is_lasting=True))
    got = decoder.run(assemble(tuple(ops), 4), [chain(decoder.new_cache(), tokens)])[1]
    assert_close(got, expected.reshape(got.shape))


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss"])
def test_each_vector_width(family):
    with threads(2):
        check_ragged_trees(build(family, torch.bfloat16))


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        (
            "qwen3_5_text",
            {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
        ),
        ("gemma4_text", {"head_dim": 256, "global_head_dim": 512, "sliding_window": 512}),
        ("qwen3_next", {"num_experts": 512, "num_experts_per_tok": 10}),
        ("gpt_oss", {"head_dim": 64, "sliding_window": 128, "num_local_experts": 32}),
    ],
)
def test_published_heads_windows_and_experts_on_a_long_text(family, sizes):
    model, tokens = build(family, initializer_range=0.05, **sizes), text(700)
    decoder = fuse(model)
    cache, logits = decoder.new_cache(), []
    with threads(2):
        for start in range(0, 700, 140):
            logits.append(decoder.forward([chain(cache, tokens[start : start + 140])])[0])
            cache.keep(range(140))
    assert_close(torch.cat(logits), plain(model, tokens).logits[0])


@pytest.mark.parametrize("family", MIXTURES)
def test_every_expert_counts(family):
    model, tokens = build(family), text(280)
    decoder = fuse(model)

    def logits():
        return decoder.forward([chain(decoder.new_cache(), tokens)])[0]

    with threads(3):
        assert_close(before := logits(), plain(model, tokens).logits[0])
    *_, stack = (
        weight for name, weight in model.named_parameters() if name.endswith("experts.down_proj")
    )
    for expert in stack.data:
        expert.neg_()
        assert not logits().equal(before)
        expert.neg_()


def test_an_expert_that_no_token_wakes_is_not_read():
    model = build("gpt_oss")
    for layer in model.model.layers:
        layer.mlp.router.bias.data[0] = -1e4
    expected = plain(model, text(30)).logits[0]
    for layer in model.model.layers:
        layer.mlp.experts.gate_up_proj.data[0] = torch.nan
    decoder = fuse(model)
    assert_close(decoder.forward([chain(decoder.new_cache(), text(30))])[0], expected)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_the_copy_rounds_each_expert_and_leaves_the_router(family):
    model = build(family)
    for name, weight in model.named_parameters():  # so that the experts decide the logits
        weight.data *= 0 if "o_proj" in name or "mlp.down_proj" in name else 1
    decoder = fuse(model)
    rounded, feeds = (
        quantized.QuantizedCopy(decoder, text(40)),
        [chain(decoder.new_cache(), text(60))],
    )
    exact, got = decoder.forward(feeds)[0], decoder.run(rounded.program(decoder), feeds)[0]
    assert 0 < ((got - exact).norm(dim=1) / exact.norm(dim=1)).nanmedian() < 0.3
    sensitive = [op.matrix.rows for op in decoder.weights.ops() if op.is_sensitive]
    assert set(sensitive) == {len(model.model.layers[1].mlp.experts.down_proj)}


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "llama"])
def test_generating_in_a_padded_batch_with_the_self_draft(family):
    model, inputs = build(family, torch.bfloat16, **ENDLESS), tiny.prompts(9, 2, 13)
    expected = copy.deepcopy(model).float().generate(**inputs, max_new_tokens=24)
    generator = HybridCandidateGenerator(sources=["self"], cost=tiny.FLAT, max_draft_tokens=12)
    assert model.generate(**inputs, max_new_tokens=24, assistant_model=generator).equal(expected)
    tiny.assert_speculated(generator, 24)
    assert generator.last_stats.runner == "fused" and generator.last_stats.accepted["self"]


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "gemma4_text"])
def test_rows_that_ran_ahead_are_taken_back_from_a_returned_cache(family):
    model, inputs = build(family, **ENDLESS), tiny.prompts(12, 12)
    options = {**inputs, "max_new_tokens": 300, "return_dict_in_generate": True}
    generator = tiny.primed(model.generate(**options).sequences[:1])  # it knows only the first row
    options["stopping_criteria"] = [lambda ids, _: torch.full((len(ids),), ids.shape[1] >= 30)]
    expected, ours = model.generate(**options), model.generate(**options, assistant_model=generator)
    assert ours.sequences.equal(expected.sequences) and generator.last_stats.accepted.total()
    caches = (states(output[tiny.CACHE]) for output in (ours, expected))
    torch.testing.assert_close(*caches, atol=2e-4, rtol=0)


def test_a_cache_without_the_models_windows_gets_the_whole_text():
    model, inputs = build("mistral", **ENDLESS), tiny.prompts(300)
    caches = [transformers.DynamicCache() for _ in range(2)]
    expected = model.generate(**inputs, max_new_tokens=150, **{tiny.CACHE: caches[0]})
    given = {tiny.CACHE: caches[1], "assistant_model": (generator := tiny.primed(expected))}
    assert model.generate(**inputs, max_new_tokens=150, **given).equal(expected)
    assert generator.last_stats.runner == "fused"
    torch.testing.assert_close(*map(states, caches), atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", ["mistral", "qwen3_5_text"])
def test_windows_and_recurrent_layers_keep_a_bounded_part_of_the_text(family):
    model = build(family, **({"layer_types": 3 * ["linear_attention"]} if "qwen" in family else {}))
    decoder = fuse(model)
    cache, sizes = prefilled(decoder, text(280)), []
    for _ in range(100):
        decoder.forward([chain(cache, text(16), skip=16)])
        cache.keep(range(16))
        sizes.append(cache.nbytes)
    assert max(sizes) == sizes[0] <= prefilled(decoder, text(280)).nbytes


@pytest.mark.parametrize("length", [10, 30, 50])
def test_long_rope_before_across_and_past_its_switch(length, monkeypatch):
    monkeypatch.setattr(feed, "MAX_CHUNK_TOKENS", 16)
    sizes = {"max_position_embeddings": 160, "original_max_position_embeddings": 40}
    model = build("phi3 with long rope", rope_parameters=dict(LONG), **sizes, **ENDLESS)
    options = {**tiny.prompts(length), "max_new_tokens": 24, "output_logits": True}
    options["return_dict_in_generate"] = True
    expected = copy.deepcopy(model).generate(**options)
    generator = tiny.primed(expected.sequences)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        ours = model.generate(**options, candidate_generator=generator)
    torch.testing.assert_close(ours.logits, expected.logits, atol=2e-4, rtol=0)
    if length != 30 or not transformers.__version__.startswith("5.17."):  # it loses the text there
        tiny.assert_speculated(generator, 24)
        assert generator.last_stats.runner == "fused"


def test_a_placeholder_without_its_image_is_embedded_as_gemma_4_embeds_it():
    model = building.build("image", "gemma4")
    tokens, decoder = [30, model.config.image_token_id, 31], fuse(model)
    assert_close(
        decoder.forward([chain(decoder.new_cache(), tokens)])[0], plain(model, tokens).logits[0]
    )


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_a_recurrent_model_that_is_changed_in_mid_call_goes_on_in_its_own_forward(family):
    results = []
    for is_ours in False, True:
        model = build(family, **ENDLESS)
        options = {**tiny.prompts(9), "max_new_tokens": 30, "return_dict_in_generate": True}
        generator = tiny.primed(model.generate(**options).sequences) if is_ours else None

        def change(ids, scores, model=model):
            if ids.shape[1] == 22:
                model.lm_head.weight.data.neg_()
            return scores

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FallbackWarning)
            given = {"logits_processor": [change], "candidate_generator": generator}
            results.append(model.generate(**options, **given))
    assert results[1].sequences.equal(results[0].sequences)
    assert (
        generator.last_stats.accepted.total()
        and "changed the model" in generator.last_stats.fallback_reason
    )
    torch.testing.assert_close(
        *(states(result[tiny.CACHE]) for result in results), atol=2e-4, rtol=0
    )


def test_the_rounding_of_transformers_chunked_delta_rule_does_not_fail_the_check():
    model = building.build("causal", "qwen3_5_moe_text")  # its chunks differ from its steps by 3e-4
    assert fuse(model).matches(model)


def test_it_steps_aside_for_what_it_cannot_vouch_for(monkeypatch):
    assert "padding" in FusedDecoder.of(build("lfm2", conv_bias=True))
    model = build("mixtral")
    model.set_experts_implementation("grouped_mm")
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "grouped_mm", lambda *_: None)
    assert "custom" in FusedDecoder.of(model)


def test_the_scheduler_drafts_less_for_a_mixture(monkeypatch):
    assert sparsity_of(build()) == DENSE
    sizes = {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 400}
    model, inputs = build("qwen3_moe", **sizes, **ENDLESS), tiny.prompts(60, vocab=20)
    share, chance = sparsity = sparsity_of(model)
    assert chance == 1 / 16 and 0.85 < share < 1 and sparsity.reads(1) == 1 < sparsity.reads(2) < 2
    monkeypatch.setattr("hf_hybrid_spec.policy.cost.MeasuredCost.observe", lambda *_: None)
    drafted = []
    for assumed in sparsity, DENSE:
        monkeypatch.setattr(
            "hf_hybrid_spec.backends.use.sparsity_of", lambda _, assumed=assumed: assumed
        )
        generator = HybridCandidateGenerator()
        copy.deepcopy(model).generate(**inputs, max_new_tokens=40, candidate_generator=generator)
        drafted.append(generator.last_stats.drafted.total())
    assert drafted[0] < drafted[1] / 2
