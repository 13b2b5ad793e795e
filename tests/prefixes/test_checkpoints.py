"""Resuming models whose windows or recurrent layers forget, and prompts with a new image."""

import functools

import pytest
import torch
import transformers
from transformers import GenerationConfig

from hf_hybrid_spec.backends import probe, use
from hf_hybrid_spec.prefixes.cache import LATEST_CHECKPOINTS
from hf_hybrid_spec.runners.reuse import CHECKED_TOKENS, TAIL_TOKENS
from tests import tiny
from tests.backends.cpu.families import build
from tests.backends.test_multimodal import assert_same_logits, knowing, shared
from tests.prefixes.test_prefix_cache import both_runners, held, new, reused, run
from tests.zoo.inputs import with_images

TEXT = tiny.prompts(900)["input_ids"][0].tolist()
SYSTEM = TEXT[:100]
forgetting = pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text", "mistral", "lfm2"])
model_of = functools.cache(functools.partial(build, eos_token_id=None))


@both_runners
@forgetting
def test_a_shared_system_prompt_is_reused_once_two_prompts_have_parted(family, fast):
    model, generator = model_of(family), new(fast_linear=fast)
    prompts = [[*SYSTEM, 2 + row, *TEXT[200:230]] for row in range(3)]
    assert [reused(model, generator, prompt) for prompt in prompts] == [0, 0, 100]


@both_runners
@forgetting
def test_a_prompt_that_is_sent_again(family, fast):
    model, generator = model_of(family), new(fast_linear=fast)
    counts = [reused(model, generator, SYSTEM) for _ in range(3)]
    assert counts == [0, *2 * [100 - TAIL_TOKENS + CHECKED_TOKENS]]


@both_runners
@forgetting
def test_a_template_that_rewrites_the_end_of_the_last_prompt(family, fast):
    model, generator, marker = model_of(family), new(fast_linear=fast), [3, 4, 5, 6]
    for end in range(100, 300, 50):
        expected = end - 50 + len(marker) - TAIL_TOKENS + CHECKED_TOKENS
        assert reused(model, generator, TEXT[:end] + marker) == (expected if end > 100 else 0)


@pytest.mark.parametrize(("family", "fast"), [("qwen3_5_text", True), ("gemma4_text", False)])
def test_rows_of_a_batch_and_of_a_session_share_a_prefix(family, fast):
    model, generator = model_of(family), new(fast_linear=fast)
    rows = [[*TEXT[:300], 2 + row, *TEXT[400 : 403 + 20 * row]] for row in range(3)]
    assert reused(model, generator, *rows, TEXT[500:520]) >= 2 * 290
    config, generator = GenerationConfig(max_new_tokens=5), new(fast_linear=fast)
    outputs = model.generate_batch(rows, config, candidate_generator=generator).values()
    assert generator.last_stats.reused_tokens >= 290
    for ids, output in zip(rows, outputs, strict=True):
        expected = model.generate(torch.tensor([ids]), config)[0, -5:].tolist()
        assert expected == output.generated_tokens


@both_runners
def test_a_text_that_fits_the_window_is_resumed_anywhere(fast):
    model, generator = model_of("mistral", sliding_window=200), new(fast_linear=fast)
    run(model, generator, SYSTEM)
    assert reused(model, generator, SYSTEM[:70] + TEXT[300:500]) == 70


def test_a_long_chat_keeps_its_first_checkpoint_and_its_latest():
    model, generator = model_of("qwen3_5_text"), new()
    for end in range(100, 500, 40):
        run(model, generator, TEXT[:end], max_new_tokens=1)
    entries = generator._setup.prefixes._recent
    assert sum(hasattr(entry, "prefix") for entry in entries) == 1 + LATEST_CHECKPOINTS
    assert held(generator) == sum(entry.nbytes for entry in entries)
    assert reused(model, generator, TEXT[:130]) == 100 - TAIL_TOKENS + CHECKED_TOKENS
    generator.history.clear()
    assert held(generator) == len(entries) == 0


def test_old_checkpoints_give_way_to_new_ones():
    model = model_of("qwen3_5_text")
    run(model, generator := new(), TEXT[:400], max_new_tokens=1)
    generator = new(prefix_cache=(limit := int(1.05 * held(generator))))
    counts = [reused(model, generator, TEXT[:end], max_new_tokens=1) for end in range(280, 401, 20)]
    assert all(counts[1:]) and held(generator) <= limit


@both_runners
@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_a_checkpoint_that_no_longer_holds_is_found_out(family, fast, monkeypatch):
    monkeypatch.setattr(use, "checksum", lambda *_: b"blind")
    model, generator = build(family, eos_token_id=None), new(fast_linear=fast)
    run(model, generator, SYSTEM)
    for weight in model.parameters():
        weight.data.mul_(1.02)
    assert [bool(reused(model, generator, SYSTEM)) for _ in range(2)] == [False, True]


def after_text(model, seed):
    """A prompt in which the system prompt comes before an image."""
    inputs = with_images(model, 9, seed=seed)
    firsts = {"input_ids": torch.tensor([SYSTEM]) + 10, "attention_mask": torch.ones(1, 100)}
    for name, tensor in inputs.items():
        if name in firsts or "token_type" in name:
            inputs[name] = torch.cat([firsts.get(name, torch.zeros(1, 100)).to(tensor), tensor], 1)
    return inputs


@both_runners
@pytest.mark.parametrize("kind", ["llava", "gemma3", "gemma4", "qwen2_5_vl", "qwen3_5"])
def test_the_text_before_a_new_image(kind, fast):
    model, generator = shared(kind), knowing(fast_linear=fast)
    for seed in range(3):
        assert_same_logits(model, after_text(model, seed), generator)
    if kind == "gemma3" and transformers.__version__.startswith("5.17."):
        assert generator.last_stats.reused_tokens == 0  # it fails the trial in this release
    else:
        assert 100 <= generator.last_stats.reused_tokens <= 103


@pytest.mark.parametrize("kind", ["llava", "gemma4", "qwen3_5"])
def test_a_chat_of_text_that_goes_on_with_an_image(kind):
    model, generator = shared(kind), knowing()
    inputs = after_text(model, 0)
    assert_same_logits(model, {"input_ids": inputs["input_ids"][:, :100]}, generator)
    assert assert_same_logits(model, inputs, generator).last_stats.reused_tokens >= 90


def test_a_model_that_cannot_go_on_into_an_image_runs_the_whole_prompt(monkeypatch):
    model, generator, cut = shared.__wrapped__("llava"), knowing(), probe.Prompts.cut

    def with_another_image(prompts, *arguments, **options):
        piece = cut(prompts, *arguments, **options)
        if piece.inputs[tiny.CACHE].get_seq_length() == 0 and "pixel_values" in piece.inputs:
            piece.inputs["pixel_values"] = torch.rand_like(piece.inputs["pixel_values"])
        return piece

    monkeypatch.setattr(probe.Prompts, "cut", with_another_image)
    for seed in range(2):
        assert_same_logits(model, after_text(model, seed), generator)
    assert generator.last_stats.reused_tokens == 0
