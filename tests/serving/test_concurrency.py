"""Requests share passes, and leave no trace in each other's answers."""

import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from hf_hybrid_spec.backends.cpu.runner import FusedRunner
from hf_hybrid_spec.serving.reply import Reply
from tests import tiny
from tests.serving import harness, models
from tests.serving.harness import text_of, user, wait_until
from tests.serving.models import ENDLESS, plain
from tests.serving.test_tools import SCHEMA

CHAT = "/v1/chat/completions"


def running(server):
    return server.metric("hf_hybrid_spec_running_answers")


@pytest.fixture
def passes(monkeypatch):
    """The ids of the rows in each of the fused decoder's passes, those of prefills too."""
    noted, run = [], FusedRunner._run
    monkeypatch.setattr(FusedRunner, "_run", lambda *a: noted.append([*a[1]]) or run(*a))
    return noted


def test_rows_share_passes_up_to_the_bound(server, passes):
    assert len(server.chat("hi", n=7, temperature=1).choices) == 7
    assert max(map(len, passes)) == 4


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [5, 3000], ids=["decoding", "prefill"])
def test_a_hang_up_frees_the_row(server, monkeypatch, stream, length):
    """The second pass waits until the server has seen the client go."""
    began, gone, count, run = threading.Event(), threading.Event(), [], FusedRunner._run

    def waiting(*args):
        count.append(1)
        if len(count) == 2:
            began.set()
            gone.wait(harness.PATIENCE)
        return run(*args)

    monkeypatch.setattr(FusedRunner, "_run", waiting)
    body = {"messages": user(f"{stream}".ljust(length, "x")), "stream": stream, **ENDLESS}
    connection = server.send("POST", CHAT, body)
    began.wait(harness.PATIENCE)
    connection.close()
    wait_until(lambda: running(server) == 0)
    gone.set()
    wait_until(lambda: not server.worker._deliveries)
    assert len(count) == 2
    assert text_of(server.chat("next")) == plain("next")


def test_a_failure_in_a_stream_is_an_error_event(server, monkeypatch):
    def failing(*args):
        raise RuntimeError("no memory")

    monkeypatch.setattr(FusedRunner, "forward", failing)
    with pytest.raises(openai.APIError, match="no memory"):
        text_of(server.chat("hi", stream=True))
    assert server.raw("POST", CHAT, {"messages": user("hi")})[0] == 500
    *_, last = server.openai.responses.create(model=server.model, input="hi", stream=True)
    assert last.response.status == "failed"
    monkeypatch.undo()
    assert text_of(server.chat("hi")) == plain("hi")


@pytest.mark.parametrize("architecture", ["qwen3_next", "gpt2", "bloom"])
def test_models_on_other_runners(tmp_path, architecture):
    def ask(prompt):
        return text_of(server.chat(prompt, stream=len(prompt) % 2 == 0))

    prompts = ["a", "bb", "long " * 80, "long " * 81] * 2
    with harness.in_thread(models.saved(tmp_path, architecture)) as server:
        answers = [*ThreadPoolExecutor(4).map(ask, prompts)]
        assert server.tokens("drafted") > 20
    assert answers == [plain(prompt, architecture=architecture) for prompt in prompts]


def test_a_soak(server):
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    kinds = (
        *({}, {"stop": "e"}, {"response_format": format}, {"presence_penalty": 1}),
        *({"temperature": 1, "seed": 3}, {"temperature": 0.7, "top_p": 0.9, "seed": 4}),
    )
    cases = [(f"case {n} " * (1 + 20 * (n % 4)), kinds[n % 6]) for n in range(12)]
    alone = [text_of(server.chat(prompt, **options)) for prompt, options in cases]

    def client(seed):
        rng = random.Random(seed)
        for _ in range(6):
            prompt, options = cases[number := rng.randrange(len(cases))]
            if (luck := rng.random()) < 0.15:
                assert server.raw("POST", CHAT, {"messages": user(prompt), "n": 0})[0] == 400
            elif luck < 0.3:
                with server.chat(prompt, stream=True, **ENDLESS) as stream:
                    next(stream)
            else:
                salt = {"cache_salt": rng.choice([None, "a", "b"])}
                reply = server.chat(prompt, stream=luck < 0.6, extra_body=salt, **options)
                assert text_of(reply) == alone[number]

    def left_over(round):
        [*ThreadPoolExecutor(16).map(client, range(16 * round, 16 * round + 16))]
        wait_until(lambda: running(server) == 0 and not server.worker._deliveries)
        gc.collect()
        objects = gc.get_objects()
        assert sum(type(live) is Reply for live in objects) < 16
        return len(objects)

    failed = 'hf_hybrid_spec_requests_total{route="/v1/chat/completions",status="500"}'
    before, counts = server.metric(failed), [*map(left_over, range(3))]
    assert server.metric(failed) == before
    assert counts[2] - counts[1] < 2000


@pytest.mark.filterwarnings("ignore::hf_hybrid_spec.FallbackWarning")
def test_a_long_request_does_not_rescale_the_positions_of_its_neighbours(tmp_path, monkeypatch):
    """LongRoPE keeps a pass's frequencies in the model, so two passes must never overlap."""
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 128}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "factor": 32.0}
    model = tiny.build(rope_parameters=rope, vocab_size=models.VOCAB, max_position_embeddings=4096)
    model.save_pretrained(tmp_path), models.tokenizer().save_pretrained(tmp_path)
    inside, most, call = set(), [], torch.nn.Module._call_impl

    def counted(module, *args, **kwargs):
        if type(module) is not type(model):
            return call(module, *args, **kwargs)
        inside.add(thread := threading.get_ident())
        try:
            return call(module, *args, **kwargs)
        finally:
            most.append(len(inside))
            inside.remove(thread)

    monkeypatch.setattr(torch.nn.Module, "_call_impl", counted)
    with harness.in_thread(tmp_path, fast_linear=False) as server:
        alone = [text_of(server.chat(f"story {n}")) for n in range(4)]
        long = {"prompt": "x" * 200, "stream": True, **models.ENDLESS}
        connection = server.send("POST", "/v1/completions", long)
        assert connection.getresponse().readline()
        assert [text_of(server.chat(f"story {n}")) for n in range(4)] == alone
        connection.close()
    assert max(most) == 1
