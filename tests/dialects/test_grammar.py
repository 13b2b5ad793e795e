"""What a dialect's grammar allows, its parser reads, and the result fits the schema."""

import json
import random
import re
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from hf_hybrid_spec.dialects.escaping import json_string_rule
from hf_hybrid_spec.dialects.pieces import ARGUMENTS, text_of
from hf_hybrid_spec.dialects.rules import Inexpressible
from hf_hybrid_spec.dialects.tools import Tools
from hf_hybrid_spec.serving.tools import openai_tools
from tests.dialects.round_trip import ANSWER, CALLS, FUNCTIONS, THOUGHT, message_of, read
from tests.dialects.test_parsing import families, template_of
from tests.serving import models

STRICT = [function | {"strict": True} for function in FUNCTIONS]
SHORT = {"type": "string", "maxLength": 4}
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "text": SHORT}}
SCHEMA = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["C", "Cal", 3]},
        "city": SHORT | {"minLength": 1, "pattern": "^[a-c]+$"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "tags": {"type": "array", "items": SHORT, "minItems": 1, "maxItems": 2},
        "-v": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "list": {"$ref": "#/$defs/node"},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"node": NODE | {"additionalProperties": False}},
}
PATCH = 'start: "*** Begin" LF line+ "*** End"\nline: ("+" | "-") /(.*)/ LF\n%import common.LF'


def walked(template, grammar, seed):
    """The tokens of a model that chooses at random, and ends as soon as it may."""
    matcher, chooser, tokens = template.matcher(grammar), random.Random(seed), []
    for _ in range(2000):
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        allowed = bits.nonzero()[0].tolist()
        if models.EOS in allowed:
            return tokens
        tokens.append(chooser.choice(allowed))
        assert matcher.consume_token(tokens[-1])
    pytest.fail("the grammar never ended")


@families
@pytest.mark.parametrize("has_tokens", [True, False])
def test_a_random_model_makes_a_call_that_fits(family, has_tokens):
    template = template_of(family, has_tokens)
    functions = [{"name": "get-it", "parameters": SCHEMA, "strict": True}]
    turn = template.turn(Tools(functions, required=True, parallel=False))
    turn = replace(turn, dialect=replace(turn.dialect, reasoning=None))  # it would never end
    for seed in range(8):
        tokens = walked(template, turn.grammar(None), seed)
        _, text, ((name, arguments),) = message_of(read(turn, tokens))
        assert (name, text) == ("get-it", "")
        jsonschema.validate(arguments, SCHEMA)


@families
def test_it_allows_what_the_template_writes(family):
    template = template_of(family)
    calls = CALLS if template.dialect.calls[0].between is not None else CALLS[:1]
    for tools, text, made in (
        (Tools(STRICT, required=True), "", calls),
        (Tools(STRICT), ANSWER, calls),
        (Tools(STRICT), ANSWER, []),
    ):
        turn, tokens = template.written(template.turn(tools), THOUGHT, text, made)
        assert template.allows(turn.grammar(None), tokens), (text, made)


@families
def test_after_free_text_a_strict_call_must_still_fit(family):
    template = template_of(family)
    wrong = [("edit-file", {"after": "", "before": "", "weight": "heavy"})]
    turn, tokens = template.written(template.turn(Tools(STRICT)), THOUGHT, ANSWER, wrong)
    assert not template.allows(turn.grammar(None), tokens)


@families
def test_a_custom_tool_keeps_to_its_grammar(family):
    template = template_of(family)
    format = {"type": "grammar", "syntax": "lark", "definition": PATCH}
    tools = openai_tools([{"type": "custom", "name": "patch", "format": format}], "auto", True)
    for line, fits in ('+print("a\\n")\té', True), ("print()", False):
        patch = f"*** Begin\n{line}\n*** End"
        turn, tokens = template.written(template.turn(tools), "", "", [("patch", {"input": patch})])
        assert template.allows(turn.grammar(None), tokens) == fits
        assert text_of(read(turn, tokens, streams=True), ARGUMENTS) == patch


@pytest.mark.parametrize(
    "pattern", [r"[^a]+", r'(\\|")*\s', r"(?s:.){2}", r"\w\S.?", r"[\]\t-]a{2,}"]
)
def test_a_pattern_inside_a_json_string_takes_the_same_texts(pattern):
    template, chooser = template_of("Hermes"), random.Random(0)
    grammar = f"start: {json_string_rule(f'start: /{pattern}/')}"
    fresh, outcomes = template.matcher(grammar), set()
    for _ in range(600):
        text = "".join(chooser.choices('aab"\\\n\t ]', k=chooser.randint(1, 3)))
        tokens, matcher = template.encode(json.dumps(text)), fresh.deep_copy()
        fits = matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()
        assert fits == bool(re.fullmatch(pattern, text)), text
        outcomes.add(fits)
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("grammar", "is_enforced"),
    [
        ('start: sum\n?sum: INT | "(" sum "+" sum ")" -> add\n%import common.INT', True),
        ('start: /[0-9]/ | "(" start /[+\\n]/ start ")"', False),
    ],
)
def test_a_recursive_grammar_in_a_json_string_never_bars_a_text_that_fits(grammar, is_enforced):
    template = template_of("Hermes")

    def takes(text):
        tokens = template.encode(json.dumps(text))
        matcher = template.matcher(f"start: {json_string_rule(grammar)}")
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    assert takes("(1+(2+3))")
    assert takes("(1+") != is_enforced


def test_a_strict_keyword_that_tags_cannot_hold_is_not_dropped():
    parameters = {"properties": {"day": {"type": "string", "format": "date"}}}
    function = {"name": "f", "parameters": parameters}
    template = template_of("Qwen3.5")
    assert template.turn(Tools([function], required=True)).grammar(None)
    with pytest.raises(Inexpressible):
        template.turn(Tools([function | {"strict": True}])).grammar(None)
