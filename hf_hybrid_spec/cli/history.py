"""What `--history` names: a saved History, files of traces, or both."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_hybrid_spec.data.traces import Trace, read_traces
from hf_hybrid_spec.policy.sources.history import History
from hf_hybrid_spec.training.replay import warmed


@dataclass
class HistoryFiles:
    saved: Path | None
    traces: list[Trace]

    @classmethod
    def read(cls, paths: list[Path]) -> "HistoryFiles":
        saved = [path for path in paths if _is_saved_history(path)]
        if len(saved) > 1:
            raise ValueError("--history takes any number of traces, but only one saved History.")
        traces = read_traces(path for path in paths if path not in saved)
        return cls(saved[0] if saved else None, list(traces))

    def history(self, tokenizer: Any) -> History:
        return warmed(self.traces, History.load(self.saved, tokenizer) if self.saved else None)


def _is_saved_history(path: Path) -> bool:
    if path.is_dir() or path.suffix == ".safetensors":
        return True
    # Either kind may have any name. Safetensors opens with a length of 8 bytes, and then JSON.
    with path.open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"
