"""JSON schemas as requests and files give them, and the limits within which one is compiled.

llguidance follows a schema by recursion, so one that is too deep would end the whole process.
"""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from hf_hybrid_spec.data.messages import parsed
from hf_hybrid_spec.storage.extras import import_extra

Schema = dict[str, Any]

MAX_CHARACTERS = 250_000
MAX_DEPTH = 300  # levels of JSON, counted on through each `$ref`
# Compiling takes time by the square of these.
MAX_KEYS = {"properties": 5000, "required": 5000, "patternProperties": 100}
CONSTRAINTS = {
    *("type", "enum", "const", "allOf", "anyOf", "oneOf", "not", "if", "$dynamicRef"),
    *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
    *("items", "prefixItems", "contains", "minItems", "maxItems", "uniqueItems"),
    *("unevaluatedProperties", "unevaluatedItems", "pattern", "format", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_ROOT = "#"


def response_schema(given: Any) -> Schema | None:
    """The JSON schema in a `response_format`, in the form of any protocol. None for free text."""
    kind = given.get("type") if isinstance(given, dict) else None
    if given is None or kind == "text":
        return None
    if kind not in ("json_object", "json_schema"):
        raise ValueError(f'its type must be "text", "json_object" or "json_schema": {given!r:.60}')
    named = given.get("json_schema") or given
    schema = parsed(named.get("schema")) if isinstance(named, dict) else None
    if not schema and kind == "json_object":
        return {"type": "object"}
    if not isinstance(schema, dict):
        raise ValueError('it needs a "schema" that is a JSON object')
    return schema


def check_constrains(schema: Any) -> None:
    """Refuse what is no schema, such as an example of an answer: any JSON at all would fit it."""
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    if not any(_constrains(link) for link in _alias_chain(schema, schema)):
        raise ValueError(
            'the schema constrains nothing, since it has no keyword such as "type". Describe the '
            'answer, as in {"type": "object", "properties": {"city": {"type": "string"}}}'
        )


def _constrains(link: Any) -> bool:
    if isinstance(link, dict):
        return not CONSTRAINTS.isdisjoint(link)
    return link is not True  # a target that is unknown, or is false, is left to the compiler


def check_limits(schema: Schema) -> None:
    parts = list(_objects(schema))
    if max(depth for _, depth in parts) > MAX_DEPTH:
        raise _too_deep()
    if len(json.dumps(schema, ensure_ascii=False)) > MAX_CHARACTERS:
        raise ValueError(f"a schema may have at most {MAX_CHARACTERS:,} characters")
    for keyword, most in MAX_KEYS.items():
        lists = (part[keyword] for part, _ in parts if isinstance(part.get(keyword), dict | list))
        if sum(map(len, lists)) > most:
            raise ValueError(f'a schema may have at most {most:,} keys under "{keyword}", in all')
    referring = [(part, depth) for part, depth in parts if _reference(part) is not None]
    if not referring:
        return
    has_inner_bases = any(isinstance(part.get("$id"), str) for part, _ in parts[1:])
    if has_inner_bases or any(_target(schema, part["$ref"]) is None for part, _ in referring):
        depth = sum(depth for _, depth in referring)  # they might all follow one another
    else:
        depth = _depth_through_references(schema)
    if depth > MAX_DEPTH:
        raise _too_deep()
    for part, _ in referring:
        _alias_chain(schema, part)


def _too_deep() -> ValueError:
    return ValueError(f"a schema may be at most {MAX_DEPTH} levels deep, counting through `$ref`")


def _depth_through_references(schema: Schema) -> int:
    """The most that a walk can descend. Definitions that refer to one another count together."""
    networkx = import_extra("networkx", "schema")
    graph = networkx.DiGraph()
    heights: dict[int, int] = {}  # by a definition's id: its levels, without following references
    waiting = [schema]
    while waiting:
        definition = waiting.pop()
        if id(definition) in heights:
            continue
        graph.add_node(id(definition))
        parts = list(_objects(definition))
        heights[id(definition)] = max((depth for _, depth in parts), default=1)
        for reference in {_reference(part) for part, _ in parts} - {None}:
            target = _target(schema, str(reference))
            waiting.append(target)
            graph.add_edge(id(definition), id(target))
    groups = networkx.condensation(graph)
    depths: dict[int, int] = {}
    for group in reversed(list(networkx.topological_sort(groups))):
        below = max((depths[later] for later in groups.successors(group)), default=0)
        depths[group] = below + sum(heights[member] for member in groups.nodes[group]["members"])
    return max(depths.values())


def _alias_chain(schema: Schema, part: Any) -> list[Any]:
    """`part`, what its `$ref` names, what that one's names, and so on. None is an unknown one."""
    chain = [part]
    seen = {id(part)}
    while (reference := _reference(chain[-1])) is not None:
        chain.append(_target(schema, reference))
        if id(chain[-1]) in seen:
            raise ValueError(f"the reference {reference!r:.60} leads only back to itself")
        seen.add(id(chain[-1]))
        if len(chain) > MAX_DEPTH:
            raise _too_deep()
    return chain


def _objects(value: Any) -> Iterator[tuple[Schema, int]]:
    """Each JSON object in `value`, itself first, with its level."""
    waiting = [(value, 1)]
    while waiting:
        part, depth = waiting.pop()
        if isinstance(part, dict):
            yield part, depth
            waiting += [(inner, depth + 1) for inner in part.values()]
        elif isinstance(part, list):
            waiting += [(inner, depth + 1) for inner in part]


def _reference(part: Any) -> str | None:
    reference = part.get("$ref") if isinstance(part, dict) else None
    return reference if isinstance(reference, str) else None


def _target(schema: Schema, reference: str) -> Any:
    """What a JSON pointer names. None if it names nothing, or is another kind of reference."""
    first, *steps = unquote(reference).split("/")
    found: Any = schema if first == _ROOT else None
    for step in steps:
        if isinstance(found, list) and step.isdecimal() and int(step) < len(found):
            found = found[int(step)]
        elif isinstance(found, dict):
            found = found.get(step.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return found
