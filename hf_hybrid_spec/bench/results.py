"""A benchmark's measurements, and the JSON file from which an interrupted one resumes."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hf_hybrid_spec.data.prompts import Prompt
from hf_hybrid_spec.data.released import as_version_1, without_other_parts
from hf_hybrid_spec.storage.files import write_file

FORMAT_VERSION = 1
# A file holds a hash of these fields of its prompts. Earlier releases hashed the first 8, or 6.
_HASHED_FIELDS = (
    *("id", "workload", "messages", "max_new_tokens", "tools", "response"),
    *("reply", "prediction", "response_format"),
)


@dataclass
class Measurement:
    """One method on one prompt, or on one batch of them."""

    method: str
    workload: str
    case: int
    tokens: int
    decoded: int  # the tokens that came after the first pass
    passes: int  # of the target, the first included
    decode_seconds: float
    first_seconds: float | None = None  # to the first token; unknown in replay
    peak_bytes: int | None = None
    outputs: list[list[int]] = field(default_factory=list)
    comparable: bool = True  # False where it samples from another random stream than plain
    tie_gaps: list[float] = field(default_factory=list)  # in logits, at each first difference
    widths: list[int] = field(default_factory=list)  # of the passes after the first, if ours
    drafted: int = 0  # draft tokens verified, if ours
    companion_passes: int = 0
    runner: str | None = None  # as in `GenerationStats`, if ours; "plain" if the call fell back
    advice: list[str] = field(default_factory=list)  # that of its statistics


def prompts_of_run(path: Path, read: Callable[..., list[Prompt]]) -> tuple[list[Prompt], str]:
    """The prompts and their hash. A run that `path` holds goes on with them as it read them."""
    with suppress(OSError, ValueError, LookupError, TypeError):  # `Results` names any damage
        stored = json.loads(path.read_bytes())["settings"]["prompts"]
        lenient = read(lenient=True)
        former = [without_other_parts(prompt) for prompt in lenient]
        first = [as_version_1(prompt) for prompt in former]
        for prompts, fields in (lenient, 9), (lenient, 8), (former, 8), (first, 6):
            if _digest(prompts, _HASHED_FIELDS[:fields]) == stored:
                return prompts, stored
    prompts = read()
    return prompts, _digest(prompts, _HASHED_FIELDS)


def _digest(prompts: list[Prompt], fields: tuple[str, ...]) -> str:
    # This spelling is part of the format, so it must not follow the class's own `repr`.
    spelled = (", ".join(f"{name}={getattr(p, name)!r}" for name in fields) for p in prompts)
    text = ", ".join(f"Prompt({values})" for values in spelled)
    return hashlib.sha256(f"[{text}]".encode()).hexdigest()


class Results:
    def __init__(self, path: Path | None, settings: dict[str, Any]) -> None:
        self.path, self.settings = path, settings
        self.measurements: list[Measurement] = []
        self._weights: str | None = None  # unknown in a new run, and in one of an earlier release
        if path is not None and path.exists():
            self._resume(path)

    def admit_weights(self, digest: str) -> None:
        """Refuse other weights than those that the run began with, and keep these from now on."""
        if self._weights not in (None, digest):
            raise self._other_settings(["weights"])
        self.settings = self.settings | {"weights": digest}

    def find(self, method: str, case: int) -> Measurement | None:
        return next((m for m in self.measurements if (m.method, m.case) == (method, case)), None)

    def save(self, summary: Any = None) -> None:
        if self.path is None:
            return
        content = {
            "format_version": FORMAT_VERSION,
            "settings": self.settings,
            "summary": summary,
            "measurements": [asdict(measurement) for measurement in self.measurements],
        }
        write_file(self.path, json.dumps(content).encode())

    def _resume(self, path: Path) -> None:
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
            if content["format_version"] != FORMAT_VERSION:
                raise ValueError
            saved = content["settings"]
            changed = [name for name, value in self.settings.items() if saved.get(name) != value]
            self._weights = saved.get("weights")
            self.measurements = [Measurement(**row) for row in content["measurements"]]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ValueError(
                f"{path} is not a benchmark that this release can resume; choose another --output."
            ) from None
        if changed:
            raise self._other_settings(changed)

    def _other_settings(self, names: list[str]) -> ValueError:
        return ValueError(
            f"{self.path} holds a run with other settings ({', '.join(names)}); "
            "choose another --output, or delete it."
        )
