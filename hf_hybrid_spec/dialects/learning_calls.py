"""Finding the form in which a chat template writes calls, and checking it by a round trip."""

import json
import re
from dataclasses import replace
from typing import Any

from hf_hybrid_spec.data.messages import Message
from hf_hybrid_spec.dialects.forms import (
    ANY,
    JSON,
    NAME,
    PYTHON,
    CallForm,
    Dialect,
    Tagged,
    Wrapped,
)
from hf_hybrid_spec.dialects.marks import Marks
from hf_hybrid_spec.dialects.parser import Parser
from hf_hybrid_spec.dialects.pieces import ARGUMENTS, CALL, TEXT, WHOLE, Piece, text_of
from hf_hybrid_spec.dialects.probing import ANSWER, Probe, between
from hf_hybrid_spec.dialects.tools import Tools

FIRST, _SECOND = "zqfirst", "zqsecond"
_IDS = {FIRST: "Zqcallone", _SECOND: "Zqcalltwo"}  # Mistral's must have nine characters
_VALUES = {"zqkeya": "Zqone", "zqkeyb": 73519, "zqkeyc": "Zqlast"}
_AWKWARD = "  <b>a & b</b>\n\t{[1]}, c=2) "
_PARAMETERS = {
    "type": "object",
    "properties": {
        key: {"type": "string" if isinstance(value, str) else "integer", "description": "A value."}
        for key, value in _VALUES.items()
    },
    "required": [],
}
_FUNCTIONS = [{"name": name, "description": "A tool.", "parameters": _PARAMETERS} for name in _IDS]
TOOLS = Tools(_FUNCTIONS).for_template
_VARYING = re.compile(rf"{'|'.join(_IDS.values())}|(?<![\w|])\d+(?![\w|])")


class Unlearnable(Exception):
    """Its message says why, in words for the user."""


