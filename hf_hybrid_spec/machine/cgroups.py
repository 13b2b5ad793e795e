"""The limits that a container, Slurm or systemd sets on this process."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")
# By version of cgroups: the files of a group's limit and of its use, and the entry of memory.stat
# for the part of that use which the kernel can take back.
_MEMORY = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    2: ("memory.max", "memory.current", "inactive_file"),
}
_CPU = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}


def memory_room() -> float:
    """The bytes that are left under the tightest limit."""
    least = math.inf
    for version, folder in _groups("memory"):
        limit, use, reclaimable = _MEMORY[version]
        with suppress(OSError, ValueError):  # it is hidden from a container, or has no limit
            room = int((folder / limit).read_text()) - int((folder / use).read_text())
            stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            least = min(least, room + int(stat.get(reclaimable, 0)))
    return least


def cpu_quota() -> float:
    """How many cores' time the process may use."""
    least = math.inf
    for version, folder in _groups("cpu"):
        with suppress(OSError, ValueError):
            words = " ".join((folder / name).read_text() for name in _CPU[version]).split()
            quota, period = map(int, words)
            least = min(least, quota / period if quota > 0 else math.inf)
    return least


@contextmanager
def within_cpu_quota() -> Iterator[None]:
    """Gives PyTorch no more threads than the quota has cores.

    PyTorch counts the host's cores. Threads beyond the quota would spend it waiting for each
    other, and the whole process would then be paused.
    """
    before = torch.get_num_threads()
    quota = cpu_quota()
    if before <= quota:
        yield
        return
    torch.set_num_threads(max(int(quota), 1))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _groups(controller: str) -> Iterator[tuple[int, Path]]:
    """The version and the folder of each group that holds this process. They nest."""
    if not _MEMBERSHIPS.exists():
        return
    for line in _MEMBERSHIPS.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            version, root = 2, _CGROUPS
        elif controller in controllers.split(","):
            version, root = 1, _CGROUPS / controller
        else:
            continue
        innermost = Path(name.lstrip("/"))
        for group in innermost, *innermost.parents:
            yield version, root / group
