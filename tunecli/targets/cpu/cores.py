"""How many cores this process may use, and how large their caches are."""

import math
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_ROOT = Path("/")
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
_MACOS_CACHES = {1: "hw.l1dcachesize", 2: "hw.l2cachesize", 3: "hw.l3cachesize"}


def allowed_cpus() -> tuple[int, ...]:
    """The affinity mask."""
    if hasattr(os, "sched_getaffinity"):
        return tuple(sorted(os.sched_getaffinity(0)))
    return tuple(range(os.cpu_count() or 1))


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores within the affinity mask and the container's quota.

    Two threads of one core share its arithmetic units, which one kernel thread already fills. A
    part of a core is left out, since a throttled thread holds all the others at a barrier.
    """
    cores = len(physical_cores(root))
    quota = cpu_quota(root)
    return cores if quota is None else max(1, min(cores, math.floor(quota)))


def physical_cores(root: Path = _ROOT) -> dict[str, list[int]]:
    """The logical CPUs of the affinity mask, by a name for the core that holds them."""
    cores: dict[str, list[int]] = {}
    for cpu in allowed_cpus():
        siblings = _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or str(cpu), []).append(cpu)
    return cores


@contextmanager
def threads_kept_apart(threads: int) -> Iterator[None]:
    """Give a core each, for good, to this thread and those started here, if they need every core.

    With none to spare, a thread that wakes for one short sample is often put on its waker's core,
    and stays there for a whole trial. This is for workers, never for a user's own process.
    """
    running = Path("/proc/self/task")
    earlier = set(running.glob("*"))
    yield
    cores = physical_cores().values()
    if len(cores) == threads and hasattr(os, "sched_setaffinity"):
        started = [int(thread.name) for thread in set(running.glob("*")) - earlier]
        for thread, cpus in zip((threading.get_native_id(), *started), cores, strict=False):
            with suppress(OSError):
                os.sched_setaffinity(thread, cpus)


def cpu_quota(root: Path = _ROOT) -> float | None:
    """The cores' worth of time that control groups allow, or None without a limit."""
    quotas = []
    for folder in _control_groups(root):
        limit = _read(folder / "cpu.max").split() or [
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        ]
        # No limit is spelt `max` in version 2 and -1 in version 1.
        if len(limit) == 2 and all(word.isdecimal() and int(word) for word in limit):
            quotas.append(int(limit[0]) / int(limit[1]))
    return min(quotas, default=None)


def cache_bytes(root: Path = _ROOT) -> dict[int, int]:
    """The size of each level of data cache that the system reports."""
    if sys.platform == "darwin":
        return _macos_cache_bytes()
    sizes = {}
    for cache in (root / f"sys/devices/system/cpu/cpu{allowed_cpus()[0]}/cache").glob("index*"):
        size = re.fullmatch(r"([1-9]\d*)([KMG]?)", _read(cache / "size"))
        level = _read(cache / "level")
        if size and level.isdecimal() and _read(cache / "type") != "Instruction":
            sizes[int(level)] = int(size[1]) * _UNITS[size[2]]
    return sizes


def _macos_cache_bytes() -> dict[int, int]:
    sizes = {}
    for level, name in _MACOS_CACHES.items():
        with suppress(OSError, ValueError):
            sizes[level] = int(subprocess.run(["sysctl", "-n", name], capture_output=True).stdout)
    return {level: size for level, size in sizes.items() if size}


def _control_groups(root: Path) -> Iterator[Path]:
    """This process's groups and their ancestors, any of which may hold the limit.

    In a container the mount is the group itself, and the longer paths do not exist.
    """
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            group = Path(path.lstrip("/"))
            for mount in {controllers, "cpu" if controllers else ""}:
                for ancestor in (group, *group.parents):
                    yield root / "sys/fs/cgroup" / mount / ancestor


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
