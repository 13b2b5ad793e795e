"""The official client against `serve`, on SmolLM2-135M-Instruct."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import recipes
from tests.serving import serving, text_of

# The model's tokenizer does not say how it writes a tool call, and the server parses by this.
RESPONSE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}
CALL = '<tool_call>{"name": "get_weather", "arguments": {"city": "%s"}}</tool_call>'


@pytest.fixture(scope="module")
def names():
    return recipes.run(recipes.CODE["Recipes"].replace("attach(model)", "None"))


@pytest.fixture(scope="module")
def plain(names):
    def answer(chat, length=40):
        chat = [{"role": "user", "content": chat}] if isinstance(chat, str) else chat
        options = {"add_generation_prompt": True, "return_tensors": "pt"}
        inputs = names["tokenizer"].apply_chat_template(chat, **options)
        output = names["model"].generate(**inputs, max_new_tokens=length)
        return names["tokenizer"].decode(output[0, inputs["input_ids"].shape[1] :], True)

    return answer


@pytest.fixture(scope="module")
def server(names, tmp_path_factory):
    with serving(names["name"], tmp_path_factory.mktemp("served") / "log") as served:
        yield served


def test_the_recipe(server, names, plain):
    code = recipes.CODE[recipes.SERVED].replace("8000", str(server.client.base_url.port))
    assert recipes.run(code, names=dict(names))["result"] == plain(names["chat"], 1024)
    print(server.calls()[-1])
    assert server.last()[1] < server.last()[0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_second_turn_reuses_the_first(server, plain, stream):
    chat = [{"role": "user", "content": f"Name {3 + stream} rivers, and a city on each."}]
    first = text_of(server.chat(chat, stream=stream))
    assert first == plain(chat)
    chat += [{"role": "assistant", "content": first}, {"role": "user", "content": "Say it again."}]
    assert text_of(server.chat(chat, stream=stream)) == plain(chat)
    print(server.calls()[-1])
    new, passes, reused = server.last()
    assert passes < new and reused > 60


def test_eight_clients_at_once(server, plain):
    prompts = [f"Count from {number} to 20." for number in range(8)]

    def ask(prompt):
        return text_of(server.chat(prompt, max_tokens=24, stream=prompt in prompts[::2]))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, prompts)) == [plain(prompt, 24) for prompt in prompts]


def test_a_client_that_hangs_up_stops_its_decoding(server, plain):
    endless = {"max_tokens": 8000, "logit_bias": {"2": -100}}  # which is the EOS
    with server.chat("Tell a story.", **endless, stream=True) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    assert text_of(server.chat("Hello")) == plain("Hello")
    assert server.calls()[-2] == "ended early"


def test_a_tool_call(names, plain, tmp_path):
    tokenizer = type(names["tokenizer"]).from_pretrained(names["name"])
    tokenizer.response_template = RESPONSE
    tokenizer.save_pretrained(tmp_path), names["model"].save_pretrained(tmp_path)
    chat = []
    for city in "Paris", "Lima", "Cairo", "Oslo":
        chat.append({"role": "user", "content": f"What is the weather in {city}?"})
        chat.append({"role": "assistant", "content": CALL % city})
    assert chat.pop()["content"] == plain(chat)
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": parameters}}]
    with serving(str(tmp_path), tmp_path / "log") as server:
        whole = server.chat(chat, tools=tools).choices[0].message.tool_calls
        print(server.calls()[-1])
        assert server.last()[1] < server.last()[0] / 2
        chunks = server.chat(chat, tools=tools, stream=True)
        streamed = [call for each in chunks for call in each.choices[0].delta.tool_calls or ()]
    for (call,) in whole, streamed:
        assert call.function.name == "get_weather"
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
