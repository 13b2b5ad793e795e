"""A `state_dir`: entries that outlive a process. All but the history can be made again.

An entry is one safetensors file, named by a hash of all that it depends on. It appears whole, by a
rename, and carries a checksum, so one that is damaged is simply missing.
"""

import functools
import json
import logging
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from xxhash import xxh3_128

from hf_hybrid_spec.storage.files import PathLike

FOLDER = "hf-hybrid-spec-1"  # with the format's version. Nothing outside it is ever touched.
HISTORY, PREFIX, LEARNED, COPY = "history", "prefix", "learned", "copy"  # the kinds of entry
MAX_BYTES, DISK_SHARE = 16 * 2**30, 0.25  # the share is of what would be free without the entries
MIN_ENTRY_BYTES = 2**20  # that a smaller one counts as, which bounds the number of files
# The folder is measured again once this share of its limit is written, since others write too.
_SHARE_BETWEEN_SURVEYS = 1 / 64
_LOCK = ".lock"
DELAY_SECONDS = 2.0  # so that a write serves many calls, and seldom competes with the first
logger = logging.getLogger(__name__)


class Entry(NamedTuple):
    tensors: dict[str, Tensor]
    facts: Any = None  # anything that JSON can hold


class StateDir:
    """A folder of entries, which threads and processes may share.

    When it is full, the least recently used caches go first.
    """

    def __init__(self, path: PathLike) -> None:
        self.folder = Path(path).expanduser().absolute() / FOLDER
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if hasattr(os, "getuid") and self.folder.stat().st_uid != os.getuid():
            raise PermissionError(f"{self.folder} belongs to another user")
        self._jobs: dict[Hashable, Callable[[], None]] = {}
        self._writer: threading.Thread | None = None
        self._lock = threading.Lock()  # guards `_jobs` and `_writer`
        self._writing = threading.Lock()  # held while jobs run
        self._has_warned = False
        self._room = 0.0  # the bytes that may be written before the folder is measured again

    def __reduce__(self) -> tuple[Any, ...]:
        return StateDir, (self.folder.parent,)

    def has(self, name: str) -> bool:
        return os.path.exists(self.folder / name)

    def touch(self, name: str) -> None:
        with suppress(OSError):
            os.utime(self.folder / name)

    def remove(self, name: str) -> None:
        with suppress(OSError):
            (self.folder / name).unlink()

    def read(self, name: str) -> Entry | None:
        try:
            with safe_open(self.folder / name, "pt") as file:
                header = file.metadata() or {}
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            if header["checksum"] == _checksum(name, tensors, header["facts"]):
                self.touch(name)
                return Entry(tensors, json.loads(header["facts"]))
        except OSError:
            return None
        except (SafetensorError, KeyError, ValueError, RuntimeError):
            pass
        self.remove(name)  # it is damaged, and would keep a sound one from being written
        return None

    def write(self, name: str, entry: Entry) -> None:
        """Store an entry, unless no room can be made for it. Call this from a job of `later`."""
        tensors = {key: tensor.contiguous() for key, tensor in entry.tensors.items()}
        facts = json.dumps(entry.facts)
        size = sum(tensor.nbytes for tensor in tensors.values())
        size = max(size + len(facts), MIN_ENTRY_BYTES)
        if size > self._room and not self._make_room(size):
            return
        self._room -= size
        header = {"facts": facts, "checksum": _checksum(name, tensors, facts)}
        handle, partial = tempfile.mkstemp(".partial", name, self.folder)
        try:
            os.close(handle)
            save_file(tensors, partial, header)
            os.chmod(partial, 0o600)
            os.replace(partial, self.folder / name)
        finally:
            self.remove(partial)

    def locked(self) -> FileLock:
        """A lock for a job that reads an entry and writes it again. A killed process frees it."""
        return FileLock(self.folder / _LOCK, timeout=10, mode=0o600)

    def later(self, key: Hashable, job: Callable[[], None]) -> None:
        """Run `job` soon in the background, or as the process ends. It replaces one of this key."""
        with self._lock:
            self._jobs[key] = job
            if self._writer is None or not self._writer.is_alive():  # a fork keeps no threads
                self._writer = threading.Thread(target=self._work, daemon=False)
                with suppress(RuntimeError):  # the interpreter is already shutting down
                    self._writer.start()

    def flush(self) -> None:
        """Run the jobs that wait."""
        with self._writing:
            with self._lock:
                jobs, self._jobs = self._jobs, {}
            self._room = 0.0
            for job in jobs.values():
                try:
                    self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                    job()
                except (OSError, SafetensorError) as error:
                    if not self._has_warned:
                        logger.warning("Some of `state_dir` could not be written: %s", error)
                    self._has_warned = True

    def clear(self) -> None:
        """Delete all that holds users' text, including what has yet to be written.

        A killed write leaves a file under any name, so all goes that is not known to hold none.
        """
        with self._writing, self._lock:
            self._jobs.clear()
            for path in self.folder.glob("*"):
                if not path.name.startswith((LEARNED, COPY, _LOCK)):
                    path.unlink(missing_ok=True)

    def _work(self) -> None:
        while True:
            threading.main_thread().join(DELAY_SECONDS)  # it returns at once when the program ends
            self.flush()
            with self._lock:
                if not self._jobs:
                    self._writer = None
                    return

    def _make_room(self, needed: int) -> bool:
        """Remove caches until so much more fits. Returns whether it does."""
        stats = {}
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):  # another process has removed it
                if path.name != _LOCK:
                    stats[path.name] = path.stat()
        free = shutil.disk_usage(self.folder).free + sum(stat.st_size for stat in stats.values())
        limit = min(MAX_BYTES, DISK_SHARE * free)
        sizes = {name: max(stat.st_size, MIN_ENTRY_BYTES) for name, stat in stats.items()}
        caches = [name for name in stats if not re.fullmatch(f"{HISTORY}-[0-9a-f]{{32}}", name)]
        room = limit - sum(sizes.values())
        if room + sum(sizes[name] for name in caches) < needed:
            return False
        wanted = max(needed, _SHARE_BETWEEN_SURVEYS * limit)
        for name in sorted(caches, key=lambda name: stats[name].st_mtime_ns):
            if room < wanted:
                self.remove(name)
                room += sizes[name]
        self._room = min(room, wanted)
        return True


def name_of(kind: str, *key: object) -> str:
    """The file name of an entry. `key` must have the same `repr` in every process."""
    return f"{kind}-{xxh3_128(repr(key).encode()).hexdigest()}"


@functools.cache
def release() -> str:
    """A hash that changes with any of the code that computes what the entries hold."""
    digest = xxh3_128(repr([version("torch"), version("transformers")]).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.*")):
        if path.is_file() and path.suffix != ".pyc":
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _checksum(name: str, tensors: dict[str, Tensor], facts: str) -> str:
    digest = xxh3_128(repr((name, facts)).encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(repr((key, tensor.dtype, tensor.shape)).encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
