"""The server on SmolLM2-135M-Instruct, with the official client and with pydantic-ai."""

from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import openai
import pytest
from pydantic import BaseModel, Field
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.capabilities import PrepareOutputTools, PrepareTools
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests import recipes
from tests.serving.harness import HOST, KEY, in_process, text_of, user

protocols = pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])


@pytest.fixture(scope="module")
def names():
    return recipes.run(recipes.CODE["Recipes"].replace("attach(model)", "None"))


@pytest.fixture(scope="module")
def plain(names):
    def answer(chat, length=40):
        options = {"add_generation_prompt": True, "return_tensors": "pt"}
        inputs = names["tokenizer"].apply_chat_template(user(chat), **options)
        output = names["model"].generate(**inputs, max_new_tokens=length)
        return names["tokenizer"].decode(output[0, inputs["input_ids"].shape[1] :], True)

    return answer


@pytest.fixture(scope="module")
def server(names, tmp_path_factory):
    with in_process(names["name"], tmp_path_factory.mktemp("served") / "log") as served:
        yield served


def test_the_recipe(server, names, plain):
    code = recipes.CODE[recipes.SERVED].replace("8000", str(server.port)).replace("none", KEY)
    assert recipes.run(code, names=dict(names))["result"] == plain(names["chat"], 1024)
    assert server.tokens("drafted") > 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_second_turn_reuses_the_first(server, plain, stream):
    chat = user(f"Name {3 + stream} rivers, and a city on each.")
    first = text_of(server.chat(chat, stream=stream))
    assert first == plain(chat)
    chat += [{"role": "assistant", "content": first}, *user("Say it again.")]
    reply = server.chat(chat)
    assert text_of(reply) == plain(chat)
    assert reply.usage.prompt_tokens_details.cached_tokens > 60


def test_eight_clients_at_once(server, plain):
    prompts = [f"Count from {number} to 20." for number in range(8)]

    def ask(prompt):
        return text_of(server.chat(prompt, max_tokens=24, stream=prompt in prompts[::2]))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, prompts)) == [plain(prompt, 24) for prompt in prompts]


def model_for(server, protocol):
    url, library = f"http://{HOST}:{server.port}", anthropic if protocol == "messages" else openai
    options = {"api_key": KEY, "http_client": library.DefaultAsyncHttpxClient(trust_env=False)}
    if protocol == "messages":
        client = anthropic.AsyncAnthropic(base_url=url, **options)
        return AnthropicModel(server.model, provider=AnthropicProvider(anthropic_client=client))
    provider = OpenAIProvider(openai_client=openai.AsyncOpenAI(base_url=f"{url}/v1", **options))
    kind = OpenAIChatModel if protocol == "chat" else OpenAIResponsesModel
    return kind(server.model, provider=provider)


class Forecast(BaseModel):
    city: str = Field(max_length=20)
    sky: Literal["sun", "rain"]


@protocols
def test_pydantic_ai_through_a_tool_loop(server, protocol):
    """So small a model would not choose well, so each step offers it one tool."""
    asked = []

    def only_first(_, tools):
        return [] if asked else tools

    def only_then(_, tools):
        return tools if asked else []

    steps = [PrepareTools(only_first), PrepareOutputTools(only_then)]
    settings = {"max_tokens": 200, "parallel_tool_calls": False}
    model = model_for(server, protocol)
    agent = Agent(model, output_type=Forecast, capabilities=steps, model_settings=settings)

    @agent.tool_plain
    def weather(city: Literal["Oslo", "Lima"]) -> str:
        """The weather in a city."""
        asked.append(city)
        return f"It will rain in {city}."

    result = agent.run_sync("What is the weather in Oslo?")
    assert len(asked) == 1 and isinstance(result.output, Forecast)


@pytest.mark.parametrize("protocol", ["chat", "responses"])
def test_pydantic_ai_with_a_schema(server, protocol):
    agent = Agent(model_for(server, protocol), output_type=NativeOutput(Forecast), retries=0)
    result = agent.run_sync("It will rain in Oslo. Give the city and the sky as JSON.")
    assert result.output.city == "Oslo"
