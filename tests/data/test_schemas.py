"""Which schemas are refused before they are compiled, and which are not."""

import pytest

from hf_hybrid_spec.data import schemas
from hf_hybrid_spec.hf.constraint import answer_rule


def with_property(inner):
    return {"type": "object", "properties": {"a": inner}}


def linked(count, wrap=with_property, last=None):
    """Definitions of which each refers to the next."""
    definitions = {f"d{n}": wrap({"$ref": f"#/$defs/d{n + 1}"}) for n in range(count)}
    definitions[f"d{count}"] = last or {"type": "string"}
    return {"$defs": definitions, "$ref": "#/$defs/d0"}


def by_anchors(count):
    links = [with_property({"$ref": f"#a{n + 1}"}) | {"$anchor": f"a{n}"} for n in range(count)]
    links.append({"$anchor": f"a{count}", "type": "null"})
    return {"$defs": {f"d{n}": link for n, link in enumerate(links)}, "$ref": "#a0"}


def nested(count):
    return with_property(nested(count - 1)) if count else {"type": "null"}


WIDE = {
    "type": "object",
    "properties": {f"p{n}": {"$ref": f"#/$defs/d{n}"} for n in range(600)},
    "$defs": {f"d{n}": with_property({"type": "null"}) for n in range(600)},
}
TOO_MUCH = {
    "a chain": (linked(1500), "300 levels deep"),
    "a chain of bare references": (linked(4000, lambda inner: inner), "300 levels deep"),
    "a ring": (linked(1500, last={"anyOf": [{"$ref": "#"}]}), "300 levels deep"),
    "anchors": (by_anchors(1500), "300 levels deep"),
    "nesting": (nested(200), "300 levels deep"),
    "itself": ({"$ref": "#"}, "leads only back to itself"),
    "an inner loop": (with_property({"$ref": "#/properties/a"}), "leads only back to itself"),
    "properties": ({"properties": dict.fromkeys(map(str, range(9000)), True)}, "5,000 keys"),
    "required": ({"required": [*map(str, range(9000))]}, "5,000 keys"),
    "patterns": ({"patternProperties": {f"^a{n}$": {} for n in range(900)}}, "100 keys"),
    "characters": ({"const": "a" * schemas.MAX_CHARACTERS}, "250,000 characters"),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_a_schema_past_a_limit(name):
    schema, message = TOO_MUCH[name]
    with pytest.raises(ValueError, match=message):
        schemas.check_limits(schema)


@pytest.mark.parametrize(
    "schema",
    [
        linked(60),
        by_anchors(20),
        WIDE,
        with_property({"type": "array", "items": {"$ref": "#"}}),
        {"$defs": {"a/b c": {"type": "null"}}, "$ref": "#/$defs/a~1b%20c"},
        {"type": "object", "properties": {"$ref": {"type": "string"}, "$id": {"type": "null"}}},
    ],
)
def test_schemas_that_people_use_are_compiled(schema):
    assert answer_rule(schema).startswith("%json")


@pytest.mark.parametrize(
    "schema",
    [{}, {"city": "string"}, {"title": "A city"}, {"$defs": {"a": {}}, "$ref": "#/$defs/a"}],
)
def test_a_schema_that_constrains_nothing(schema):
    with pytest.raises(ValueError, match="constrains nothing"):
        answer_rule(schema)
