"""Saves that either happen or leave the folder as it was, and the versions that files carry."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]


def write_files(folder: Path, files: Mapping[str, bytes | Iterable[bytes]]) -> None:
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
                file.writelines([data] if isinstance(data, bytes) else data)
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


def write_file(path: Path, data: bytes | Iterable[bytes]) -> None:
    path = path.resolve()  # a link stays a link, and its target gets the data
    write_files(path.parent, {path.name: data})


def append_bytes(path: Path, data: bytes) -> None:
    """Add all of `data` and wait for the disk, or add none. Only a kill can leave a part."""
    with open(path, "ab", buffering=0) as file:
        start = file.tell()
        try:
            if file.write(data) != len(data):
                raise OSError(f"No room to write {path}")
            os.fsync(file.fileno())
        except OSError:
            file.truncate(start)
            raise


def check_settings(path: Path, settings: Mapping[str, Any], subject: str) -> None:
    """Refuse to resume work that began under other settings, which `path` holds as JSON."""
    try:
        saved = dict(json.loads(path.read_bytes()))
        check_version(saved.get("format_version"), settings["format_version"])
    except (ValueError, TypeError) as error:
        raise ValueError(f"Cannot read {path}: {error}.") from error
    for name, value in settings.items():
        is_unknown = name == "weights" and name not in saved  # earlier releases did not note them
        if saved.get(name) != value and not is_unknown:
            raise ValueError(
                f"{subject} began with {name} = {saved.get(name)!r}, not {value!r}. Keep that as "
                "it was, or choose another --output."
            )


def check_version(found: object, known: int) -> None:
    if found != known:
        raise ValueError(
            f"its format version is {found!r}, and this release reads {known}; "
            "upgrade hf-hybrid-spec"
        )
