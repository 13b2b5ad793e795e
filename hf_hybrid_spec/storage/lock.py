"""One job at a time on an output."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other jobs from `path`, whose rows they would double. A killed job frees the lock."""
    if path.exists() and not path.is_file():
        raise ValueError(f"--output must name a file, and {path} is not one.")
    target = path.resolve()  # a link and its target share one lock
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ValueError(f"Another job is writing {path}; wait for it, or stop it.") from None
    try:
        yield
    finally:
        lock.release()
