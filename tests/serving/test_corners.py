"""What evaluations, several adapters and patient or impatient clients need of the server."""

import copy
import json
import threading

import openai
import peft
import pytest
import torch

from hf_hybrid_spec.cli.main import main
from hf_hybrid_spec.engine.engine import Engine
from hf_hybrid_spec.serving import exchange
from tests.serving import harness, models
from tests.serving.harness import text_of, user, wait_until


@pytest.mark.parametrize(("stream", "budget"), [(False, 0), (False, 3), (True, 3)])
def test_the_log_probabilities_of_a_prompt(server, stream, budget):
    prompt = "The sea is salty. " * 20  # more than one pass takes
    reply = server.raw(
        "POST",
        "/v1/completions",
        {"prompt": [prompt], "echo": True, "logprobs": 2, "max_tokens": budget, "stream": stream},
    )[1]
    chunks = reply.replace("data: ", "").split("\n\n")[:-2] if stream else [reply]
    choices = [json.loads(chunk)["choices"][0] for chunk in chunks]
    text = "".join(choice["text"] for choice in choices)
    got = {key: [x for c in choices for x in c["logprobs"][key]] for key in choices[0]["logprobs"]}
    ids = torch.tensor([models.tokenizer().encode(text)])
    expected = models.model()(ids).logits[0, :-1].log_softmax(1).detach()
    assert text.startswith(prompt) and len(text) == len(prompt) + budget
    assert got["tokens"] == list(text) and got["text_offset"] == list(range(len(text)))
    assert got["token_logprobs"][0] is None and got["top_logprobs"][0] is None
    chosen = expected.gather(1, ids[0, 1:, None])[:, 0].tolist()
    assert got["token_logprobs"][1:] == pytest.approx(chosen, abs=1e-3)
    best = [max(top.values()) for top in got["top_logprobs"][1:]]
    assert best == pytest.approx(expected.amax(1).tolist(), abs=1e-3)


def test_between_text_and_tokens(server):
    def post(path, **body):
        status, text = server.raw("POST", path, body)
        return json.loads(text) if status == 200 else status

    tokens = post("/tokenize", prompt="a é")["tokens"]
    assert tokens == models.tokenizer().encode("a é")
    assert post("/detokenize", tokens=tokens) == {"prompt": "a é"}
    assert post("/tokenize", messages=user("hi"))["count"] == server.chat("hi").usage.prompt_tokens
    assert post("/detokenize", tokens=[models.VOCAB]) == post("/tokenize", prompt=[1]) == 400
    assert json.loads(server.raw("GET", "/tokenizer_info")[1])["eos_token"] == "</s>"


def test_several_choices_are_sampled_unless_they_are_asked_to_be_greedy(server):
    def texts(**options):
        return {choice.message.content for choice in server.chat("hi", n=3, **options).choices}

    assert len(texts(seed=0)) == 3
    assert texts(temperature=0) == {models.plain("hi")}


def test_a_schema_that_is_not_strict_is_enforced_as_far_as_can_be(server, script):
    schema = {"type": "object", "properties": {"v": {"type": "array", "uniqueItems": True}}}
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    script(server, '{"v": [1]}')
    assert text_of(server.chat("hi", response_format=format)) == '{"v": [1]}'
    format["json_schema"]["strict"] = True
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        server.chat("hi", response_format=format)


def test_a_budget_of_nothing_and_a_full_context(server, script):
    asked = {"model": server.model, "messages": user("x" * (models.CONTEXT - 10))}
    script(server, "z" * 20)
    empty = server.anthropic.messages.create(**asked, max_tokens=0)
    assert (empty.content, empty.stop_reason, empty.usage.output_tokens) == ([], "max_tokens", 0)
    full = server.anthropic.messages.create(**asked, max_tokens=99)
    assert full.stop_reason == "model_context_window_exceeded"
    assert full.usage.cache_read_input_tokens > models.CONTEXT - 20


def test_truncation_drops_the_oldest_turns(server, script):
    turns = [("user", "A" * 3000), ("assistant", "B"), ("user", "C" * 2000), ("assistant", "D")]
    items = [*({"role": role, "content": text} for role, text in turns), *user("E")]
    script(server, "ok")
    server.openai.responses.create(
        model=server.model, input=items, instructions="S", truncation="auto"
    )
    assert script.prompts[-1] == f"[s]S[u]{'C' * 2000}[a]D[u]E[a]"


