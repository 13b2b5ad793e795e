"""A benchmark's measurements, and the JSON file from which an interrupted one resumes."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hf_hybrid_spec.storage.files import write_file

FORMAT_VERSION = 1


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


class Results:
    def __init__(self, path: Path | None, settings: dict[str, Any]) -> None:
        self.path, self.settings = path, settings
        self.measurements: list[Measurement] = []
        if path is not None and path.exists():
            self._resume(path)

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
            changed = [
                k for k, value in self.settings.items() if content["settings"].get(k) != value
            ]
            self.measurements = [Measurement(**row) for row in content["measurements"]]
        except (ValueError, KeyError, TypeError):
            raise ValueError(
                f"{path} is not a benchmark that this release can resume; choose another --output."
            ) from None
        if changed:
            raise ValueError(
                f"{path} holds a run with other settings ({', '.join(changed)}); "
                "choose another --output, or delete it."
            )
