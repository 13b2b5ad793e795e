import functools

import pytest
import torch
import transformers

from hf_hybrid_spec import FallbackWarning, HybridCandidateGenerator, ModelCandidateGenerator
from hf_hybrid_spec.backends.cpu.kernels import gemm
from hf_hybrid_spec.backends.eager import linear
from tests import tiny
from tests.zoo import building
from tests.zoo.inputs import text_or_speech

KINDS = ["t5", "bart", "marian"]


@functools.cache
def shared(kind):
    return building.build("speech" if kind == "whisper" else "seq2seq", kind)


def assert_same(model, inputs, generator=None, **options):
    options = {"max_new_tokens": 24, **inputs, **options}
    torch.manual_seed(0)
    plain = model.generate(**options)
    sequences = getattr(plain, "sequences", plain)
    if generator is None:
        generator = HybridCandidateGenerator(cost=tiny.FLAT)
        generator.history.warm(sequences)
    torch.manual_seed(0)
    ours = model.generate(**options, candidate_generator=generator)
    assert getattr(ours, "sequences", ours).equal(sequences)
    tiny.assert_speculated(generator, 24)
    return plain, ours


@pytest.mark.parametrize("lengths", [(11,), (5, 13)])
@pytest.mark.parametrize("kind", [*KINDS, "whisper"])
def test_same_tokens_logits_and_cache(kind, lengths):
    model = shared(kind)
    options = {"return_dict_in_generate": True, "output_logits": True}
    plain, ours = assert_same(model, text_or_speech(model, *lengths), **options)
    assert type(ours) is type(plain) and ours.keys() == plain.keys()
    torch.testing.assert_close(ours.logits, plain.logits, atol=1e-3, rtol=0)
    for part in ("self_attention_cache", "cross_attention_cache"):
        caches = (getattr(output[tiny.CACHE], part) for output in (ours, plain))
        keys = ([layer.keys for layer in cache.layers] for cache in caches)
        torch.testing.assert_close(*keys, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 3},
        {"no_repeat_ngram_size": 3, "encoder_no_repeat_ngram_size": 2},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 3},
        {"decoder_input_ids": torch.tensor([[2, 50, 60]])},
    ],
    ids=lambda options: next(reversed(options)),
)
def test_options(options):
    assert_same(shared("bart"), text_or_speech(shared("bart"), 11), **options)


@pytest.mark.parametrize("kind", ["t5", "whisper"])
def test_padding_in_the_decoders_prompt(kind):
    model, ids = shared(kind), torch.tensor([[2, 50, 60, 70], [0, 0, 2, 60]])
    inputs = text_or_speech(model, 5, 13)
    inputs |= {"decoder_input_ids": ids, "decoder_attention_mask": (ids > 0).long()}
    # Whisper's own generate() makes such prompts from earlier segments of long audio.
    generate = functools.partial(transformers.GenerationMixin.generate, model, max_new_tokens=24)
    plain, generator = generate(**inputs), HybridCandidateGenerator(cost=tiny.FLAT)
    generator.history.warm(plain)
    assert generate(**inputs, candidate_generator=generator).equal(plain)
    tiny.assert_speculated(generator, 24)


def test_the_source_drafts_for_each_row_and_stays_out_of_the_history():
    model, inputs = shared("t5"), text_or_speech(shared("t5"), 24, 24)

    def copying(ids, scores):
        wanted = inputs["input_ids"][:, ids.shape[1] - 1, None]
        return torch.full_like(scores, -torch.inf).scatter(1, wanted, 0.0)

    generator = HybridCandidateGenerator(cost=tiny.FLAT)
    assert_same(model, inputs, generator, logits_processor=[copying], max_new_tokens=20)
    assert generator.last_stats.target_passes <= 5
    assert len(generator.history) == 2 * 21


def test_an_encoders_output_in_place_of_its_input():
    model, inputs = shared("t5"), text_or_speech(shared("t5"), 5, 13)
    encoded = {"encoder_outputs": model.get_encoder()(**inputs)}
    assert_same(model, encoded | {"attention_mask": inputs["attention_mask"]})


