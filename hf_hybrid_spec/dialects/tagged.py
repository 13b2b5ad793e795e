"""Reading arguments that lie between tags, where only the schema tells a string from a number."""

import json
import re
from collections.abc import Callable

from hf_hybrid_spec.dialects.cursor import Cursor, Malformed, Waiting
from hf_hybrid_spec.dialects.forms import CallForm, Tagged
from hf_hybrid_spec.dialects.marks import Marks
from hf_hybrid_spec.dialects.pieces import CallWriter
from hf_hybrid_spec.dialects.tools import Schema, alternatives, properties_of, type_name
from hf_hybrid_spec.dialects.values import as_json

_LONGEST_KEY = 400
_LONGEST_WORD = 8  # `false` or `null`, with some space
_NUMBERS = {"integer", "number"}
_FIRST_CHARACTERS = {"object": "{", "array": "[", **dict.fromkeys(_NUMBERS, "-0123456789")}


def read_tagged(
    cursor: Cursor, writer: CallWriter, form: CallForm, tags: Tagged, parameters: Schema
) -> Waiting[None]:
    """From the name to the call's end."""
    if not (yield from cursor.takes(form.before_arguments)):
        yield from cursor.expect(tags.without_arguments, may_end=True)
        return
    properties = properties_of(parameters, parameters)
    in_key = re.compile(f"[^\n{re.escape(cursor.marks.pattern(tags.before_string)[0])}]")
    is_first = has_more = True
    while has_more:
        key = cursor.marks.spelled((yield from cursor.take_run(in_key, _LONGEST_KEY))).strip()
        schemas = alternatives(properties.get(key, {}), parameters)
        types = {str(schema.get("type", "any")) for schema in schemas}
        types = yield from _read_value_opening(cursor, tags, types)
        writer.key(key, is_first)
        value = _Value(writer, types, cursor.marks)
        has_more = yield from _read_raw(cursor, value.add, form, tags)
        value.end()
        is_first = False


def _read_value_opening(cursor: Cursor, tags: Tagged, types: set[str]) -> Waiting[set[str]]:
    """Returns the types that the value may have. Some dialects say which are strings."""
    tells_type = tags.before_string != tags.before_other
    if (yield from cursor.takes(tags.before_string)):
        opening, types = tags.before_string, {"string"} if tells_type else types
    else:
        yield from cursor.expect(tags.before_other)
        opening, types = tags.before_other, {"any"}
    yield from cursor.skip_layout(opening[len(opening.rstrip()) :])
    return types


def _read_raw(
    cursor: Cursor, write: Callable[[str], None], form: CallForm, tags: Tagged
) -> Waiting[bool]:
    """A value with its closing tag, and what follows. Returns whether that is another key.

    The tag is a part of the value, unless a key or the call's end comes next.
    """
    layout = tags.after_value[: -len(tags.after_value.lstrip())]
    starts = cursor.marks.pattern(tags.after_value)[0]
    held = ""  # what may be the layout
    while True:
        start = cursor.place
        if (yield from cursor.peek()) == starts and (yield from cursor.takes(tags.after_value)):
            has_more = yield from cursor.takes(tags.before_next_key)
            if has_more or (yield from cursor.takes(form.after_arguments, may_end=True)):
                write(held.removesuffix(layout))
                return has_more
            cursor.place = start
        if not (yield from cursor.peek()):
            raise Malformed
        held += cursor.marks.spelled((yield from cursor.next()) + cursor.take_before(starts))
        sure = max(len(held) - len(layout), len(held.rstrip()))
        write(held[:sure])
        held = held[sure:]


class _Value:
    """It is passed on as it comes, from the moment that it can only be a string."""

    def __init__(self, writer: CallWriter, types: set[str], marks: Marks) -> None:
        self._writer, self._marks = writer, marks
        self._types = types | _NUMBERS if types & _NUMBERS else types
        self._held: str | None = ""

    def add(self, text: str) -> None:
        if self._held is None:
            self._writer.characters(text)
            return
        self._held += text
        if self._is_string(self._held):
            self._writer.syntax('"')
            self._writer.characters(self._held)
            self._held = None

    def end(self) -> None:
        """A value that does not fit its schema stays a string, for the tool to complain of."""
        if self._held is None:
            self._writer.syntax('"')
            return
        parsed = as_json(self._held, self._marks)
        kind = "string" if parsed is None else type_name(json.loads(parsed))
        is_other = kind in self._types or "string" not in self._types
        if parsed is not None and kind != "string" and is_other:
            self._writer.syntax(parsed)
        else:
            self._writer.string(self._held)

    def _is_string(self, text: str) -> bool:
        if self._types == {"string"}:
            return True
        begun = text.strip()
        kinds = _FIRST_CHARACTERS.keys() if "any" in self._types else self._types
        may_be_other = any(begun[:1] in _FIRST_CHARACTERS.get(kind, "") for kind in kinds)
        return len(begun) > _LONGEST_WORD and not may_be_other
