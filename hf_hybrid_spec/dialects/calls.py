"""Reading one call, in any form, from its name on."""

import json
import re
from typing import Any

from hf_hybrid_spec.data.messages import parsed
from hf_hybrid_spec.dialects.cursor import Cursor, Malformed, Waiting
from hf_hybrid_spec.dialects.forms import JSON, CallForm, Tagged, Wrapped
from hf_hybrid_spec.dialects.pieces import CallWriter, JsonWriter, Piece
from hf_hybrid_spec.dialects.tagged import read_tagged
from hf_hybrid_spec.dialects.tools import Tools
from hf_hybrid_spec.dialects.values import as_json, read_key, read_members, read_value

_LONGEST_NAME = 400
_ARGUMENT_KEYS = ("arguments", "parameters")  # models mix them up


class CallReader:
    """It raises `Malformed` unless the call is whole."""

    def __init__(
        self, cursor: Cursor, tools: Tools, pieces: list[Piece], is_announced: bool, streams: bool
    ) -> None:
        """Unless a tag has announced it, it may be ordinary text, and must name a known tool."""
        self._cursor, self._tools, self._pieces = cursor, tools, pieces
        self._is_announced, self._streams = is_announced, streams
        self._names = {function["name"] for function in tools.functions}
        self._writer: CallWriter | None = None

    @property
    def has_begun(self) -> bool:
        """Whether some of it has been given out."""
        return self._writer is not None and self._writer.has_begun

    def read(self, form: CallForm) -> Waiting[None]:
        cursor, notation = self._cursor, form.notation
        if isinstance(notation, Wrapped):
            writer = yield from self._read_wrapped(notation)
            ends_turn = not (yield from cursor.takes(form.after_arguments, may_end=True))
            if ends_turn and ((yield from cursor.skip_space()) or not cursor.is_whole):
                raise Malformed
        elif isinstance(notation, Tagged):
            writer = self._begin((yield from self._read_name()))
            yield from read_tagged(
                cursor, writer, form, notation, self._tools.parameters(writer.name)
            )
        else:
            writer = self._begin((yield from self._read_name()))
            yield from cursor.expect(form.before_arguments)
            yield from read_members(cursor, writer, notation)
            yield from cursor.expect(form.after_arguments, may_end=True)
        writer.finish()

    def _read_name(self) -> Waiting[str]:
        yield from self._cursor.skip_space()
        unusual = re.sub(r"[\w./-]", "", "".join(self._names))
        in_name = re.compile(rf"[\w./{re.escape(''.join(set(unusual)))}-]")
        return (yield from self._cursor.take_run(in_name, _LONGEST_NAME)).strip()

    def _begin(self, name: Any) -> CallWriter:
        if not (isinstance(name, str) and name and (self._is_announced or name in self._names)):
            raise Malformed
        self._writer = CallWriter(self._pieces, name, name in self._tools.custom, self._streams)
        return self._writer

    def _read_wrapped(self, wrapped: Wrapped) -> Waiting[CallWriter]:
        """The members may come in any order, and the arguments as JSON text."""
        cursor, writer = self._cursor, None
        name_key = re.findall(r"\w+", wrapped.before_name)[-1]
        argument_keys = re.findall(r"\w+", wrapped.after_name)[-1], *_ARGUMENT_KEYS
        arguments: Any = None
        has_streamed = False
        yield from cursor.expect("{")
        while True:
            key = yield from read_key(cursor)
            yield from cursor.expect(":")
            if key == name_key and writer is None:
                writer = self._begin((yield from self._read_whole()))
            elif key not in argument_keys:
                if not self._is_announced and key != "type":
                    raise Malformed
                yield from self._read_whole()
            elif has_streamed:
                raise Malformed
            elif writer is not None and (yield from cursor.skip_space()) == "{":
                yield from read_members(cursor, writer, JSON)
                has_streamed = True
            else:
                arguments = yield from self._read_whole()
            if not (yield from cursor.takes(",")):
                break
        yield from cursor.expect("}")
        if writer is None or not (has_streamed or self._is_announced or arguments is not None):
            raise Malformed
        if not has_streamed:
            writer.members(self._as_object(arguments or {}))
        return writer

    def _read_whole(self) -> Waiting[Any]:
        writer = JsonWriter()
        yield from read_value(self._cursor, writer)
        return json.loads(writer.text)

    def _as_object(self, arguments: Any) -> dict[str, Any]:
        if isinstance(arguments, str):
            arguments = parsed(as_json(arguments, self._cursor.marks))
        if not isinstance(arguments, dict):
            raise Malformed
        return arguments
