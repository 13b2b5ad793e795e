"""The output of a bulk job: a row for each id, with the job's settings in a file beside it."""

import hashlib
import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hf_hybrid_spec.bulk.answering import ERROR, Answer
from hf_hybrid_spec.data.files import at_line
from hf_hybrid_spec.data.prompts import Prompt
from hf_hybrid_spec.data.released import without_other_parts
from hf_hybrid_spec.storage import hub
from hf_hybrid_spec.storage.files import append_bytes, check_settings, write_file

# An older job reads its rows as it began: leniently, and in version 1 by `released.as_version_1`.
FORMAT_VERSION = 3


def prompt_hash(prompt: Prompt) -> str:
    """A hash by which a resumed job sees that an id, like a line number, means the same prompt."""
    parts: list[Any] = [prompt.messages, prompt.tools, prompt.max_new_tokens]
    if prompt.response_format:
        parts.append(prompt.response_format)
    if prompt.settings:
        parts.append(prompt.settings)
    content = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.sha256(content.encode()).hexdigest()[:12]


def key_of(id: str, sample: int | None) -> str:
    """What tells a row of the output from all others."""
    return id if sample is None else f"{id}#{sample}"


def row_of(prompt: Prompt, answer: Answer) -> dict[str, Any]:
    row = {"id": prompt.id, "sample": prompt.sample, **asdict(answer)}
    row["reasoning"] = answer.reasoning or None
    row["prompt_hash"] = prompt_hash(prompt)
    return {name: value for name, value in row.items() if value is not None}


class OutputFile:
    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        """Read what is there, and change nothing."""
        self.path = path
        self._beside = _settings_path(path)
        if not self._beside.exists():  # `path` may be a link, with the settings beside its target
            self._beside = _settings_path(path.resolve())
        self._settings = {"format_version": FORMAT_VERSION, **settings}
        self.answered: dict[str, str] = {}  # keys, with the hashes of their prompts
        self.failed: set[str] = set()
        self._torn = False
        self._weights: str | None = None  # unknown in a new job, and in one of an older version
        if not (path.exists() and path.stat().st_size):
            return
        if not self._beside.exists():
            raise ValueError(
                f"{path} exists, but {self._beside.name} does not, so this is no job to resume. "
                "Choose another --output."
            )
        with suppress(ValueError, LookupError, TypeError):  # the check below names any damage
            saved = json.loads(self._beside.read_bytes())
            if saved["format_version"] in range(1, FORMAT_VERSION):
                self._settings["format_version"] = saved["format_version"]
            self._weights = saved.get("weights")
        check_settings(self._beside, self._settings, str(path))
        for name, row, _ in self._rows():
            if row["finish_reason"] == ERROR:
                self.failed.add(name)
            else:
                self.answered[name] = row["prompt_hash"]

    @property
    def version(self) -> int:
        return self._settings["format_version"]

    @property
    def is_lenient(self) -> bool:
        return self.version < 3

    def admit_weights(self, digest: str) -> None:
        """Refuse other weights than those that the job began with, and keep these from now on."""
        if self._weights not in (None, digest):
            raise ValueError(
                f"{self.path} began with other weights than {self._settings['model']} holds now. "
                "Put those back, or choose another --output."
            )
        self._settings["weights"] = digest

    def answers_another(self, prompt: Prompt) -> bool:
        """Whether the prompt's id is taken by the answer to a different prompt."""
        stored = self.answered.get(key_of(prompt.id, prompt.sample))
        if stored in (None, prompt_hash(prompt)):
            return False
        former = without_other_parts(prompt)
        forms = [former]
        if self.version == 1:  # it hashed a quoted cell without its outer space
            stripped = [turn | {"content": turn["content"].strip()} for turn in former.messages]
            forms.append(replace(former, messages=stripped))
        return stored not in map(prompt_hash, forms)

    def begin(self, retried: Collection[str]) -> None:
        """Drop a torn last line, and the error rows of the ids that get another try."""
        write_file(self._beside, hub.as_json(self._settings))
        if self._torn or retried:
            write_file(self.path, (line for name, _, line in self._rows() if name not in retried))

    def append(self, rows: list[dict[str, Any]]) -> None:
        append_bytes(self.path, "".join(json.dumps(row) + "\n" for row in rows).encode())

    def _rows(self) -> Iterator[tuple[str, dict[str, Any], bytes]]:
        with open(self.path, "rb") as file:
            for number, line in enumerate(file, 1):
                self._torn = not line.endswith(b"\n")
                with at_line(self.path, number):
                    row = _parse(line, self._torn)
                if row is not None:
                    key = key_of(row["id"], row.get("sample"))
                    yield key, row, line + b"\n" if self._torn else line


def _settings_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.settings.json")


def _parse(line: bytes, last: bool) -> dict[str, Any] | None:
    """The row on a line. None if the line is blank, or is the `last` and was cut short."""
    try:
        row = json.loads(line)
    except ValueError:
        if last or not line.strip():
            return None
        raise
    keys = "id", "finish_reason", "prompt_hash"
    if not (isinstance(row, dict) and all(isinstance(row.get(key), str) for key in keys)):
        raise ValueError("this is not a row that `generate` wrote")
    return row
