"""whisper-tiny and SmolVLM-256M, which the first run downloads. espeak-ng made speech.wav."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.io import wavfile
from transformers import pipeline

from hf_hybrid_spec import FallbackWarning, HybridCandidateGenerator
from tests import tiny

pytestmark = pytest.mark.real
WHISPER = "openai/whisper-tiny"
SPEECH = Path(__file__).with_name("speech.wav")
EXAMPLES = Path(__file__).parents[1] / "examples" / "media"


@pytest.fixture(scope="module")
def pipe():
    return pipeline("automatic-speech-recognition", WHISPER, dtype="float32")


@pytest.fixture(scope="module")
def audio():
    return wavfile.read(SPEECH)[1].astype("float32") / 128 - 1


def test_the_speech_pipeline_on_long_audio_with_timestamps(pipe, audio):
    long, options = np.tile(np.pad(audio, (0, 150_000)), 3), {"num_beams": 1, "language": "en"}
    plain = pipe(long, return_timestamps=True, generate_kwargs=options)
    generator = HybridCandidateGenerator(pipe.model, cost=tiny.FLAT)
    options["candidate_generator"] = generator
    assert pipe(long, return_timestamps=True, generate_kwargs=options) == plain
    assert plain["chunks"][-1]["timestamp"][0] > 30 and "morning" in plain["text"]
    tiny.assert_speculated(generator, generator.last_stats.new_tokens // 2)
    assert len(generator.last_stats.token_sources) > 1, "one for each window of 30 seconds"


def test_a_batch_of_long_audio_that_is_conditioned_on_its_earlier_text(pipe, audio):
    rows = [
        np.concatenate([opening, np.zeros(400_000), audio]) for opening in (audio, audio[:40_000])
    ]
    extract = {"truncation": False, "padding": "longest", "return_attention_mask": True}
    inputs = pipe.feature_extractor(rows, sampling_rate=16_000, return_tensors="pt", **extract)
    options = {"language": "en", "return_timestamps": True, "condition_on_prev_tokens": True}
    options |= {"logprob_threshold": -2.0, "temperature": (0.0,)}
    options |= {"max_new_tokens": 60, "num_beams": 1}
    generator = HybridCandidateGenerator(cost=tiny.FLAT)
    plain = pipe.model.generate(**inputs, **options)
    generator.history.warm(plain)
    assert pipe.model.generate(**inputs, **options, assistant_model=generator).equal(plain)
    tiny.assert_speculated(generator, generator.last_stats.new_tokens)


def test_word_timestamps_fall_back(pipe, audio):
    options = {"num_beams": 1, "language": "en", "max_new_tokens": 6}
    plain = pipe(audio, return_timestamps="word", generate_kwargs=options)
    options["candidate_generator"] = HybridCandidateGenerator()
    with pytest.warns(FallbackWarning, match="attentions"):
        assert pipe(audio, return_timestamps="word", generate_kwargs=options) == plain


def run(monkeypatch, capsys, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def test_the_speech_example(monkeypatch, capsys):
    printed = run(monkeypatch, capsys, "transcribe.py", SPEECH, WHISPER, WHISPER)
    assert "every morning" in printed and re.search(r"runner +chains", printed)


def test_the_image_example(monkeypatch, capsys):
    printed = run(monkeypatch, capsys, "read_page.py")
    assert "closed on Monday" in printed and re.search(r"\d+ reused", printed)
