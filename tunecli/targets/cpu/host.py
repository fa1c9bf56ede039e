"""This machine's CPU as a target, and which other targets it can run."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from tunecli.errors import TargetError
from tunecli.targets.cpu.cores import cache_bytes, default_threads
from tunecli.targets.cpu.features import ARM_DOT_PRODUCTS, KNOWN_FEATURES, probe_features
from tunecli.targets.cpu.system import amx_permitted, read_setting, require_supported
from tunecli.targets.target import CpuTarget


def host_target(threads: int | None = None) -> CpuTarget:
    return replace(_host(), threads=threads or default_threads())


def is_host_platform(target: CpuTarget) -> bool:
    """Whether the architecture and the operating system are this machine's."""
    host = _host()
    return (target.architecture, _system(target)) == (host.architecture, _system(host))


def why_not_runnable(target: CpuTarget) -> str | None:
    """Why this machine cannot run a target's code, or None where it can."""
    host = _host()
    if not is_host_platform(target):
        return f"it is for {target.triple}, and this machine is {host.triple}"
    if lacking := [name for name in target.features if name not in host.features]:
        return f"this CPU ({host.cpu}) lacks {', '.join(lacking)}"
    return None


def _system(target: CpuTarget) -> str:
    return "macos" if "-apple-" in target.triple else "linux" if "-linux" in target.triple else ""


@cache
def _host() -> CpuTarget:
    require_supported()
    host = CpuTarget(llvm.get_process_triple(), llvm.get_host_cpu_name(), (), threads=1)
    if host.architecture not in KNOWN_FEATURES or not _system(host):
        raise TargetError(
            f"tunecli runs on x86-64 and AArch64 under Linux and macOS, not on {host.triple}"
        )
    caches = cache_bytes()
    l2_bytes = caches.get(2, host.l2_bytes)
    return replace(
        host,
        features=_host_features(host),
        l1_bytes=caches.get(1, host.l1_bytes),
        l2_bytes=l2_bytes,
        l3_bytes=caches.get(3, l2_bytes if 2 in caches else host.l3_bytes),
    )


def _host_features(host: CpuTarget) -> tuple[str, ...]:
    reported: dict[str, bool] = {}
    # LLVM has no way to ask on some systems.
    with suppress(RuntimeError):
        reported = dict(llvm.get_host_cpu_features())
    if host.architecture == "x86_64":
        found = [name for name in KNOWN_FEATURES["x86_64"] if reported.get(name)]
        return tuple(name for name in found if not name.startswith("amx-") or amx_permitted())
    # For AArch64 it reports only a few, so the CPU's name gives the rest. SVE needs the operating
    # system's support too, and counts only where it is reported.
    named = probe_features(host.triple, host.cpu)
    if host.cpu == "generic":
        listed = read_setting(Path("/proc/cpuinfo")).split()
        reported |= {name: True for name, flag in ARM_DOT_PRODUCTS.items() if flag in listed}
    return tuple(
        name
        for name in KNOWN_FEATURES["aarch64"]
        if reported.get(name, name in named and not name.startswith("sve"))
    )
