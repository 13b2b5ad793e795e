"""Writing a grammar in llguidance's Lark, where a marker that has a token is that token."""

import json
import re

from hf_hybrid_spec.dialects.forms import ANY, NAME
from hf_hybrid_spec.dialects.marks import ANY_MARK, Marks

ANYTHING = "/(?s:.*)/"
_GAP = "/[0-9A-Za-z]{1,9}/"  # an id or a number
_PARTS = re.compile(f"([\ud800-\udfff{ANY}])")


class Inexpressible(Exception):
    """A dialect's notation cannot be held to this schema."""


class Rules:
    def __init__(self, marks: Marks) -> None:
        self._marks = marks
        self._names: dict[tuple[str, bool], str] = {}
        self._lines: list[str] = []

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def reserve(self) -> str:
        """The name of a rule that is yet to be defined, as one that refers to itself needs."""
        self._lines.append("")
        return f"rule{len(self._lines) - 1}"

    def define(self, name: str, body: str, is_lazy: bool = False) -> None:
        attributes = "[lazy]" if is_lazy else ""
        self._lines[int(name.removeprefix("rule"))] = f"{name}{attributes}: {body}"

    def add(self, *alternatives: str, is_lazy: bool = False) -> str:
        """The name of a rule for any of these. A lazy one ends at its first match, and wins."""
        body = " | ".join(alternative.strip() or '""' for alternative in alternatives)
        if (body, is_lazy) not in self._names:
            self._names[body, is_lazy] = name = self.reserve()
            self.define(name, body, is_lazy)
        return self._names[body, is_lazy]

    def literal(self, marker: str, name: str = "") -> str:
        """`name` is that of the tool, where the marker repeats it."""
        return self._spelled(self._marks.marked(marker).replace(NAME, name))

    def optional(self, marker: str) -> str:
        return f"({self.literal(marker)})?" if marker else ""

    def until(self, marker: str, terminal: str = ANYTHING) -> str:
        """Text that fits `terminal`, and then the marker, which the text must not swallow."""
        marked = self._marks.marked(marker)
        plain = _PARTS.split(marked)[0]
        first_tag = re.match(r"[^>\]]*[>\]]?", plain)
        assert first_tag is not None
        lead = first_tag[0]
        rest = marked[len(lead) :]
        if ANY_MARK.match(rest) and not lead.endswith((">", "]")):
            name = self._terminal(f"{terminal} {self._spelled(lead)}")
        else:
            name = self.add(f"{terminal} {self._spelled(lead)}", is_lazy=True)
        return f"{name} {self._spelled(rest)}"

    def _terminal(self, body: str) -> str:
        name = f"TERMINAL{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name

    def _spelled(self, marked: str) -> str:
        parts = []
        for part in filter(None, _PARTS.split(marked)):
            if part in self._marks.tokens:
                parts.append(f"<[{self._marks.tokens[part]}]>")
            else:
                parts.append(_GAP if part == ANY else quoted(part))
        return " ".join(parts)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
