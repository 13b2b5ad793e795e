"""Schemas, tool calls and reasoning, in every protocol and for each kind of chat template."""

import json

import jsonschema
import pytest

from tests.serving import harness, models
from tests.serving.harness import text_of, user

SCHEMA = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "unit": {"enum": ["C", "F"]}},
    "required": ["city", "unit"],
    "additionalProperties": False,
    "$defs": {"city": {"type": "string", "maxLength": 20}},
}
FUNCTIONS = [{"name": "weather", "parameters": SCHEMA}, {"name": "time"}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
ARGUMENTS = {"city": "a </tool_call> é", "unit": "C"}
CALL = "<tool_call>\n%s\n</tool_call>"
WEATHER = CALL % json.dumps({"name": "weather", "arguments": ARGUMENTS}, ensure_ascii=False)
SAFE = WEATHER.replace("a </tool_call> é", "Oslo")
TIME = CALL % '{"name": "time", "arguments": {}}'
THINKING = models.TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"
LOOP = [
    {"role": "developer", "content": "RULES"},
    *user("QUESTION"),
    {
        "role": "assistant",
        "tool_calls": [
            {"id": "1", "type": "function", "function": {"name": "time", "arguments": '{"z": 7}'}}
        ],
    },
    {"role": "tool", "tool_call_id": "1", "content": "RESULT"},
]


@pytest.fixture(scope="module", params=[False, True], ids=["tags as text", "tags as tokens"])
def thinker(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    with harness.in_thread(
        models.saved(folder, template=THINKING, has_tags=request.param)
    ) as server:
        yield server


def final(server, stream, messages="hi", **options):
    """The choice, as the client itself puts it together from a stream."""
    options = {"max_tokens": 400, **options}
    if not stream:
        return server.chat(messages, **options).choices[0]
    chats = server.openai.chat.completions
    with chats.stream(model=server.model, messages=user(messages), **options) as events:
        return events.get_final_completion().choices[0]


def calls_of(choice):
    calls = choice.message.tool_calls or ()
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


@pytest.mark.parametrize("seed", range(3))
def test_a_random_model_keeps_to_a_schema_and_the_grammar_drafts(server, seed):
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    options = {"temperature": seed, "seed": seed, "extra_body": {"cache_salt": f"schema {seed}"}}
    before = server.tokens("drafted")
    choice = final(server, seed == 1, response_format=format, **options)
    jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert choice.finish_reason == "stop"
    assert server.tokens("drafted") - before > 10


def test_a_schema_in_the_other_protocols(server):
    format = {"type": "json_schema", "schema": SCHEMA}
    text = {"format": format | {"name": "a"}}
    response = server.openai.responses.create(model=server.model, input="hi", text=text)
    asked = {"model": server.model, "max_tokens": 200, "messages": user("hi")}
    message = server.anthropic.messages.create(**asked, output_config={"format": format})
    assert response.output_text == message.content[0].text
    jsonschema.validate(json.loads(response.output_text), SCHEMA)
    assert text_of(server.chat("hi", response_format={"type": "json_object"})).startswith("{")


@pytest.mark.parametrize("stream", [False, True])
def test_a_random_model_makes_the_call_that_is_required(thinker, stream):
    options = {"tools": TOOLS, "reasoning_effort": "none"}
    named = {"type": "function", "function": {"name": "weather"}}
    choice = final(thinker, stream, tool_choice=named, **options)
    ((name, arguments),) = calls_of(choice)
    jsonschema.validate(arguments, SCHEMA)
    assert (name, choice.finish_reason) == ("weather", "tool_calls")
    assert not choice.message.content
    choice = final(thinker, stream, tool_choice="required", parallel_tool_calls=False, **options)
    assert len(calls_of(choice)) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_reasoning_text_and_calls(thinker, script, stream, strict):
    script(thinker, f"<think>\nhm <b\n</think>\n\nLet me see.\n{SAFE}\n{TIME}")
    tools = [tool | {"function": tool["function"] | {"strict": strict}} for tool in TOOLS]
    choice = final(thinker, stream, tools=tools)
    assert (choice.message.reasoning_content, choice.message.content) == ("hm <b", "Let me see.")
    assert calls_of(choice) == [("weather", {"city": "Oslo", "unit": "C"}), ("time", {})]
    assert len(calls_of(final(thinker, stream, tools=tools, parallel_tool_calls=False))) == 1


def test_reasoning_may_come_before_a_schema(thinker, script):
    script(thinker, '<think>so</think>\n{"city": "x", "unit": "F"}')
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    message = final(thinker, False, response_format=format).message
    assert (message.reasoning_content, message.content) == ("so", '{"city": "x", "unit": "F"}')


def test_an_argument_may_hold_the_closing_tag(server, script):
    script(server, WEATHER)
    assert calls_of(final(server, True, tools=TOOLS)) == [("weather", ARGUMENTS)]


@pytest.mark.parametrize("text", [CALL % "{oops", CALL % "[1]", "a <tool", SAFE[:30]])
def test_a_broken_call_stays_text(server, script, text):
    script(server, text)
    choice = final(server, True, tools=TOOLS)
    assert (choice.message.content, calls_of(choice)) == (text, [])


def test_no_call_is_read_unless_tools_are_offered(server, script):
    script(server, text := f"<think>a</think>{SAFE}")
    assert final(server, False, tools=TOOLS, tool_choice="none").message.content == text


def test_a_tool_loop_in_responses(thinker, script):
    tools = [{"type": "function", **function} for function in FUNCTIONS] + [{"type": "web_search"}]
    script(thinker, f"<think>hm</think>Wait.{SAFE}")
    asked = {"model": thinker.model, "tools": tools}
    with thinker.openai.responses.stream(input="hi", **asked) as events:
        first = events.get_final_response()
    assert [output.type for output in first.output] == ["reasoning", "message", "function_call"]
    assert first.usage.output_tokens_details.reasoning_tokens > 0
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "RAIN"}
    items = [*user("hi"), *(output.to_dict() for output in first.output), result]
    assert thinker.openai.responses.create(input=items, **asked).output[2].name == "weather"
    assert f"[a]Wait.\n{SAFE}[u]<tool_response>\nRAIN\n" in script.prompts[-1]


def test_a_tool_loop_in_messages(thinker, script):
    tools = [{"name": "weather", "input_schema": SCHEMA}, {"type": "web_search_20250305"}]
    script(thinker, f"<think>hm</think>Wait.{SAFE}")
    asked = {"model": thinker.model, "max_tokens": 400, "tools": tools}
    asked["thinking"] = {"type": "enabled", "budget_tokens": 100}
    with thinker.anthropic.messages.stream(messages=user("hi"), **asked) as events:
        first = events.get_final_message()
    thought, text, call = first.content
    assert (thought.thinking, text.text, call.input["city"]) == ("hm", "Wait.", "Oslo")
    assert first.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "RAIN"}
    messages = [*user("hi"), {"role": "assistant", "content": first.content}]
    messages.append({"role": "user", "content": [result]})
    script(thinker, "No.")
    asked |= {"thinking": {"type": "disabled"}, "tool_choice": {"type": "tool", "name": "weather"}}
    (call,) = thinker.anthropic.messages.create(messages=messages, **asked).content
    jsonschema.validate(call.input, SCHEMA)
    assert f"[a]Wait.\n{SAFE}[u]<tool_response>\nRAIN\n" in script.prompts[-1]


