"""Models with forms of their own, and what agents send them, through the official clients."""

import json

import anthropic
import openai
import pytest

from hf_hybrid_spec.cli.main import main
from tests import tiny
from tests.dialects import round_trip
from tests.dialects.templates import TEMPLATES
from tests.dialects.test_grammar import PATCH
from tests.dialects.test_parsing import xml
from tests.serving import harness, models
from tests.serving.harness import user
from tests.serving.test_tools import SCHEMA, TOOLS, calls_of, final

THOUGHT = "Let me see.\n</think>\n\n"
OSLO = {"city": "  Oslo\n", "unit": "C"}
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]


def saved(folder, family):
    """Its generation config knows nothing of the token that ends a turn."""
    round_trip.Template(TEMPLATES[family]).tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": 300, "eos_token_id": models.EOS, "max_position_embeddings": 4096}
    tiny.build(**sizes).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    with harness.in_thread(saved(tmp_path_factory.mktemp("qwen"), "Qwen3.5")) as server:
        yield server


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_loop_of_tools_in_the_models_own_form(tmp_path, script, family):
    template = round_trip.Template(TEMPLATES[family])
    calls = [("weather", OSLO), ("time", {})]
    calls = calls if template.dialect.calls[0].between is not None else calls[:1]
    _, tokens = template.written(template.turn(round_trip.Tools()), "So.", "", calls)
    with harness.in_thread(saved(tmp_path, family)) as server:
        script(server, template.tokenizer.decode(tokens))
        first = final(server, True, tools=TOOLS)
        assert (calls_of(first), first.finish_reason) == (calls, "tool_calls")
        assert calls_of(final(server, False, tools=TOOLS, tool_choice="required")) == calls
        made = [
            call.model_dump(include={"id", "type", "function"}) for call in first.message.tool_calls
        ]
        made = [call | {"id": call["id"] + again} for again in "ab" for call in made]
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "RAIN"} for call in made]
        history = [*user("hi"), {"role": "assistant", "tool_calls": made}, *results]
        server.chat(history, tools=TOOLS, max_tokens=1)
    assert "OWN" in script.prompts[-1] and "You can call" not in script.prompts[-1]
    assert script.prompts[-1].count("Oslo") == 2 and script.prompts[-1].count("RAIN") == len(made)


def test_further_system_messages_keep_the_form_and_their_place(qwen, script):
    script(qwen, THOUGHT + xml("weather", **OSLO))
    said = [("system", "ONE"), ("developer", "TWO"), ("user", "ASK"), ("system", "THREE")]
    choice = final(qwen, False, [{"role": r, "content": c} for r, c in said], tools=TOOLS)
    assert calls_of(choice) == [("weather", OSLO)]
    assert "OWN" in script.prompts[-1] and "ONE\n\nTWO" in script.prompts[-1]
    assert "ASK\n\nTHREE" in script.prompts[-1]


def test_a_strict_schema_that_the_own_form_cannot_hold_gets_the_general_one(qwen, script):
    parameters = {"properties": {"day": {"type": "string", "format": "date"}}, "required": ["day"]}
    function = {"name": "f", "strict": True, "parameters": parameters}
    script(
        qwen,
        THOUGHT + '<tool_call>\n{"name": "f", "arguments": {"day": "2020-02-02"}}\n</tool_call>',
    )
    choice = qwen.chat("hi", tools=[{"type": "function", "function": function}], max_tokens=200)
    assert calls_of(choice.choices[0]) == [("f", {"day": "2020-02-02"})]
    assert "You can call" in script.prompts[-1]


def test_a_cut_call_is_never_given_as_finished(qwen, script):
    script(qwen, text := THOUGHT + xml("weather", **OSLO))
    limit = len(qwen.served.tokenizer.encode(text.partition("<parameter=unit")[0])) + 4
    asked = {"model": qwen.model, "input": "hi", "tools": FLAT_TOOLS, "max_output_tokens": limit}
    whole = qwen.openai.responses.create(**asked)
    assert [item.type for item in whole.output] == ["reasoning", "message"]
    events = list(qwen.openai.responses.create(**asked, stream=True))
    done = [event.item.type for event in events if event.type == "response.output_item.done"]
    assert done == ["reasoning"] and events[-1].response.output[1].status == "incomplete"


def test_a_broken_call_ends_anthropics_stream_with_an_error(qwen, script):
    script(qwen, xml("weather", **OSLO).partition("</parameter>")[0])
    asked = {"model": qwen.model, "max_tokens": 200, "messages": user("hi")}
    asked["tools"] = [{"name": "weather", "input_schema": SCHEMA}]
    assert [block.type for block in qwen.anthropic.messages.create(**asked).content] == ["text"]
    with pytest.raises(anthropic.APIError, match="broke off"):
        list(qwen.anthropic.messages.create(**asked, stream=True))


