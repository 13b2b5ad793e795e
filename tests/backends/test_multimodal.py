import copy
import functools
import inspect
import sys
from contextlib import contextmanager

import pytest
import torch
import transformers

from hf_hybrid_spec import FallbackWarning, HybridCandidateGenerator
from tests import tiny
from tests.drafters.eagle3 import heads
from tests.zoo import building
from tests.zoo.inputs import text_or_speech, with_images

RUNNERS = {
    **{"llava": "fused", "idefics3": "fused", "gemma3": "fused", "qwen2_5_vl": "trees"},
    **{"qwen3_vl": "trees", "paligemma": "trees", "qwen3_5": "fused", "mllama": "chains"},
    **{"git": "chains", "gemma4": "fused"},
}
REUSING = ["llava", "idefics3", "gemma3", "qwen2_5_vl", "qwen3_5"]
LOGITS = {"max_new_tokens": 20, "return_dict_in_generate": True, "output_logits": True}
shared = functools.cache(functools.partial(building.build, "image"))


def knowing(*outputs, **options):
    generator = HybridCandidateGenerator(cost=tiny.FLAT, **options)
    for output in outputs:
        generator.history.warm(output.sequences[:, -20:])
    return generator


def assert_same_logits(model, inputs, generator=None, **options):
    """Tokens alone could hide a position that is slightly off."""
    torch.manual_seed(0)
    plain = model.generate(**inputs, **LOGITS, **options)
    generator = generator or knowing()
    generator.history.warm(plain.sequences[:, -20:])
    torch.manual_seed(0)
    ours = model.generate(**inputs, **LOGITS, **options, candidate_generator=generator)
    assert ours.sequences.equal(plain.sequences)
    torch.testing.assert_close(ours.logits, plain.logits, atol=1e-3, rtol=0)
    tiny.assert_speculated(generator, 20)
    return generator


@contextmanager
def encodings(model):
    """Without a hook or a patch, either of which would keep prefixes from being reused."""
    calls, code = [], inspect.unwrap(type(model.base_model).get_image_features).__code__

    def count(frame, event, _):
        calls.extend([1] * (event == "call" and frame.f_code is code))

    sys.setprofile(count)
    try:
        yield calls
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("lengths", [(11,), (5, 13)])
@pytest.mark.parametrize("kind", RUNNERS)
def test_images_alone_and_in_padded_batches(kind, lengths):
    if kind in ("mllama", "git") and transformers.__version__.startswith("5.17."):
        pytest.skip("in this release its steps differ from wider passes, so the call falls back")
    generator = assert_same_logits(shared(kind), with_images(shared(kind), *lengths))
    assert generator.last_stats.runner == RUNNERS[kind]


def test_rows_with_their_own_position_offsets_leave_the_batch_at_different_times():
    model = shared("qwen2_5_vl")
    inputs = with_images(model, 9, 9)
    # The first row has no image, and ends early.
    inputs["input_ids"][0][inputs["mm_token_type_ids"][0] > 0] = 30
    inputs["mm_token_type_ids"][0] = 0
    inputs |= {"pixel_values": inputs["pixel_values"][32:]}
    inputs |= {"image_grid_thw": inputs["image_grid_thw"][1:]}
    plain = model.generate(**inputs, max_new_tokens=30)
    generator = HybridCandidateGenerator(cost=tiny.FLAT, max_draft_tokens=3)
    generator.history.warm(plain[:, -30:])
    tiny.assert_same(model, inputs, generator, eos_token_id=int(plain[0, -27]))


def test_a_video():
    model = shared("qwen2_5_vl")
    image, config = with_images(model, 9), model.config
    inputs = {
        "input_ids": image["input_ids"].where(
            ~image["mm_token_type_ids"].bool(), config.video_token_id
        ),
        "mm_token_type_ids": 2 * image["mm_token_type_ids"],
        "pixel_values_videos": image["pixel_values"],
        "video_grid_thw": torch.tensor([[2, 4, 4]]),
        "second_per_grid_ts": torch.tensor([1.0]),
    }
    assert_same_logits(model, inputs)


