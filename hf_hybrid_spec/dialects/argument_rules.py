"""The grammar of a call's arguments, in each notation. llguidance does whatever is JSON."""

from collections.abc import Callable
from typing import Any

from hf_hybrid_spec.data import schemas
from hf_hybrid_spec.dialects.escaping import json_string_rule
from hf_hybrid_spec.dialects.forms import ANY, JSON, Bracketed, CallForm, Tagged, Wrapped
from hf_hybrid_spec.dialects.rules import ANYTHING, Inexpressible, Rules, quoted
from hf_hybrid_spec.dialects.tools import CUSTOM_ARGUMENT, Schema, Tools, alternatives
from hf_hybrid_spec.hf.constraint import Unenforceable, json_rule, lark_rule, regex_rule
from hf_hybrid_spec.hf.errors import RequestError

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_ANY_KEY = "/[A-Za-z0-9_$.-]+/"
_RAW_GRAMMAR = "x-grammar"  # marks the schema of a custom tool's text
# For each type that we hold to its schema ourselves, the keywords that we enforce.
_ENFORCED = {
    "string": {"const", "minLength", "maxLength", "pattern"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
Pair = Callable[[str, Any], str]  # from the rule of a key and its schema, the rule of both


def arguments_rule(rules: Rules, form: CallForm, tools: Tools, function: dict[str, Any]) -> str:
    """Tagged arguments include the call's end.

    A function that is not strict, and whose schema cannot be compiled, takes any arguments.
    One whose schema is past a limit is refused.
    """
    name, is_strict = function["name"], bool(function.get("strict"))
    schema: Schema = {"type": "object"}
    if tools.is_held(function):
        schema |= function.get("parameters") or _NO_ARGUMENTS
    try:
        as_json = json_rule(schema, is_strict)
    except ValueError as error:
        if is_strict or not isinstance(error, Unenforceable):
            raise RequestError("tools", f"in {name!r:.80}, {error}") from None
        schema = {"type": "object"}
        as_json = json_rule(schema)
    grammar, notation = tools.custom.get(name), form.notation
    if notation == JSON or isinstance(notation, Wrapped):
        if grammar is None:
            return rules.add(as_json)
        key = quoted(f'{{"{CUSTOM_ARGUMENT}": ')
        return rules.add(f'{key} {rules.add(json_string_rule(grammar))} "}}"')
    if grammar is not None:
        schema |= {"properties": {CUSTOM_ARGUMENT: {"type": "string", _RAW_GRAMMAR: grammar}}}
    writer = _Arguments(rules, schema, is_strict)
    if isinstance(notation, Tagged):
        return writer.tagged(form, notation, name)
    return writer.bracketed(schema, notation)


class _Arguments:
    """The rules for one function's schema, in a notation that is not JSON."""

    def __init__(self, rules: Rules, root: Schema, is_strict: bool) -> None:
        self._rules, self._root, self._is_strict = rules, root, is_strict
        self._values: dict[str, str] = {}  # the rule of each schema that has been met

    def tagged(self, form: CallForm, tags: Tagged, name: str) -> str:
        rules = self._rules

        def value(schema: Schema) -> str:
            if schema.get("type", "string") == "string":
                return f"{rules.literal(tags.before_string)} {self._raw(schema, tags.after_value)}"
            opening = rules.literal(tags.before_other.replace(ANY, _other_word(tags, schema)))
            return f"{opening} {self._json(schema)} {rules.literal(tags.after_value)}"

        def pair(key: str, schema: Any) -> str:
            return f"{key} {rules.add(*map(value, self._alternatives(schema)))}"

        markers = form.before_arguments, tags.before_next_key, form.after_arguments
        first, between, last, empty = (
            rules.literal(marker, name) for marker in (*markers, tags.without_arguments)
        )
        return self._members(self._root, pair, (first, between, last, empty), sorts=False)

    def bracketed(self, schema: Schema, notation: Bracketed) -> str:
        quote = notation.quote

        def pair(key: str, schema: Any) -> str:
            value = self._python_value(schema) if quote is None else self._value(schema, quote)
            return f"{key} {quoted(notation.assign)} {value}"

        opening, closing = quoted(notation.opening), quoted(notation.closing)
        markers = opening, '", "' if quote is None else '","', closing, f"{opening} {closing}"
        return self._members(schema, pair, markers, sorts=quote is not None)  # Gemma's are sorted

    def _members(self, schema: Schema, pair: Pair, markers: tuple[str, ...], sorts: bool) -> str:
        """`markers` come before the first, between two, after the last, and in place of none."""
        first, between, last, empty = markers
        rules = self._rules
        self._check_keywords(schema, "object")
        properties, required = schema.get("properties") or {}, schema.get("required") or ()
        others = schema.get("additionalProperties", True)
        if not properties and not required and others is not False:
            member = rules.add(pair(_ANY_KEY, others))
            return rules.add(f"{first} {member} ({between} {member})* {last}", empty)
        properties = properties | {key: others for key in required if key not in properties}
        keys = sorted(properties, key=str.lower) if sorts else list(properties)
        rest, starts = last, [empty]
        for key in reversed(keys):
            member = rules.add(pair(quoted(key), properties[key]))
            from_here = f"{first} {member} {rest}"
            starts = [from_here] if key in required else [from_here, *starts]
            rest = rules.add(f"({between} {member}){'' if key in required else '?'} {rest}")
        return rules.add(*starts)

    def _python_value(self, schema: Any) -> str:
        if isinstance(schema, dict) and _RAW_GRAMMAR in schema:
            return self._rules.add(json_string_rule(schema[_RAW_GRAMMAR]))
        return self._json(schema if isinstance(schema, dict) else {})

    def _value(self, schema: Any, quote: str) -> str:
        """In Gemma's notation."""
        key = repr(schema)
        if key not in self._values:
            self._values[key] = name = self._rules.reserve()
            choices = [self._of_one_type(part, quote) for part in self._alternatives(schema)]
            self._rules.define(name, " | ".join(choices))
        return self._values[key]

    def _of_one_type(self, schema: Schema, quote: str) -> str:
        kind = schema.get("type")
        if kind is None:
            kinds = ["string", "number", "boolean", "null", "array", "object"]
            return self._value(schema | {"type": kinds}, quote)
        if kind == "string":
            return f"{self._rules.literal(quote)} {self._raw(schema, quote)}"
        if kind == "object":
            return self.bracketed(schema, Bracketed(quote=quote))
        if kind != "array":
            return self._json(schema)
        self._check_keywords(schema, kind)
        item = self._value(schema.get("items", {}), quote)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        further = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f'{item} ("," {item}){further}'
        return '"[" "]"' if most == 0 else f'"[" ({items}){"" if least else "?"} "]"'

    def _raw(self, schema: Schema, closing: str) -> str:
        """A string as it is, and then the marker that closes it."""
        rules = self._rules
        if _RAW_GRAMMAR in schema:
            return f"{rules.add(lark_rule(schema[_RAW_GRAMMAR]))} {rules.literal(closing)}"
        self._check_keywords(schema, "string")
        if "const" in schema:
            return rules.until(closing, quoted(schema["const"]))
        terminal = ANYTHING
        if schema.keys() & {"minLength", "maxLength"}:
            terminal = f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
        if isinstance(pattern := schema.get("pattern"), str):
            before = "" if pattern.startswith("^") else "(?s:.*)"
            after = "" if pattern.endswith("$") else "(?s:.*)"
            whole = f"{before}(?:{pattern.removeprefix('^').removesuffix('$')}){after}"
            try:
                terminal = f"({terminal} & {regex_rule(whole)})"
            except Unenforceable:
                self._give_up()
        return rules.until(closing, terminal)

    def _json(self, schema: Schema) -> str:
        """Many templates write these three words as Python does."""
        if schema.get("type") == "boolean" and "const" not in schema:
            return self._rules.add('"true"', '"false"', '"True"', '"False"')
        if schema.get("type") == "null":
            return self._rules.add('"null"', '"None"')
        definitions = {
            key: self._root[key] for key in ("$defs", "definitions") if key in self._root
        }
        try:
            return self._rules.add(json_rule(definitions | schema, self._is_strict))
        except Unenforceable:  # it refers to another part of the function's schema
            self._give_up()
            return self._rules.add(json_rule({}))

    def _alternatives(self, schema: Any) -> list[Schema]:
        found = alternatives(schema, self._root)
        if not found or any("unresolved" in part for part in found):
            self._give_up()
            return [{}]
        return found

    def _check_keywords(self, schema: Schema, kind: str) -> None:
        constraints = schema.keys() & {*schemas.CONSTRAINTS, "$ref"}
        if constraints - {"type"} - _ENFORCED[kind]:
            self._give_up()

    def _give_up(self) -> None:
        """Go on without a constraint, unless the function is strict."""
        if self._is_strict:
            raise Inexpressible


def _other_word(tags: Tagged, schema: Schema) -> str:
    """Dialects that tell the type either say that it is no string, or name it."""
    if "true" in tags.before_string:
        return "false"
    return "number" if schema["type"] == "integer" else str(schema["type"])