def test_a_hook_that_observes():
    model, seen = building.build("seq2seq", "t5"), []
    model.decoder.register_forward_hook(lambda *_: seen.append(1), with_kwargs=True)
    with tiny.vouching():
        for _ in range(2):  # the first call also has the probe's passes
            seen.clear()
            assert_same(model, text_or_speech(model, 11))
    assert 24 < len(seen) < 40


def test_beams_and_a_static_cache_fall_back():
    model, inputs = shared("t5"), text_or_speech(shared("t5"), 11)
    for options in ({"num_beams": 2}, {"cache_implementation": "static"}):
        options |= {**inputs, "max_new_tokens": 8}
        with pytest.warns(FallbackWarning, match=r"beam|[sS]tatic"):
            ours = model.generate(**options, candidate_generator=HybridCandidateGenerator())
        assert ours.equal(model.generate(**options))


@pytest.mark.parametrize("lengths", [(11,), (5, 13)])
@pytest.mark.parametrize("kind", ["t5", "whisper"])
def test_as_its_own_drafter_it_reads_each_rows_source(kind, lengths):
    generator = ModelCandidateGenerator(shared(kind), policy="score", cost=tiny.FLAT)
    assert_same(shared(kind), text_or_speech(shared(kind), *lengths), generator, max_new_tokens=25)
    assert generator.last_stats.accepted == generator.last_stats.drafted


def test_a_drafter_by_name_and_with_several_answers(tmp_path):
    tiny.imitator(shared("bart"), 0.002).save_pretrained(tmp_path)
    generator = HybridCandidateGenerator(tmp_path, sources=["model"], cost=tiny.FLAT)
    options = {"do_sample": True, "top_k": 1, "num_return_sequences": 2}
    assert_same(shared("bart"), text_or_speech(shared("bart"), 5, 9), generator, **options)


def test_a_bare_decoder_reads_what_the_target_has_encoded(tmp_path):
    model = shared("whisper")
    model.save_pretrained(tmp_path)
    decoder = transformers.WhisperForCausalLM.from_pretrained(tmp_path)
    generator = ModelCandidateGenerator(decoder, policy="score", cost=tiny.FLAT)
    assert_same(model, text_or_speech(model, 1, 1), generator, max_new_tokens=25)
    assert generator.last_stats.accepted == generator.last_stats.drafted


def test_a_drafter_without_a_source_is_left_out():
    model, inputs = shared("t5"), text_or_speech(shared("t5"), 11)
    encoded = {"encoder_outputs": model.get_encoder()(**inputs)}
    generator = HybridCandidateGenerator(model, cost=tiny.FLAT)
    generator.history.warm(model.generate(**inputs, max_new_tokens=24))
    with pytest.warns(UserWarning, match="left out of this call: its encoder needs `input_ids`"):
        assert_same(model, encoded, generator)


def test_drafters_of_another_kind(inputs):
    generator = HybridCandidateGenerator(building.build("causal", "llama"), cost=tiny.FLAT)
    source = text_or_speech(shared("t5"), 5, 11)
    generator.history.warm(shared("t5").generate(**source, max_new_tokens=24))
    assert_same(shared("t5"), source, generator)
    with pytest.raises(ValueError, match="can only draft for another"):
        tiny.shared().generate(**inputs, candidate_generator=HybridCandidateGenerator(shared("t5")))
    with pytest.raises(ValueError, match="cannot draft with"):
        shared("t5").generate(**source, assistant_early_exit=1, candidate_generator=generator)


@pytest.mark.parametrize("fast", [True, False])
def test_the_encoder_gets_our_matmul_and_is_left_as_it_was(fast, monkeypatch):
    model, widths, matmul = shared("t5"), [], gemm.linear
    monkeypatch.setattr(linear, "SMALLEST", 1)
    monkeypatch.setattr(gemm, "linear", lambda x, *a: widths.append(len(x)) or matmul(x, *a))
    inputs = text_or_speech(model, 77)
    generator = HybridCandidateGenerator(cost=tiny.FLAT, fast_linear=fast)
    generator.history.warm(model.generate(**inputs, max_new_tokens=24))
    assert_same(model, inputs, generator)
    assert widths[:1] == [77] * fast
    tiny.assert_unpatched(model)