def test_audio_is_keyed_as_images_are():
    model = building.build("seq2seq", "qwen2_audio")
    frames, token = 2 * model.config.audio_config.max_source_positions, model.config.audio_token_id
    ids = torch.tensor([[20] + [token] * 25 + list(range(30, 40))])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    inputs["feature_attention_mask"] = (torch.arange(frames) < 100).long()[None]
    first, second = torch.randn(2, 1, model.config.audio_config.num_mel_bins, frames)
    generator = knowing()
    for features, is_known in ((first, False), (second, False), (first, True)):
        assert_same_logits(model, inputs | {"input_features": features}, generator)
        assert bool(generator.last_stats.reused_tokens) == is_known


@pytest.mark.parametrize("kind", REUSING)
def test_a_second_question_about_an_image_skips_its_encoding(kind):
    model = shared(kind)
    first, other_image = with_images(model, 20), with_images(model, 20, seed=1)
    second = dict(first)
    for name in {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"} & {*first}:
        second[name] = torch.cat([first[name], first[name][:, -7:]], 1)
    generator = assert_same_logits(model, first)
    with encodings(model) as calls:
        assert_same_logits(model, second, generator)
        assert len(calls) == 1, "by plain decoding"
        assert generator.last_stats.reused_tokens >= first["input_ids"].shape[1]
        assert_same_logits(model, other_image, generator)
        assert len(calls) == 3 and not generator.last_stats.reused_tokens


def test_images_that_differ_in_the_order_of_two_pixels_share_nothing():
    model = shared("llava")
    inputs = with_images(model, 20)
    generator = assert_same_logits(model, inputs)
    inputs["pixel_values"][0, 0, 0, :4] = inputs["pixel_values"][0, 0, 0, :4].roll(2)
    assert not assert_same_logits(model, inputs, generator).last_stats.reused_tokens


def test_a_prompt_that_attends_both_ways_is_not_resumed():
    model = shared("paligemma")
    inputs = with_images(model, 20)
    inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    generator = assert_same_logits(model, inputs)
    inputs["input_ids"][0, -3:] = 33
    assert not assert_same_logits(model, inputs, generator).last_stats.reused_tokens


@pytest.mark.parametrize(
    ("kind", "name"), [("gemma3", ""), ("qwen3_vl", "mm_"), ("qwen3_5", "mm_")]
)
def test_text_with_a_processors_token_types_is_plain_text(kind, name):
    model = shared(kind)
    inputs = text_or_speech(model, 70)
    inputs[f"{name}token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    generator = assert_same_logits(model, inputs)
    assert assert_same_logits(model, inputs, generator).last_stats.reused_tokens >= 64


@pytest.mark.parametrize("lengths", [(20,), (20, 4)])
def test_token_types_that_matter_reach_every_pass(lengths):
    model, inputs = tiny.shared("gpt2"), tiny.prompts(*lengths)
    generator = assert_same_logits(model, inputs)
    for kind in (3, 4):
        inputs["token_type_ids"] = torch.full_like(inputs["input_ids"], kind)
        assert not assert_same_logits(model, inputs, generator).last_stats.reused_tokens


@pytest.mark.parametrize("lengths", [(9,), (9, 4)])
@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom", "lfm2"])
def test_embeddings_in_place_of_tokens(name, lengths):
    model, inputs = tiny.shared(name), tiny.prompts(*lengths)
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids")).detach()
    assert_same_logits(model, inputs)
    assert_same_logits(model, inputs, knowing(assistant_model=tiny.imitator(model)))


def test_embeddings_keep_their_stop_strings(model, inputs):
    embeddings, tokenizer = model.get_input_embeddings()(inputs["input_ids"]), tiny.tokenizer()
    whole = model.generate(inputs_embeds=embeddings, max_new_tokens=20)
    options = {"inputs_embeds": embeddings, "max_new_tokens": 20, "tokenizer": tokenizer}
    options["stop_strings"] = tokenizer.decode(whole[0, 9:12])
    generator = tiny.primed(whole)
    assert model.generate(**options, candidate_generator=generator).equal(whole[:, :12])
    tiny.assert_speculated(generator, 12)


@pytest.mark.parametrize("kind", ["llava", "qwen2_5_vl"])
def test_sampling_and_several_answers(kind):
    model, inputs = shared(kind), with_images(shared(kind), 9)
    assert_same_logits(model, inputs, do_sample=True)
    assert_same_logits(model, inputs, do_sample=True, top_k=1, num_return_sequences=2)


@pytest.mark.parametrize("kind", ["llava", "qwen2_5_vl"])
def test_a_second_turn_on_the_users_own_cache(kind):
    model, inputs = shared(kind), with_images(shared(kind), 9)
    first = model.generate(**inputs, **LOGITS)
    ours = model.generate(**inputs, **LOGITS, candidate_generator=knowing(first))
    ids = torch.cat([first.sequences, torch.tensor([[31, 32]])], 1)
    turn = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **LOGITS}
    plain = model.generate(**turn, **{tiny.CACHE: first[tiny.CACHE]})
    generator = knowing(plain)
    ours = model.generate(**turn, **{tiny.CACHE: ours[tiny.CACHE]}, candidate_generator=generator)
    torch.testing.assert_close(ours.logits, plain.logits, atol=1e-3, rtol=0)
    tiny.assert_speculated(generator, 20)


@pytest.mark.parametrize("kind", ["llava", "qwen2_5_vl"])
@pytest.mark.parametrize("is_text_only", [True, False])
def test_a_drafter_that_sees_no_image(kind, is_text_only):
    model = shared(kind)
    drafter = building.build("causal", "llama") if is_text_only else copy.deepcopy(model)
    generator = assert_same_logits(
        model, with_images(model, 5, 9), knowing(assistant_model=drafter)
    )
    assert generator.last_stats.drafter_passes


def test_a_fallback_still_sees_the_image():
    model, inputs = shared("llava"), with_images(shared("llava"), 9)
    options = {**inputs, "max_new_tokens": 8, "use_cache": False}
    with pytest.warns(FallbackWarning, match="KV cache"):
        ours = model.generate(**options, candidate_generator=knowing())
    assert ours.equal(model.generate(**options))


def test_an_input_that_changes_at_each_step_is_named(inputs):
    class Counting(type(tiny.shared())):
        def forward(self, input_ids=None, clock=None, **kwargs):
            return super().forward((input_ids + clock) % tiny.VOCAB, **kwargs)

        def _update_model_kwargs_for_generation(self, *args, **kwargs):
            updated = super()._update_model_kwargs_for_generation(*args, **kwargs)
            return updated | {"clock": updated["clock"] + 1}

    model = Counting(tiny.shared().config).eval()
    options = {"input_ids": inputs["input_ids"], "clock": torch.tensor(1), "max_new_tokens": 8}
    with pytest.warns(FallbackWarning, match="the model input `clock`"):
        ours = model.generate(**options, candidate_generator=knowing())
    assert ours.equal(model.generate(**options))


@pytest.mark.parametrize("kind", ["llava", "qwen2_5_vl"])
def test_a_head_reads_the_states_of_an_image_too(kind):
    model = shared(kind)
    head = heads.head(building.VOCAB, layer={"hidden_size": 64})
    generator, inputs = knowing(assistant_model=head), with_images(model, 20)
    for _ in range(2):
        assert assert_same_logits(model, inputs, generator).last_stats.drafter_passes
    assert generator.last_stats.reused_tokens
    embeddings = model.get_input_embeddings()(torch.arange(20, 30)[None]).detach()
    with pytest.warns(UserWarning, match=r"left out of this call.*`inputs_embeds`"):
        assert_same_logits(model, {"inputs_embeds": embeddings}, generator)
