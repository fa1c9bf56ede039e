"""The calls that differ between operating systems. No other CPU code asks which one it is on."""

import ctypes
import mmap
import os
import platform
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from tunecli.errors import TargetError

ARCH_PRCTL, REQUEST_STATE, TILE_STATE = 158, 0x1023, 18
"""The system call by which a process asks Linux on x86-64 for AMX's registers."""


def require_supported() -> None:
    if sys.platform not in ("linux", "darwin"):
        remedy = "run it inside WSL" if sys.platform == "win32" else "use one of those"
        raise TargetError(f"tunecli runs on Linux and macOS, not on {platform.system()}; {remedy}")


def is_macos() -> bool:
    return sys.platform == "darwin"


def sysctl(name: str) -> int:
    """A number that macOS reports, or 0 where it has none of that name."""
    with suppress(OSError, ValueError):
        return int(subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True).stdout)
    return 0


def read_setting(path: Path) -> str:
    """A file of Linux's /proc or /sys, or nothing where there is none."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def ask_for_huge_pages(pages: mmap.mmap, start: int = 0, length: int | None = None) -> None:
    """With small pages, streaming misses the TLB every 4 KB, and the prefetcher stops there too."""
    if sys.platform == "linux":
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, start, len(pages) if length is None else length)


@cache
def amx_permitted() -> bool:
    """Ask for AMX's registers. Until Linux grants them, an AMX instruction ends the process."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return False
    words = map(ctypes.c_long, (ARCH_PRCTL, REQUEST_STATE, TILE_STATE))
    return bool(ctypes.CDLL(None).syscall(*words) == 0)


def set_affinity(thread: int, cpus: Iterable[int]) -> None:
    """Keep a thread or process on these CPUs, where the system allows. 0 is the calling thread."""
    if hasattr(os, "sched_setaffinity"):
        with suppress(OSError):
            os.sched_setaffinity(thread, cpus)


def current_cpu() -> int:
    """The logical CPU that this thread runs on, or -1 where the system does not say."""
    return ctypes.CDLL(None).sched_getcpu() if sys.platform == "linux" else -1


def host_identity() -> str:
    """The same in all containers of one machine, whose host names differ."""
    return read_setting(Path("/proc/sys/kernel/random/boot_id")) or socket.gethostname()


def nameless_file() -> BinaryIO:
    """A file that is in memory where possible, so that a full or read-only disk cannot stop it."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("tunecli"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def trim_heap() -> None:
    """Give the C library's free memory back to the system. Only glibc can."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def volunteer_for_oom_killer() -> None:
    """Have Linux end this process first when memory runs out."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def kill_group_on_close(pipe: int) -> None:
    """Have Linux kill this process's group once the pipe's other end closes."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
