"""The calls that differ between operating systems. No other CPU code asks which one it is on."""

import ctypes
import mmap
import platform
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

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


def ask_for_huge_pages(pages: mmap.mmap) -> None:
    """With small pages, streaming misses the TLB every 4 KB, and the prefetcher stops there too."""
    if sys.platform == "linux":
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)


@cache
def amx_permitted() -> bool:
    """Ask for AMX's registers. Until Linux grants them, an AMX instruction ends the process."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return False
    words = map(ctypes.c_long, (ARCH_PRCTL, REQUEST_STATE, TILE_STATE))
    return bool(ctypes.CDLL(None).syscall(*words) == 0)
