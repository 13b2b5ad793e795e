"""A Lark grammar for raw text, turned into one for that text inside a JSON string.

A custom tool's grammar needs this where the model writes its arguments as JSON. Each string and
each pattern is rewritten character by character.
"""

import json
import re
from contextlib import suppress

from hf_hybrid_spec.hf.constraint import Unenforceable, json_rule, lark_rule

_ESCAPED = '"\\\n\r\t'  # other control characters are left out
_NEVER_RAW = r'[^"\\\x00-\x1f]'
_LARK_PARTS = re.compile(
    r'(?P<comment>//[^\n]*|\#[^\n]*)|(?P<string>"(?:\\.|[^"\\\n])*")'
    r"|/(?P<pattern>(?:\\.|[^/\\\n])+)/(?P<flags>[imsux]*)"
    r"|%import[ \t]+common\.(?P<imported>\w+)(?:[ \t]*->[ \t]*(?P<alias>\w+))?"
    r"|%\w+|(?P<label>->[ \t]*\w+)|(?:^[?!]|\b)(?P<rule>_*[a-z]\w*)",
    re.MULTILINE,
)
_PATTERN_PARTS = re.compile(
    r"(?P<structure>\(\?[a-zA-Z-]*[:)]|\(\?P?<\w+>|\{\d+,?\d*\}|[()|*+?^$])"
    r"|\\[xupP]\{[^}]*\}|\\x..|\\u....|\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]|.",
    re.DOTALL,
)
# Those of Lark's common terminals that can hold a character which JSON escapes.
_COMMON = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"(\\.|[^"\\])*"',
}


def json_string_rule(grammar: str) -> str:
    """The rule of a JSON string, with its quotes, whose text keeps to `grammar` where it can.

    llguidance's lexer never goes back, so at a backslash it cannot tell whether a terminal goes
    on or the next one begins. The whole grammar therefore becomes one terminal. A recursive one
    cannot, and is enforced only if nothing in it needs an escape.
    """
    escaped = _LARK_PARTS.sub(_rewritten, grammar)
    candidates = [f"start: RULE_START\n{_LARK_PARTS.sub(_with_terminals, escaped)}"]
    if "\\\\" not in escaped:
        candidates.append(escaped)
    for candidate in candidates:
        with suppress(Unenforceable):
            return f'"\\"" {lark_rule(candidate)} "\\""'
    return json_rule({"type": "string"})


def _with_terminals(part: re.Match[str]) -> str:
    if part["rule"]:
        return f"RULE_{part['rule'].upper()}"
    return "" if part["label"] else part[0]


def _rewritten(part: re.Match[str]) -> str:
    if part["string"]:
        escaped = json.dumps(json.loads(part["string"], strict=False), ensure_ascii=False)[1:-1]
        return json.dumps(escaped, ensure_ascii=False)
    if part["pattern"]:
        return f"/{_pattern(part['pattern'], 's' in part['flags'])}/{part['flags']}"
    if part["imported"] in _COMMON:
        return f"{part['alias'] or part['imported']}: /{_pattern(_COMMON[part['imported']])}/"
    return part[0]


def _pattern(pattern: str, dot_takes_all: bool = False) -> str:
    flags = re.DOTALL if dot_takes_all or re.search(r"\(\?[a-z]*s", pattern) else 0

    def rewritten(part: re.Match[str]) -> str:
        if part["structure"]:
            return part[0]
        escapes = [_escape_of(each) for each in _ESCAPED if _matches(part[0], each, flags)]
        return f"(?:{'|'.join([f'[{_as_class(part[0])}&&{_NEVER_RAW}]', *escapes])})"

    return _PATTERN_PARTS.sub(rewritten, pattern)


def _as_class(atom: str) -> str:
    if atom == ".":
        return _NEVER_RAW
    return atom if len(atom) > 1 else f"\\x{{{ord(atom):x}}}"


def _matches(atom: str, character: str, flags: int) -> bool:
    try:
        return bool(re.fullmatch(atom, character, flags))
    except re.error:  # only Rust knows it, as it does the classes of Unicode
        return False


def _escape_of(character: str) -> str:
    return json.dumps(character)[1:-1].replace("\\", "\\\\")
