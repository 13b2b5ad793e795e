"""Saves that either happen or leave the folder as it was, and the versions that files carry."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

PathLike = str | os.PathLike[str]


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Put all of `files` into `folder`, or none. Other files there are left alone.

    Everything is on the disk before the first rename, so even a kill leaves only whole files.
    """
    is_new = not folder.exists()
    home = folder.parent if is_new else folder
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=home) as staging:
        new, old = Path(staging, "new"), Path(staging, "old")
        new.mkdir()
        old.mkdir()
        for name, data in files.items():
            with open(new / name, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if (folder / name).exists():
                shutil.copy2(folder / name, old / name)
                shutil.copymode(folder / name, new / name)
        if is_new:
            os.replace(new, folder)
            return
        try:
            for name in files:
                os.replace(new / name, folder / name)
        except BaseException:
            for name in files:
                if (old / name).exists():
                    os.replace(old / name, folder / name)
                else:
                    (folder / name).unlink(missing_ok=True)
            raise


def write_file(path: Path, data: bytes) -> None:
    write_files(path.parent, {path.name: data})


def check_version(found: object, known: int) -> None:
    if found != known:
        raise ValueError(
            f"its format version is {found!r}, and this release reads {known}; "
            "upgrade hf-hybrid-spec"
        )
