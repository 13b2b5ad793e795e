"""The folder in which a training run keeps what it needs to resume."""

import json
import shutil
from pathlib import Path
from typing import Any

from hf_hybrid_spec.storage.files import check_settings, write_file

_STEP = "step-"


class Checkpoints:
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.folder = folder
        self.examples = folder / "examples"
        self._settings = {"format_version": 1, **settings}
        self._path = folder / "settings.json"
        if self._path.exists():
            check_settings(
                self._path, self._settings, f"The unfinished training in {folder.parent}"
            )

    def begin(self, accelerator: Any) -> None:
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            write_file(self._path, json.dumps(self._settings).encode())
            self.examples.mkdir(exist_ok=True)
        accelerator.wait_for_everyone()

    def restore(self, accelerator: Any) -> int:
        """Load the last checkpoint, if any. Returns the steps that are done."""
        done = max(self._steps(), default=0)
        if done:
            accelerator.load_state(self.folder / f"{_STEP}{done}")
        return done

    def save(self, accelerator: Any, done: int) -> None:
        """Replace the earlier checkpoints with a new one, which is named only when it is whole."""
        accelerator.save_state(self.folder / "partial")
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            earlier = self._steps()
            (self.folder / "partial").rename(self.folder / f"{_STEP}{done}")
            for step in earlier:
                shutil.rmtree(self.folder / f"{_STEP}{step}")
        accelerator.wait_for_everyone()

    def _steps(self) -> list[int]:
        return [int(path.name.removeprefix(_STEP)) for path in self.folder.glob(f"{_STEP}*")]
