import json

import pytest

from hf_hybrid_spec.bulk.record import from_log
from hf_hybrid_spec.data.fields import FIELDS, RESPONSE_FIELDS
from hf_hybrid_spec.data.messages import render
from hf_hybrid_spec.data.prompts import parse_prompt
from tests import tiny

TEMPLATE = (
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}"
    "[{{ m.role }}]{{ m.content }}{% if 'tool_calls' in m %}{% for call in m.tool_calls %}"
    "{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
FUNCTION = {"name": "stock", "arguments": '{"item": "nails"}'}
ASK = {"role": "user", "content": "Nails?", "tool_calls": None}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": FUNCTION}]}
RESULT = {"role": "tool", "content": "12"}
CALLS = [
    CALL,
    {"role": "assistant", "content": None, "function_call": FUNCTION},
    {"from": "function_call", "value": '{"name": "stock", "arguments": {"item": "nails"}}'},
]
SEEN = '[user]Nails?[assistant]stock{"item": "nails"}[tool]12[assistant]'


def tokenizer_with(template):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def seen(*messages, template=TEMPLATE):
    tokenizer = tokenizer_with(template)
    return tokenizer.decode(parse_prompt({"messages": list(messages)}, FIELDS).encode(tokenizer))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("role", ["tool", "function", "observation"])
def test_calls_and_their_results_reach_the_model(call, role):
    assert seen(ASK, call, RESULT | {"role": role}, {"from": "chatgpt", "value": "Yes"}) == SEEN


def test_a_template_may_take_arguments_as_text():
    assert seen(ASK, CALL, RESULT, template=TEMPLATE.replace("| tojson", "+ ''")) == SEEN


@pytest.mark.parametrize("call", CALLS)
def test_a_template_without_tools_gets_the_call_as_text(call):
    text = seen(ASK, call, RESULT, template="{% for m in messages %}{{ m.content }}{% endfor %}")
    assert text == "Nails?" + json.dumps({"name": "stock", "arguments": {"item": "nails"}}) + "12"


def test_a_developer_is_the_system_unless_the_template_knows_both():
    rule = {"role": "developer", "content": "Be brief"}
    assert seen(rule, ASK).startswith("[system]Be brief")
    knowing = TEMPLATE.replace("'tool']", "'developer']")
    assert seen(rule, ASK, template=knowing).startswith("[developer]Be brief")


def test_a_turn_that_the_template_drops_is_refused():
    with pytest.raises(ValueError, match=r"leaves out .* 'critic'"):
        seen(ASK, {"role": "critic", "content": "No"})


@pytest.mark.parametrize("call", CALLS)
def test_a_log_may_end_in_a_call(call):
    prompt = parse_prompt({"messages": [ASK, call]}, FIELDS, RESPONSE_FIELDS)
    trace = from_log(prompt, "m", tokenizer := tokenizer_with(TEMPLATE), None)
    assert tokenizer.decode(trace.prompt_ids) == "[user]Nails?[assistant]"
    assert tokenizer.decode(trace.output_ids, True) == 'stock{"item": "nails"}'


OPENING_SYSTEM_ONLY = TEMPLATE.replace(
    "for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}",
    "for m in messages if m.role != 'system' or m == messages[0] %}",
)


def system(text, **others):
    return {"role": "system", "content": text, **others}


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([system("A"), system("B", name="n"), ASK], "[system]A\n\nn: B[user]Nails?"),
        ([ASK, RESULT, system("A"), ASK], "[user]Nails?[tool]12[user]A\n\nNails?"),
        ([system("A"), ASK, system("Nails")], "[system]A[user]Nails?\n\nNails"),
        ([ASK, RESULT, system("A")], "[user]Nails?[tool]12[user]A"),
    ],
)
def test_later_system_messages_reach_the_model(messages, expected):
    tokenizer = tokenizer_with(OPENING_SYSTEM_ONLY)
    assert render(tokenizer, messages, None) == expected + "[assistant]"


def test_the_text_beside_a_call_reaches_the_model():
    template = TEMPLATE.replace("{{ m.content }}", "{{ m.content if 'tool_calls' not in m }}")
    text = seen(ASK, CALL | {"content": "Let me see."}, RESULT, template=template)
    assert text == SEEN.replace("Nails?", "Nails?[assistant]Let me see.")


def test_tools_that_the_template_ignores_are_listed():
    text = render(tokenizer_with(TEMPLATE), [ASK], [{"name": "stock"}])
    assert text == '[system]You can call these tools:\n[{"name": "stock"}][user]Nails?[assistant]'
    with pytest.raises(ValueError, match='"tools" cannot be shown'):
        render(tiny.tokenizer(), [ASK], [{"name": "stock"}])
