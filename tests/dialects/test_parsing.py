"""Each dialect is found from its template. The oracle is what that template writes."""

import functools
import json

import pytest

from hf_hybrid_spec.dialects.pieces import ARGUMENTS, BROKEN, CUT, WHOLE, text_of
from hf_hybrid_spec.dialects.reader import AnswerReader
from hf_hybrid_spec.dialects.tools import Tools
from tests.dialects import round_trip, templates
from tests.dialects.round_trip import ANSWER, CALLS, FUNCTIONS, THOUGHT, message_of, read

families = pytest.mark.parametrize("family", templates.TEMPLATES)
NOW = ("now", {})


@functools.cache
def template_of(family, has_tokens=True):
    return round_trip.Template(templates.TEMPLATES[family], has_tokens)


def parsed(family, text, functions=FUNCTIONS, **options):
    template = template_of(family)
    return message_of(read(template.turn(Tools(functions)), template.encode(text), **options))


def xml(name, **values):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


@families
@pytest.mark.parametrize("has_tokens", [True, False])
def test_a_message_comes_back_as_it_was(family, has_tokens):
    template = template_of(family, has_tokens)
    assert template.dialect.calls, template.dialect.lack
    assert (template.dialect.calls[0].between is None) == (family in ("Llama 3", "gpt-oss"))
    round_trip.check(template)


@families
def test_a_call_that_is_cut_anywhere_is_no_call(family):
    template = template_of(family)
    turn, tokens = template.written(template.turn(Tools(FUNCTIONS)), "", "", CALLS[2:])
    whole = message_of(read(turn, tokens))[2]
    last = template.tokenizer.decode(tokens).rindex("null")
    was_streamed = False
    for length in range(len(tokens)):
        is_before_the_end = len(template.tokenizer.decode(tokens[:length])) <= last + len("null")
        for streams in False, True:
            pieces = read(turn, tokens[:length], streams, is_whole=False)
            assert message_of(pieces)[2] in ([[]] if is_before_the_end else [[], whole])
            if (CUT, "") in pieces:
                was_streamed = True
                assert streams and not text_of(pieces, ARGUMENTS).endswith("}")
    assert was_streamed and whole == CALLS[2:]


@families
def test_arguments_stream_as_they_are_written(family):
    template, value = template_of(family), "a long line\n" * 20
    call = "edit-file", {"after": value, "before": value}
    turn, tokens = template.written(template.turn(Tools(FUNCTIONS)), "", "", [call])
    reader = AnswerReader(turn, (), streams=True)
    pieces = [piece for token in tokens[: len(tokens) // 3] for piece in reader.add(token)]
    assert text_of(pieces, ARGUMENTS).startswith('{"after": "a long line\\na long line\\n')


def test_a_marker_that_is_only_mentioned_stays_text():
    text = "Write <tool_call> or <think>, and then </think>."
    assert parsed("Hermes", text) == ("", text, [])
    template, call = template_of("Hermes"), '<tool_call>{"name": "now"}</tool_call>'
    spelled = [token for letter in call for token in template.encode(letter)]
    assert message_of(read(template.turn(Tools(FUNCTIONS)), spelled)) == ("", call, [])
    assert parsed("Hermes", call) == ("", "", [NOW])
    answer = '{"name": "Ada", "parameters": {}}'
    assert parsed("Llama 3", answer) == ("", answer, [])


def test_a_value_may_hold_markers():
    value = "</parameter> <tool_call> </tool_call>\n<|im_start|>"
    call = xml("edit-file", after=value)
    assert parsed("Qwen3.5", f"</think>{call}") == ("", "", [("edit-file", {"after": value})])


def test_a_call_in_the_reasoning_counts_only_if_the_turn_ends_with_it():
    call = xml("now")
    for ending in "", "\n</think>\n":
        assert parsed("Qwen3.5", f"So.\n{call}{ending}") == ("So.", "", [NOW])
    assert parsed("Qwen3.5", f"So.\n{call} No.</think>Hi") == (f"So.\n{call} No.", "Hi", [])
    assert parsed("Qwen3.5", f"So.\n{call}", is_whole=False) == (f"So.\n{call}", "", [])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("Hermes", '<tool_call>{"arguments": {"weight": 1}, "name": "edit-file"}</tool_call>'),
        ("Hermes", '<tool_call>{"name":"edit-file","parameters":"{\\"weight\\": 1}"}'),
        ("Qwen3.5", "</think><function=edit-file><parameter=weight>1</parameter></function>"),
        ("Python", "<|calls|>[edit-file( weight = 1, )]"),
        ("gpt-oss", ' to=functions.edit-file<|channel|>commentary json<|message|>{"weight":1}'),
        ("gpt-oss", '<|channel|>analysis to=functions.edit-file<|message|>{"weight": 1}'),
    ],
)
def test_the_liberties_that_models_take(family, text):
    assert parsed(family, text) == ("", "", [("edit-file", {"weight": 1})])


def test_gpt_oss_may_say_something_before_a_call():
    text = (
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant"
        f"<|channel|>commentary<|message|>{ANSWER}<|end|><|start|>assistant"
        "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}"
    )
    assert parsed("gpt-oss", text) == (THOUGHT, ANSWER, [NOW])


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "False", False),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "[1]", "[1]"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"$ref": "#/properties/v"}, "1.5", 1.5),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "array"}, "[" * 999, "[" * 999),
    ],
)
def test_the_schema_gives_a_tagged_value_its_type(schema, written, expected):
    functions = [{"name": "f", "parameters": {"properties": {"v": schema}}}]
    assert parsed("Qwen3.5", f"</think>{xml('f', v=written)}", functions)[2] == [
        ("f", {"v": expected})
    ]


def test_escapes_and_raw_line_breaks_become_valid_json():
    text = '<tool_call>{"name": "f", "arguments": {"v": "\\ud83d\\ude42\\udc00\\d\n"}}</tool_call>'
    assert parsed("Hermes", text)[2] == [("f", {"v": "🙂\ufffd\\d\n"})]


def test_a_call_that_breaks_while_it_streams_is_never_valid_and_comes_again_as_text():
    template = template_of("Hermes")
    broken = '<tool_call>{"name": "f", "arguments": {"v": 1} oops</tool_call>'
    tokens = template.encode(broken + '<tool_call>{"name": "now"}</tool_call>')
    pieces = read(template.turn(Tools(FUNCTIONS)), tokens, streams=True)
    assert [kind for kind, _ in pieces if kind in (BROKEN, WHOLE)] == [BROKEN, WHOLE]
    assert message_of(pieces) == ("", broken, [NOW])
    with pytest.raises(json.JSONDecodeError):
        json.loads(text_of(pieces[: pieces.index((BROKEN, ""))], ARGUMENTS))


def test_a_form_that_does_not_come_back_is_not_trusted():
    assert round_trip.verdict(templates.ESCAPING) == (
        "general form",
        "the calls that its chat template writes could not be read back",
    )


def test_granite_asks_for_a_form_that_its_template_does_not_write():
    template = round_trip.Template(templates.GRANITE)
    tokens = template.encode('<|tool_call|>[{"name": "now", "arguments": {}}, {"name": "now"}]')
    assert message_of(read(template.turn(Tools(FUNCTIONS)), tokens)) == ("", "", [NOW, NOW])