def call(name: str, arguments: Any = _VALUES) -> Message:
    return {
        "id": _IDS[name],
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def with_calls(dialect: Dialect, probe: Probe) -> Dialect:
    replies = _Replies(probe, dialect)
    one = replies.of({FIRST: _VALUES})
    if not all(text in one for text in (FIRST, *map(str, _VALUES.values()))):
        raise Unlearnable("its chat template writes no calls")
    two = replies.of({FIRST: _VALUES, _SECOND: _VALUES})
    try:
        form, end = _form(probe, one, two, replies.of({FIRST: {}}))
    except (ValueError, TypeError, IndexError):
        raise Unlearnable("its chat template writes calls in a notation that we lack") from None
    opening, has_text, rest = replies.of({FIRST: _VALUES}, ANSWER).partition(ANSWER)
    if has_text and FIRST in rest:
        wrapper = form.notation.before_name if isinstance(form.notation, Wrapped) else ""
        form = replace(form, after_text=_general(rest.partition(FIRST)[0]).removesuffix(wrapper))
        if probe.first_tag(opening) and opening not in dialect.text_openings:
            dialect = replace(dialect, text_openings=(dialect.text_opening, opening))
    dialect = replace(dialect, calls=(form,))
    _check(dialect, probe, replies, end)
    # A token that comes in the middle of a reply with calls ends only its text.
    inner = "".join(replace(dialect, text_closing="").markers())
    ends = dict.fromkeys(token for token in (*dialect.ends, end) if token and token not in inner)
    closing = "".join([dialect.text_closing, *(token for token in dialect.ends if token in inner)])
    return replace(dialect, text_closing=closing, ends=tuple(ends))


class _Replies:
    """Replies with calls, without the empty reasoning that some templates put first."""

    def __init__(self, probe: Probe, dialect: Dialect) -> None:
        self._probe, self._reasoning = probe, dialect.reasoning

    def of(self, calls: dict[str, Any], text: str = "") -> str:
        reply = self._rendered(calls, text)
        if not reply or '\\"zqkeya' in reply:  # a few templates take the arguments only as text
            reply = self._rendered({name: json.dumps(each) for name, each in calls.items()}, text)
        if self._reasoning is None:
            return reply
        opening, closing = self._reasoning.opening.strip(), self._reasoning.closing.strip()
        before, is_closed, after = reply.partition(closing)
        if is_closed and before.strip() in ("", opening):
            return after.removeprefix(self._reasoning.after)
        return reply

    def _rendered(self, calls: dict[str, Any], text: str) -> str:
        message = {"content": text, "tool_calls": [call(*each) for each in calls.items()]}
        return self._probe.reply(message, TOOLS)


def _form(probe: Probe, one: str, two: str, empty: str) -> tuple[CallForm, str]:
    """From replies with one call, two, and one without arguments. Also the token that ends them."""
    opening = _general(one.partition(FIRST)[0])
    to_key = _general(between(one, FIRST, "zqkeya"))
    to_next = None
    if two.count("Zqlast") == 2:
        to_next = _general(between(two, "Zqlast", _SECOND))
    tail, end = probe.without_end(one.partition("Zqlast")[2])
    if (
        end
        and end in (to_next or "")
        and probe.common_start(tail + end, to_next or "") == tail + end
    ):
        tail, end = tail + end, ""  # it closes each call
    tail = _general(tail)
    ending = tail if to_next is None else probe.common_start(tail, to_next)
    closing = tail[len(ending) :].rstrip()
    following = None if to_next is None else to_next[len(ending) :]
    form = CallForm(opening, to_key, JSON, ending, following, closing)
    before_string = between(one, "zqkeya", "Zqone")
    if re.fullmatch(r"""["']\s*:\s*["']""", before_string):
        return _as_json(form), end
    if to_key == "(" and re.fullmatch(r"""\s*=\s*["']""", before_string):
        return replace(form, before_arguments="", notation=PYTHON, after_arguments=ending[2:]), end
    without_arguments = _general(empty.partition(FIRST)[2]).rstrip().removesuffix(end).rstrip()
    return _as_tagged(probe, form, one, without_arguments.removesuffix(closing)), end


def _as_json(form: CallForm) -> CallForm:
    before_arguments = form.before_arguments.rpartition("{")[0]
    after_arguments = form.after_arguments.partition("}")[2]
    form = replace(form, before_arguments=before_arguments, after_arguments=after_arguments)
    wrapper = re.search(r'\{[^{}]*"\w+":\s*"$', form.opening)
    if not (wrapper and re.fullmatch(r'",[^{}]*"\w+":\s*', before_arguments)):
        return form
    return replace(
        form,
        opening=form.opening.removesuffix(wrapper[0]),
        before_arguments="",
        notation=Wrapped(wrapper[0], before_arguments),
        after_arguments=after_arguments.partition("}")[2],
        between=form.between and form.between.removesuffix(wrapper[0]),
    )


def _as_tagged(probe: Probe, form: CallForm, one: str, without_arguments: str) -> CallForm:
    before_string, before_other = between(one, "zqkeya", "Zqone"), between(one, "zqkeyb", "73519")
    if before_other != before_string:  # one word tells the type
        words = zip(
            re.split(r"(\w+)", before_string), re.split(r"(\w+)", before_other), strict=True
        )
        before_other = "".join(word if word == other else ANY for word, other in words)
    to_key = between(one, "Zqone", "zqkeyb")
    after_value = probe.first_tag(probe.common_start(to_key, form.after_arguments))
    if not (after_value and before_string.strip()) or "zqkey" in to_key:
        raise ValueError
    tags = Tagged(
        before_string, before_other, after_value, to_key[len(after_value) :], without_arguments
    )
    return replace(form, notation=tags, after_arguments=form.after_arguments[len(after_value) :])


def _general(text: str) -> str:
    """The text with a placeholder for whatever differs from call to call."""
    return _VARYING.sub(ANY, text).replace(FIRST, NAME)


def _check(dialect: Dialect, probe: Probe, replies: _Replies, end: str) -> None:
    """Read back a reply with text, and with calls whose values are awkward."""
    form = dialect.calls[0]
    # Templates that write Python often escape nothing, although their models do.
    awkward = _AWKWARD if form.notation == PYTHON else f"{_AWKWARD}\"'\\\n"
    values = _VALUES | {"zqkeya": awkward}
    calls = {FIRST: values} if form.between is None else {FIRST: {}, _SECOND: values}
    expected: list[Piece] = []
    for name, arguments in calls.items():
        expected += Piece(CALL, name), Piece(ARGUMENTS, json.dumps(arguments)), Piece(WHOLE)
    marks = Marks(probe.added, dialect.markers())
    for text in "", ANSWER:
        reply = replies.of(calls, text)
        if text and text not in reply.partition(FIRST)[0]:
            continue
        parser = Parser(dialect, marks, Tools(_FUNCTIONS), is_reasoning=False, streams=False)
        pieces = parser.feed(marks.marked(reply.rstrip().removesuffix(end))) + parser.close(True)
        read = text_of(pieces, TEXT).strip()
        if read != text or [piece for piece in pieces if piece.kind != TEXT] != expected:
            raise Unlearnable("the calls that its chat template writes could not be read back")