STRICT = """{% for each in messages %}
{% if each.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('no') }}{% endif %}
{{ each.content }}{% endfor %}"""
ONLY_USERS = "{% for m in messages if m.role in ['user', 'assistant'] %}{{ m.content }}{% endfor %}"
NATIVE = """{% if tools %}OWN {{ tools | tojson }} %s{% endif %}
{% for each in messages %}{{ each.content }}{{ each.tool_calls | default('') | length }}
{% endfor %}[a]"""


@pytest.mark.parametrize(
    "template",
    [models.TEMPLATE, STRICT, ONLY_USERS, None, NATIVE, NATIVE.replace("%s", TIME)],
    ids=["any role", "alternating", "two roles", "none", "unknown form", "general form"],
)
def test_no_template_drops_anything(server, script, monkeypatch, template):
    monkeypatch.setattr(server.served.tokenizer, "chat_template", template)
    script(server, SAFE)
    assert calls_of(final(server, False, LOOP, tools=TOOLS))
    for word in "RULES", "QUESTION", '"z": 7', "RESULT", "weather", "maxLength", "<tool_call>":
        assert word in script.prompts[-1], word
    assert ("OWN" in script.prompts[-1]) == (TIME in (template or ""))


@pytest.mark.parametrize("stream", [False, True])
def test_a_model_with_a_form_of_its_own(server, script, monkeypatch, stream):
    fields = {
        "thinking": {"open": "(", "close": ")"},
        "tool_calls": {
            **{"open_pattern": r"\s*<s>(?P<name>\w+):", "close": ";", "repeats": True},
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "</s>"},
    }
    template = {"start_anchor": "[a]", "fields": fields}
    monkeypatch.setattr(server.served.tokenizer, "response_template", template, raising=False)
    monkeypatch.setattr(server.served.tokenizer, "chat_template", f"{NATIVE} ")
    script(server, '(hm) Wait. <s>time:{"a": 1};')
    choice = final(server, stream, LOOP, tools=TOOLS)
    assert (choice.message.reasoning_content, choice.message.content) == ("hm", "Wait.")
    assert calls_of(choice) == [("time", {"a": 1})] and "OWN" in script.prompts[-1]
    script(server, "Wait. <s>time:{oops; more")
    assert final(server, stream, tools=TOOLS).message.content == "Wait. <s>time:{oops; more"
    script(server, TIME)
    named = {"type": "function", "function": {"name": "time"}}
    assert calls_of(final(server, stream, tools=TOOLS, tool_choice=named)) == [("time", {})]