def test_the_templates_end_of_turn_ends_the_answer_and_a_stop_spares_the_reasoning(qwen, script):
    script(qwen, "The Task: add.\n</think>\n\n19<|im_end|>more")
    message = final(qwen, False, stop=["Task:", "\n"]).message
    assert (message.reasoning_content, message.content) == ("The Task: add.", "19")
    script(qwen, f"{THOUGHT}19 Task: next")
    assert final(qwen, True, stop="Task:").message.content == "19 "


@pytest.mark.parametrize(
    ("options", "thought"),
    [
        ({"extra_body": {"thinking_token_budget": 5}}, "ééé"),  # it ends between characters
        ({"reasoning_effort": "minimal"}, "é" * 128),
        ({"extra_body": {"thinking_token_budget": 4}, "response_format": FORMAT}, "éé"),
    ],
)
def test_a_budget_closes_the_reasoning(qwen, script, options, thought):
    script(qwen, "é" * 130)
    reply = qwen.chat("hi", max_tokens=300, **options).choices[0].message
    assert reply.reasoning_content == thought and reply.content


def test_an_effort_that_the_template_refuses_becomes_the_nearest(server, script, monkeypatch):
    template = (
        "{% if reasoning_effort | default('low') not in ['low', 'xhigh'] %}"
        "{{ raise_exception('no') }}{% endif %}{{ reasoning_effort }}" + models.TEMPLATE
    )
    monkeypatch.setattr(server.served.tokenizer, "chat_template", template)
    script(server, "ok")
    for asked, taken in ("high", "xhigh"), ("minimal", "low"):
        server.chat("hi", reasoning_effort=asked)
        assert script.prompts[-1].startswith(taken)


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tool(qwen, script, stream):
    patch = "*** Begin\n+ a\n*** End"
    format = {"type": "grammar", "syntax": "lark", "definition": PATCH}
    asked = {"model": qwen.model, "tools": [{"type": "custom", "name": "patch", "format": format}]}
    script(qwen, THOUGHT + xml("patch", input=patch))
    response = qwen.openai.responses.create(**asked, input="hi", stream=stream)
    if stream:
        *events, last = response
        assert "".join(e.delta for e in events if "custom_tool_call_input.delta" in e.type) == patch
        response = last.response
    call = response.output[-1]
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", patch)
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "DONE"}
    qwen.openai.responses.create(**asked, input=[*user("hi"), call.to_dict(), result])
    assert xml("patch", input=patch) in script.prompts[-1] and "DONE" in script.prompts[-1]
    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    (call,) = qwen.chat("hi", tools=tools, max_tokens=200).choices[0].message.tool_calls
    assert call.custom.input == patch


@pytest.mark.parametrize(
    "definition",
    ["start: oops", "start: " + "(" * 3000 + '"a"' + ")" * 3000, "start: A\nA: A", "x" * 9000],
    ids=["undefined", "deep", "circular", "long"],
)
def test_a_bad_grammar_is_refused(qwen, definition):
    format = {"type": "grammar", "syntax": "lark", "definition": definition}
    with pytest.raises(openai.BadRequestError, match="`tools`"):
        tools = [{"type": "custom", "name": "a", "format": format}]
        qwen.openai.responses.create(model=qwen.model, input="hi", tools=tools)


def test_a_reference_to_a_tool(qwen, script):
    script(qwen, "Found.")
    use = {"type": "tool_use", "id": "1", "name": "time", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    result = {"type": "tool_result", "tool_use_id": "1", "content": found}
    messages = [
        *user("hi"),
        {"role": "assistant", "content": [use]},
        *user([{"role": "user", "content": [result]}]),
    ]
    reply = qwen.anthropic.messages.create(model=qwen.model, max_tokens=20, messages=messages)
    assert reply.content[0].text == "Found." and "tool weather can" in script.prompts[-1]


def test_a_bulk_job_may_reason_before_its_schema_or_its_stop(tmp_path, script, qwen):
    answer = json.dumps({"city": "x", "unit": "F"})
    script(qwen, f"A city, then.\n</think>\n\n{answer}<|im_end|>more")
    rows = [
        {"prompt": "a", "response_format": FORMAT},
        {"prompt": "b", "stop": ","},
        {"prompt": "c"},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = "--prompts", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / "out.jsonl")
    assert not main(["generate", "--model", qwen.model, *files])
    held, stopped, free = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert (held["text"], held["reasoning"]) == (answer, "A city, then.")
    assert stopped["text"] == 'A city, then.\n</think>\n\n{"city": "x"'
    assert free["text"].endswith(answer) and "reasoning" not in free
