"""Reading values as they are written, in JSON, Python or Gemma's notation, and writing JSON."""

import math
import re
from collections.abc import Callable

from hf_hybrid_spec.dialects.cursor import Cursor, Malformed, Waiting
from hf_hybrid_spec.dialects.forms import JSON, Bracketed
from hf_hybrid_spec.dialects.marks import Marks
from hf_hybrid_spec.dialects.pieces import JsonWriter

_MAX_DEPTH = 64
_LONGEST_KEY = _LONGEST_SCALAR = 400
_IN_SCALAR = re.compile(r"[\w.+-]")
_IN_BARE_KEY = re.compile(r"[^:=,(){}\[\]\n\ud800-\udfff]")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WORDS = {"true": "true", "false": "false", "null": "null"}
_WORDS |= {"True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def read_members(
    cursor: Cursor, writer: JsonWriter, notation: Bracketed, depth: int = 0
) -> Waiting[None]:
    """An object, with its brackets. The writer gets only what lies between them."""
    yield from cursor.expect(notation.opening)
    is_first = True
    while not (yield from cursor.takes(notation.closing)):
        if not is_first:
            yield from cursor.expect(",")
            if (yield from cursor.takes(notation.closing)):
                return
        key = yield from read_key(cursor, notation.quote)
        yield from cursor.expect(notation.assign)
        writer.key(key, is_first)
        yield from read_value(cursor, writer, notation.quote, depth + 1)
        is_first = False


def read_key(cursor: Cursor, quote: str | None = None) -> Waiting[str]:
    parts: list[str] = []
    if (yield from _read_string(cursor, parts.append, quote)):
        return "".join(parts)
    key = yield from cursor.take_run(_IN_BARE_KEY, _LONGEST_KEY)
    if not key.strip():
        raise Malformed
    return key.strip()


def read_value(
    cursor: Cursor, writer: JsonWriter, quote: str | None = None, depth: int = 0
) -> Waiting[None]:
    first = yield from cursor.skip_space()
    if depth > _MAX_DEPTH or not first:
        raise Malformed
    if first == "{":
        writer.syntax("{")
        yield from read_members(cursor, writer, Bracketed(quote=quote) if quote else JSON, depth)
        writer.syntax("}")
    elif first == "[":
        yield from _read_items(cursor, writer, quote, depth)
    elif _IN_SCALAR.match(first):
        writer.syntax(_scalar((yield from cursor.take_run(_IN_SCALAR, _LONGEST_SCALAR))))
    else:
        writer.syntax('"')
        if not (yield from _read_string(cursor, writer.characters, quote)):
            raise Malformed
        writer.syntax('"')


def as_json(text: str, marks: Marks) -> str | None:
    """The one value that a whole text spells, or None."""
    cursor, writer = Cursor(marks, text.strip(), is_closed=True), JsonWriter()
    try:
        for _ in read_value(cursor, writer):
            pass
    except Malformed:
        return None
    return writer.text if cursor.place == len(cursor.text) else None


def _read_items(cursor: Cursor, writer: JsonWriter, quote: str | None, depth: int) -> Waiting[None]:
    yield from cursor.expect("[")
    writer.syntax("[")
    is_first = True
    while not (yield from cursor.takes("]")):
        if not is_first:
            yield from cursor.expect(",")
            if (yield from cursor.takes("]")):
                break
            writer.syntax(", ")
        yield from read_value(cursor, writer, quote, depth + 1)
        is_first = False
    writer.syntax("]")


def _scalar(word: str) -> str:
    if word in _WORDS:
        return _WORDS[word]
    if not (_NUMBER.fullmatch(word) and math.isfinite(float(word))):
        raise Malformed
    return word


def _read_string(cursor: Cursor, write: Callable[[str], None], quote: str | None) -> Waiting[bool]:
    """Returns whether a string came next."""
    first = yield from cursor.skip_space()
    if quote is not None and (yield from cursor.takes(quote)):
        starts = cursor.marks.pattern(quote)[0]
        while (yield from cursor.peek()) != starts or not (yield from cursor.takes(quote)):
            write(cursor.marks.spelled((yield from cursor.next()) + cursor.take_before(starts)))
        return True
    if first not in ('"', "'"):
        return False
    cursor.place += 1
    while (character := (yield from cursor.next())) != first:
        if character == "\\":
            write((yield from _read_escape(cursor)))
        else:
            write(cursor.marks.spelled(character + cursor.take_before(first + "\\")))
    return True


def _read_escape(cursor: Cursor) -> Waiting[str]:
    """One that means nothing keeps its backslash, as in Python: models write patterns so."""
    letter = yield from cursor.next()
    if letter not in _HEX_DIGITS:
        return _ESCAPES.get(letter, "\\" + cursor.marks.spelled(letter))
    code = yield from _read_hex(cursor, _HEX_DIGITS[letter])
    if 0xD800 <= code < 0xDC00:
        yield from cursor.expect("\\u")
        low = yield from _read_hex(cursor, 4)
        code = 0x10000 + (code - 0xD800 << 10) + low - 0xDC00 if 0xDC00 <= low < 0xE000 else low
    is_character = code <= 0x10FFFF and not 0xD800 <= code < 0xE000
    return chr(code) if is_character else "\N{REPLACEMENT CHARACTER}"


def _read_hex(cursor: Cursor, count: int) -> Waiting[int]:
    digits = ""
    for _ in range(count):
        digits += yield from cursor.next()
    if not re.fullmatch("[0-9a-fA-F]+", digits):
        raise Malformed
    return int(digits, 16)
