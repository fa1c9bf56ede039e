"""How many cores this process may use, how large their caches are, and how much memory."""

import math
import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from tunecli.targets.cpu import system
from tunecli.targets.cpu.system import read_setting

_ROOT = Path("/")
_FAST_SHARE = 0.75
"""Of the highest capacity that Linux gives a core. Below it lie the efficiency cores."""
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
_MACOS_CACHES = {1: "l1dcachesize", 2: "l2cachesize", 3: "l3cachesize"}


def allowed_cpus() -> tuple[int, ...]:
    """The affinity mask."""
    if hasattr(os, "sched_getaffinity"):
        return tuple(sorted(os.sched_getaffinity(0)))
    return tuple(range(os.cpu_count() or 1))


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores within the affinity mask and the container's quota.

    Two threads of one core share its arithmetic units, which one kernel thread already fills. A
    part of a core is left out, since a throttled thread holds all the others at a barrier.
    So is an efficiency core of Apple's, for the same reason.
    """
    if system.is_macos():
        fast = system.sysctl("hw.perflevel0.physicalcpu") or system.sysctl("hw.physicalcpu")
        return fast or len(allowed_cpus())
    cores = len(physical_cores(root))
    quota = cpu_quota(root)
    return cores if quota is None else max(1, min(cores, math.floor(quota)))


def default_threads(root: Path = _ROOT) -> int:
    """The usable cores that are fast, and share one NUMA node."""
    return min(usable_cores(root), max(map(len, _core_groups(root))))


def _core_groups(root: Path) -> list[list[list[int]]]:
    """For each NUMA node, the logical CPUs of each of its cores but the efficiency cores."""
    devices, cores = root / "sys/devices", list(physical_cores(root).values())
    capacities = {
        cpus[0]: int(read_setting(devices / f"system/cpu/cpu{cpus[0]}/cpu_capacity") or 0)
        for cpus in cores
    }
    least, atoms = _FAST_SHARE * max(capacities.values()), _cpu_list(devices / "cpu_atom/cpus")
    fast = [
        cpus for cpus in cores if cpus[0] not in atoms and capacities[cpus[0]] >= least
    ] or cores
    nodes = map(_cpu_list, sorted(devices.glob("system/node/node*/cpulist")))
    groups = ([cpus for cpus in fast if cpus[0] in node] for node in nodes)
    return [group for group in groups if group] or [fast]


def _cpu_list(path: Path) -> set[int]:
    """Of a file that says `0-3,8`."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", read_setting(path))
    return {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}


def cpus_for(threads: int, root: Path = _ROOT) -> list[int]:
    """Where a pool's threads should stay: on one node's fast cores if they fit, else anywhere.

    This thread's own node comes first, so that a server's processes spread over the nodes.
    """
    fitting = [list(chain(*group)) for group in _core_groups(root) if len(group) >= threads]
    here = system.current_cpu()
    return max(fitting, key=lambda cpus: here in cpus, default=list(allowed_cpus()))


@contextmanager
def threads_started_on(cpus: Sequence[int]) -> Iterator[None]:
    """Threads that start here inherit these CPUs. The calling thread gets its own back."""
    own = allowed_cpus()
    if set(cpus) == set(own):
        # A mask that was never set goes on following the container's.
        yield
        return
    try:
        system.set_affinity(0, cpus)
        yield
    finally:
        system.set_affinity(0, own)


def physical_cores(root: Path = _ROOT) -> dict[str, list[int]]:
    """The logical CPUs of the affinity mask, by a name for the core that holds them."""
    cores: dict[str, list[int]] = {}
    for cpu in allowed_cpus():
        siblings = read_setting(
            root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        )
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
    if len(cores) == threads:
        started = [int(thread.name) for thread in set(running.glob("*")) - earlier]
        for thread, cpus in zip((threading.get_native_id(), *started), cores, strict=False):
            system.set_affinity(thread, cpus)


def cpu_quota(root: Path = _ROOT) -> float | None:
    """The cores' worth of time that control groups allow, or None without a limit."""
    quotas = []
    for folder in _control_groups(root, "cpu"):
        limit = read_setting(folder / "cpu.max").split() or [
            read_setting(folder / "cpu.cfs_quota_us"),
            read_setting(folder / "cpu.cfs_period_us"),
        ]
        # No limit is spelt `max` in version 2 and -1 in version 1.
        if len(limit) == 2 and all(word.isdecimal() and int(word) for word in limit):
            quotas.append(int(limit[0]) / int(limit[1]))
    return min(quotas, default=None)


def memory_bytes(root: Path = _ROOT) -> int:
    """The machine's memory, or the least that a control group of this process allows."""
    limits = [
        read_setting(folder / name)
        for folder in _control_groups(root, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([present, *(int(limit) for limit in limits if limit.isdecimal())])


def cache_bytes(root: Path = _ROOT) -> dict[int, int]:
    """The size of each level of data cache that the system reports."""
    if system.is_macos():
        return _macos_cache_bytes()
    sizes = {}
    for cache in (root / f"sys/devices/system/cpu/cpu{allowed_cpus()[0]}/cache").glob("index*"):
        size = re.fullmatch(r"([1-9]\d*)([KMG]?)", read_setting(cache / "size"))
        level = read_setting(cache / "level")
        if size and level.isdecimal() and read_setting(cache / "type") != "Instruction":
            sizes[int(level)] = int(size[1]) * _UNITS[size[2]]
    return sizes


def _macos_cache_bytes() -> dict[int, int]:
    sizes = {
        level: system.sysctl(f"hw.perflevel0.{name}") or system.sysctl(f"hw.{name}")
        for level, name in _MACOS_CACHES.items()
    }
    # Apple's own cores share their second level, which a target gives for one core.
    sizes[2] //= system.sysctl("hw.perflevel0.cpusperl2") or 1
    return {level: size for level, size in sizes.items() if size}


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, any of which may hold the limit.

    In a container the mount is the group itself, and the longer paths do not exist.
    """
    for line in read_setting(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for mount in {controllers, controller if controllers else ""}:
                for ancestor in (group, *group.parents):
                    yield root / "sys/fs/cgroup" / mount / ancestor
