"""Other systems and other chips, made up."""

import mmap
import platform
import sys

import llvmlite.binding as llvm
import pytest

from tunecli.errors import TargetError
from tunecli.records.target_keys import chip_key
from tunecli.targets.cpu import cores, host, system
from tunecli.targets.target import CpuTarget

M2 = {
    "hw.physicalcpu": 12,
    "hw.l1dcachesize": 64 << 10,
    "hw.l2cachesize": 4 << 20,
    "hw.perflevel0.physicalcpu": 8,
    "hw.perflevel0.l1dcachesize": 128 << 10,
    "hw.perflevel0.l2cachesize": 16 << 20,
    "hw.perflevel0.cpusperl2": 4,
}
INTEL = {"hw.physicalcpu": 6, "hw.l2cachesize": 256 << 10, "hw.l3cachesize": 12 << 20}


@pytest.mark.parametrize(
    ("reported", "usable", "caches"),
    [(M2, 8, {1: 128 << 10, 2: 4 << 20}), (INTEL, 6, {2: 256 << 10, 3: 12 << 20})],
)
def test_a_mac_is_described_by_its_performance_cores(monkeypatch, reported, usable, caches):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(system, "sysctl", lambda name: reported.get(name, 0))
    assert (cores.usable_cores(), cores.cache_bytes()) == (usable, caches)


def test_nothing_of_linux_is_called_on_a_mac(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "platform", "darwin")
    for name in ("os.sched_getaffinity", "os.sched_setaffinity", "mmap.MADV_HUGEPAGE"):
        monkeypatch.delattr(name, raising=False)
    system.require_supported()
    system.ask_for_huge_pages(mmap.mmap(-1, 4096))
    with cores.threads_kept_apart(len(cores.allowed_cpus())):
        assert cores.memory_bytes(tmp_path) > 0 and not system.amx_permitted.__wrapped__()


def test_windows_is_sent_to_wsl(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    with pytest.raises(TargetError, match="not on Windows; run it inside WSL"):
        host._host.__wrapped__()


def detected(monkeypatch, triple, cpu, reported):
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: dict.fromkeys(reported, True))
    return CpuTarget(triple, cpu, host._host_features(CpuTarget(triple, cpu, (), 1)), 1)


def test_amx_counts_once_linux_grants_it_and_changes_no_key(monkeypatch):
    targets = []
    for granted in (False, True):
        monkeypatch.setattr(host, "amx_permitted", lambda granted=granted: granted)
        reported = ["amx-int8", "amx-tile", "avx512vnni", "sse2"]
        targets.append(detected(monkeypatch, "x86_64-linux", "sapphirerapids", reported))
    assert [list(target.features) for target in targets] == [reported[2:], reported]
    assert chip_key(targets[0]) == chip_key(targets[1])


def test_an_arm_chip_without_a_name_has_the_dot_products_that_linux_lists(monkeypatch):
    targets = []
    for listed in ("", "Features : fp asimd asimddp i8mm"):
        monkeypatch.setattr(host, "read_setting", lambda path, listed=listed: listed)
        targets.append(detected(monkeypatch, "aarch64-unknown-linux-gnu", "generic", ["neon"]))
    assert [target.features for target in targets] == [("neon",), ("dotprod", "i8mm", "neon")]
    assert chip_key(targets[0]) == chip_key(targets[1])
