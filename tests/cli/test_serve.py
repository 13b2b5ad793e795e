"""One server on a tiny model. tests/ecosystem has one on a real model."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import transformers

from hf_hybrid_spec import History
from hf_hybrid_spec.cli import serve
from tests import tiny
from tests.serving import serving, text_of

TEMPLATE = "{% for each in messages %}[{{ each.role[0] }}]{{ each.content }}{% endfor %}[a]"
WARM = "known from the history"


def plain(*texts, length=40):
    roles = zip("uau", texts, strict=False)
    tokenizer, prompt = tiny.tokenizer(), "".join(f"[{r}]{text}" for r, text in roles) + "[a]"
    ids = tiny.shared().generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=length)
    return tokenizer.decode(ids[0, len(prompt) :], skip_special_tokens=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not serve.can_hook():
        pytest.skip("this Transformers has another server")
    folder, tokenizer = tmp_path_factory.mktemp("served"), tiny.tokenizer()
    tokenizer.chat_template = TEMPLATE
    tiny.shared().save_pretrained(folder), tokenizer.save_pretrained(folder)
    (history := History()).warm([plain(WARM)], tokenizer)
    history.save(folder / "history", tokenizer)
    with serving(str(folder), folder / "log", "--history", str(folder / "history")) as served:
        yield served


def test_a_client_is_served(server):
    """As one test, so that the server is started once however the tests are shared out."""
    for check in (
        check_replies_and_the_history,
        check_prediction,
        check_a_second_turn,
        check_eight_clients,
        check_hanging_up,
        check_bad_requests,
    ):
        check(server)
        assert text_of(server.chat("still there?")) == plain("still there?")


def check_replies_and_the_history(server):
    assert [model.id for model in server.client.models.list()] == [server.model]
    for stream in False, True:
        assert text_of(server.chat(WARM, stream=stream)) == plain(WARM)
        assert server.last()[1] < server.last()[0] == 40
    asked = {"model": server.model, "prompt": "[u]hi[a]", "max_tokens": 40}
    assert server.client.completions.create(**asked).choices[0].text == plain("hi")
    asked = {"model": server.model, "input": "hi", "max_output_tokens": 40}
    assert server.client.responses.create(**asked).output_text == plain("hi")


def check_prediction(server):
    for prompt, parts in ("predict this", False), ("and then that", True):
        content = answer = plain(prompt)
        if parts:
            content = [{"type": "text", "text": text} for text in (answer[:9], answer[9:])]
        reply = server.chat(prompt, prediction={"type": "content", "content": content})
        assert text_of(reply) == answer
        assert server.last()[1] <= 20


def check_a_second_turn(server):
    texts = [first := "a long opening. " * 8, text_of(server.chat(first)), "go on"]
    roles = zip(("user", "assistant", "user"), texts, strict=True)
    assert text_of(server.chat([{"role": r, "content": t} for r, t in roles])) == plain(*texts)
    assert server.last()[2] > 100


def check_eight_clients(server):
    def ask(number):
        return text_of(server.chat(f"client {number}", stream=number % 2 == 0))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == [plain(f"client {n}") for n in range(8)]


def check_hanging_up(server):
    """This model never stops by itself, and the server does one thing at a time."""
    with server.chat("for ever", max_tokens=10**9, stream=True) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    server.chat("next")
    assert server.calls()[-2] == "ended early"
    with pytest.raises(openai.APITimeoutError):
        server.chat("for ever", max_tokens=10**9, timeout=0.3)


def check_bad_requests(server):
    settings = {"candidate_generator": 1}, {"custom_generate": "x"}, [], {"top_k": "many"}
    for changes in (
        {"model": "another"},
        {"messages": []},
        {"messages": [{"content": "no role"}]},
        {"messages": "x" * 3000},
        {"max_tokens": 0},
        {"max_tokens": "many"},
        {"temperature": -1},
        {"top_p": 2},
        {"frequency_penalty": -2},
        {"stop": [1]},
        {"seed": 2**70},
        {"logit_bias": {"5000": 1.0}},
        {"prediction": {"type": "content", "content": 5}},
        {"extra_body": {"unheard_of": 1}},
        {"extra_body": {"generation_config": "{"}},
        *({"extra_body": {"generation_config": json.dumps(own or [1])}} for own in settings),
    ):
        for stream in False, True:
            with pytest.raises(openai.APIStatusError) as caught:
                text_of(server.chat(**{"messages": "hi", "stream": stream} | changes))
            assert 400 <= caught.value.status_code < 500, changes
    with pytest.raises(openai.BadRequestError):
        server.client.completions.create(model=server.model, prompt="")


def test_it_names_the_release_that_it_needs(run, model_folder, monkeypatch):
    if serve.can_hook():
        monkeypatch.delattr("transformers.cli.serving.model_manager.ModelLoader")
    message = run("serve", "--model", model_folder, status=1).err
    assert "Transformers 5.27" in message and transformers.__version__ in message


def test_mistakes_are_reported_before_anything_starts(run, model_folder):
    if not serve.can_hook():
        pytest.skip("this Transformers has another server")
    assert "Cannot load --model" in run("serve", "--model", "./missing", status=1).err
    assert "missing" in run("serve", "--model", model_folder, "--history", "missing", status=1).err
    assert "--assistant" in run("serve", "--model", model_folder, "--companion", "c", status=1).err
