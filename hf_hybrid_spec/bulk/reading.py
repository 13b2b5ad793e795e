"""A bulk job's prompts, from a file as it was exported and the flags that say how to read it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hf_hybrid_spec.data import templates
from hf_hybrid_spec.data.fields import FIELDS, ID_FIELDS, either, filled, first_field
from hf_hybrid_spec.data.files import at_line, workload_name
from hf_hybrid_spec.data.prompts import (
    EmptyPrompt,
    Prompt,
    RowSource,
    named_cells,
    numbered_rows,
    parse_prompt,
)
from hf_hybrid_spec.data.rows import is_table
from hf_hybrid_spec.data.tables import column_name


@dataclass(frozen=True)
class Reading:
    """Each of these is the flag of that name. `lenient` is as in `parse_prompt`."""

    field: str | None = None
    template: str | None = None
    system: str | None = None
    id_field: str | None = None
    encoding: str | None = None
    lenient: bool = False

    def __post_init__(self) -> None:
        if self.template is not None and self.field is not None:
            raise ValueError("--template names its own columns, so leave out --field.")
        if self.template is not None and not templates.columns_in(self.template):
            raise ValueError("--template must name a column in single braces, as in {text}.")

    @property
    def _prompt_columns(self) -> tuple[str, ...]:
        if self.template is not None:
            return templates.columns_in(self.template)
        return FIELDS if self.field is None else (column_name(self.field),)

    def check_columns(self, path: Path) -> None:
        """Refuse a column that no row fills. Its name is misspelt, or the file is another."""
        unseen = {*templates.columns_in(self.template), *templates.columns_in(self.system)}
        if self.id_field is not None:
            unseen.add(column_name(self.id_field))
        for _, _, row in self._rows(path) if unseen else ():
            unseen -= _cells_of(row).keys()
            if not unseen:
                return
        if unseen:
            raise ValueError(f"No row of {path} has anything in a column {either(sorted(unseen))}.")

    def prompts(self, path: Path, prefix: str = "") -> Iterator[Prompt]:
        """One without an id gets `prefix` and its line number. An empty one has no messages."""
        for line, place, row in self._rows(path):
            with at_line(path, line):
                prompt = self._prompt(row, path, prefix + place)
            yield replace(prompt, origin=f"{path}, line {line}")

    def _rows(self, path: Path) -> Iterator[tuple[int, str, Any]]:
        return numbered_rows(path, self._prompt_columns, math.inf, self.encoding)

    def _prompt(self, row: Any, path: Path, number: str) -> Prompt:
        cells = _cells_of(row)
        id_field = first_field(cells, [column_name(self.id_field)] if self.id_field else ID_FIELDS)
        id = number if id_field is None else templates.cell_text(cells[id_field])
        try:
            prompt = self._parsed(row, cells, path, number)
        except EmptyPrompt:
            return Prompt(id, "", [], source=RowSource(number, id_field, None, None, []))
        if self.id_field is not None or self.template is not None:
            assert prompt.source is not None
            prompt = replace(prompt, id=id, source=prompt.source._replace(id_field=id_field))
        system = templates.fill(self.system or "", cells)
        if not system.strip():
            return prompt
        return replace(prompt, messages=[{"role": "system", "content": system}, *prompt.messages])

    def _parsed(self, row: Any, cells: dict[str, Any], path: Path, number: str) -> Prompt:
        columns = self._prompt_columns
        is_blank = not any(str(cells.get(name, "")).strip() for name in (*columns, "body"))
        if is_blank and (self.template or is_table(path) or _names_any(row, columns)):
            raise EmptyPrompt
        if self.template is not None:
            row, columns = {"prompt": templates.fill(self.template, cells)}, FIELDS
        elif self.field is not None and is_table(path) and not self.lenient:
            row = named_cells(row, columns)
        return parse_prompt(row, columns, (), number, workload_name(path), self.lenient)


def _cells_of(row: Any) -> dict[str, Any]:
    """A line of plain text goes by both of the names that a user might try."""
    if isinstance(row, str):
        return {"prompt": row, "text": row}
    return filled(row) if isinstance(row, dict) else {}


def _names_any(row: Any, columns: tuple[str, ...]) -> bool:
    """Whether a row of JSON has one of these keys, if only with nothing in it."""
    return isinstance(row, dict) and any(column_name(key) in columns for key in row)
