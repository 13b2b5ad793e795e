"""Small requests that would multiply. The server has a cap on its memory and its processor time."""

import io
import json
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import soundfile
from transformers.audio_utils import load_audio

from hf_hybrid_spec.serving import limits
from hf_hybrid_spec.serving.media import MediaDecoder
from tests.data.test_schemas import TOO_MUCH, linked
from tests.serving import harness
from tests.serving.harness import text_of, user
from tests.serving.test_media import llava
from tests.serving.test_media_access import CHAT, asking, data_url, png
from tests.serving.test_refusals import schema
from tests.test_real_media import SPEECH

MORE_BYTES, MORE_SECONDS = 2**30, 60  # for all of this file's requests
FUNCTION = {"name": "f", "parameters": {"$ref": "#"}}
BODIES = {
    **{
        name: ({"response_format": schema(json.dumps(s))}, text)
        for name, (s, text) in TOO_MUCH.items()
    },
    "a tool's schema": ({"tools": [{"function": FUNCTION}], "tool_choice": "required"}, "itself"),
    "vLLM's schema": ({"guided_json": json.dumps(linked(1500))}, "levels deep"),
    "tools": ({"tools": [{"name": f"f{n}"} for n in range(2000)]}, "at most 1,024"),
    "beams": ({"generation_config": {"num_beams": 60_000}}, "equal to 16"),
    "beams times n": ({"generation_config": {"num_beams": 16}, "n": 128}, "times the answers"),
    "a prediction times n": ({"prediction": "ab " * 160_000, "n": 128}, "times the answers"),
    "empty predictions": ({"prediction": [""] * 1_000_000}, "its texts"),
    "tokens times n": ({"stop_token_ids": [5] * 100_000, "n": 128}, "times the answers"),
    "phrases": ({"generation_config": {"bad_words_ids": [[5, 6]] * 9000}}, "at most 1024"),
    "logprobs": ({"logprobs": True, "top_logprobs": 20, "n": 128, "max_tokens": 4000}, "4,000,000"),
    "a template's options": ({"chat_template_kwargs": {"a": "b" * 300_000}}, "250,000"),
    "pixels": (asking(*[data_url(png((7000, 7000), "1"))] * 100), "64,000,000 pixels"),
    "a thin image": (asking(data_url(png((1, 60_000), "1"))), "200 times as long"),
}


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("only Linux can cap a running process")
    llava(folder := tmp_path_factory.mktemp("capped"))
    with harness.in_process(str(folder), folder / "log") as server:
        server.expected = text_of(server.chat("hi"))
        assert server.raw("POST", CHAT, asking(data_url(png())))[0] == 200
        process = psutil.Process(server.process.pid)
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + MORE_BYTES,) * 2)
        process.rlimit(psutil.RLIMIT_CPU, (int(sum(process.cpu_times())) + MORE_SECONDS,) * 2)
        yield server


@pytest.mark.parametrize("name", BODIES)
def test_it_is_refused_by_its_limit_and_the_server_goes_on(capped, name):
    body, message = BODIES[name]
    status, text = capped.raw("POST", CHAT, {"messages": user("hi"), "max_tokens": 2} | body)
    assert status == 400 and message in text, text[:300]
    assert text_of(capped.chat("hi")) == capped.expected


def test_a_schema_that_allows_no_answer_is_the_requests_fault(capped):
    endless = {"anyOf": [{"$ref": "#"}]}
    body = {"messages": user("hi"), "response_format": schema(endless)}
    status, text = capped.raw("POST", CHAT, body)
    assert status == 400 and "cannot be enforced" in text


def heard(content, rate=16_000):
    processor = SimpleNamespace(feature_extractor=SimpleNamespace(sampling_rate=rate))
    return MediaDecoder(processor, ExitStack()).sound(content)


@pytest.mark.parametrize("rate", [8000, 16_000, 22_050])
def test_a_sound_has_the_samples_that_transformers_would_load(rate):
    try:
        expected = load_audio(str(SPEECH), sampling_rate=rate)
    except ImportError:
        pytest.skip("this release of Transformers loads sounds with librosa")
    np.testing.assert_allclose(heard(SPEECH.read_bytes(), rate), expected, atol=1e-6)


def test_a_small_file_that_lasts_for_hours():
    soundfile.write(file := io.BytesIO(), np.zeros(limits.SOUND_SECONDS + 1), 1, format="wav")
    with pytest.raises(ValueError, match="at most 7,200 s"):
        heard(file.getvalue())


def test_a_playlist_is_no_sound():
    with pytest.raises(ValueError, match="its format is not known"):
        heard(b"ID3\4\0\0\0\0\0\0#EXTM3U\n#EXTINF:1,\nspeech.wav\n")