@pytest.fixture
def held_prefill(monkeypatch):
    """A long prompt waits after its second chunk, until the event is set."""
    release, chunks, step = threading.Event(), [], Engine._next_chunk

    def next_chunk(self):
        chunks.append(self)
        if len(chunks) == 3:
            release.wait(harness.PATIENCE)
        return step(self)

    monkeypatch.setattr(Engine, "_next_chunk", next_chunk)
    release.chunks = chunks
    yield release
    release.set()


@pytest.mark.parametrize(
    ("path", "sign"),
    [
        ("chat/completions", ": keep-alive"),
        ("messages", "event: ping"),
        ("responses", "in_progress"),
    ],
)
def test_a_long_prefill_sends_signs_of_life(server, held_prefill, monkeypatch, path, sign):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    said = user(f"{path} " * 200)
    body = {
        "messages": said,
        "input": said,
        "stream": True,
        "max_tokens": 2,
        "max_output_tokens": 2,
    }
    response, signs = server.send("POST", f"/v1/{path}", body).getresponse(), 0
    while signs < 5:
        signs += sign in response.readline().decode()
    held_prefill.set()
    assert response.status == 200 and 'error":{' not in response.read().decode().replace(" ", "")


def test_a_request_that_is_given_up_keeps_what_was_read(server, held_prefill):
    prompt = "Given up. " * 200
    connection = server.send("POST", "/v1/chat/completions", {"messages": user(prompt)})
    wait_until(lambda: len(held_prefill.chunks) == 3)
    connection.close()
    wait_until(lambda: not server.metric("hf_hybrid_spec_running_answers"))
    held_prefill.set()
    wait_until(lambda: server.worker._batcher.is_idle)
    reply = server.chat(prompt)
    assert 64 <= reply.usage.prompt_tokens_details.cached_tokens < 1500
    assert text_of(reply) == models.plain(prompt)


def test_adapters_are_chosen_by_name_and_kept_apart(tmp_path, capfd):
    folder, prompt = models.saved(tmp_path / "base"), "One prompt for all of them. " * 4
    ids = torch.tensor([models.tokenizer().encode(f"[u]{prompt}[a]")])
    expected = {str(folder): models.plain(prompt, 20)}
    for seed, (name, saves) in enumerate({"a": None, "b": ["lm_head", "norm"]}.items()):
        torch.manual_seed(seed)
        config = peft.LoraConfig(
            target_modules=["v_proj"], init_lora_weights=False, modules_to_save=saves
        )
        tuned = peft.get_peft_model(copy.deepcopy(models.model()), config).eval()
        tuned.save_pretrained(tmp_path / name)
        output = tuned.generate(input_ids=ids, max_new_tokens=20)[0, ids.shape[1] :]
        expected[name] = models.tokenizer().decode(output, skip_special_tokens=True)
    assert len(set(expected.values())) == 3
    with harness.in_thread(
        folder, adapters={name: str(tmp_path / name) for name in "ab"}
    ) as server:
        assert [model.id for model in server.openai.models.list()] == list(expected)
        for is_again in False, True:
            for name, text in expected.items():
                reply = server.chat(prompt, model=name, max_tokens=20)
                assert (reply.model, text_of(reply)) == (name, text)
                assert bool(reply.usage.prompt_tokens_details.cached_tokens) == is_again
        twin = server.served.with_adapter("c", str(tmp_path / "a")).model
        weights = (model.model.embed_tokens.weight for model in (twin, server.served.model))
        assert len({weight.data_ptr() for weight in weights}) == 1
    log = capfd.readouterr().err
    assert "tokens a second in all (a)" in log and "One prompt" not in log


def test_the_names_on_the_command_line(tmp_path, capsys):
    folder = str(models.saved(tmp_path / "base"))
    for flag, cause in (f"mine={folder}", "more than one"), (f"a={folder}", "adapter_config"):
        assert main(["serve", "--model", folder, "--served-model-name", "mine", "--adapter", flag])
        assert cause in capsys.readouterr().err
    with harness.in_process(folder, tmp_path / "log", "--served-model-name", "mine") as server:
        assert server.chat("hi", model="mine").model == "mine"
