"""The command itself. tests/serving has the protocols."""

import signal

import openai
import pytest

from hf_hybrid_spec import History
from tests.serving import models
from tests.serving.harness import in_process, text_of


def test_it_starts_from_a_history_and_ends_on_sigterm(tmp_path):
    expected, history = models.plain("hi"), History()
    history.warm([expected], models.tokenizer())
    history.save(tmp_path / "history", models.tokenizer())
    flags = "--history", str(tmp_path / "history"), "--parallel", "1"
    with in_process(str(models.saved(tmp_path)), tmp_path / "log", *flags) as server:
        assert server.raw("GET", "/v1/models", headers={})[0] == 401
        assert text_of(server.chat("hi")) == expected
        assert server.tokens("drafted") > 20
        assert server.lines()[-1].startswith("40 new tokens in ")
        stream = server.chat("for ever", stream=True, n=100, **models.ENDLESS)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            text_of(stream)
        assert server.process.wait() in (0, -signal.SIGTERM)


def test_mistakes_are_reported_before_anything_starts(run, model_folder):
    assert "Cannot load --model" in run("serve", "--model", "./missing", status=1).err
    for flag, value, words in (
        ("--history", "missing", "missing"),
        ("--companion", "c", "--assistant"),
        ("--api-key", " ", "empty"),
    ):
        assert words in run("serve", "--model", model_folder, flag, value, status=1).err
