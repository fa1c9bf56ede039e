import sys
import threading

import pytest

from tunecli.targets.cpu import cores

CPUS = "sys/devices/system/cpu"


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Writes a made-up /proc and /sys for a process that may use eight logical CPUs."""
    monkeypatch.setattr(cores, "allowed_cpus", lambda: tuple(range(8)))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return write


def version_2(**limits):
    files = {f"sys/fs/cgroup/{path.replace('_', '/')}/cpu.max": one for path, one in limits.items()}
    return {"proc/self/cgroup": "0::/a/b", **files}


def version_1(quota):
    return {
        "proc/self/cgroup": "4:memory:/x\n3:cpu,cpuacct:/docker/abc",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": quota,
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
    }


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        (version_2(a_b="max 100000"), 8),
        (version_2(a_b="250000 100000"), 2),
        (version_2(a_b="50000 100000"), 1),
        (version_2(a_b="6400000 100000"), 8),
        (version_2(a_b="600000 100000", a="300000 100000"), 3),
        (version_2(a_b="100000 0"), 8),
        (version_1(400000), 4),
        (version_1(-1), 8),
        (
            {
                f"{CPUS}/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}"
                for n in range(8)
            },
            4,
        ),
    ],
)
def test_cores_follow_the_quota_and_the_topology(system, files, expected):
    assert cores.usable_cores(system(files)) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="needs affinity masks")
def test_cores_follow_the_affinity_mask(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: {1})
    assert cores.usable_cores() == 1


@pytest.mark.parametrize(
    ("groups", "folder", "name"),
    [("0::/a/b", "", "memory.max"), ("4:memory:/a/b", "memory/", "memory.limit_in_bytes")],
)
def test_memory_follows_the_tightest_of_nested_limits(system, groups, folder, name):
    limits = {"a/b": "max", "a": 1 << 20, ".": 1 << 62}
    files = {f"sys/fs/cgroup/{folder}{path}/{name}": limit for path, limit in limits.items()}
    assert cores.memory_bytes(system({"proc/self/cgroup": groups, **files})) == 1 << 20


@pytest.mark.skipif(sys.platform != "linux", reason="reads sysfs")
def test_cache_sizes_leave_out_instruction_caches(system):
    caches = [
        (1, "Data", "48K"),
        (1, "Instruction", "32K"),
        (2, "Unified", "2M"),
        (3, "Unified", ""),
    ]
    files = {
        f"{CPUS}/cpu0/cache/index{index}/{name}": value
        for index, cache in enumerate(caches)
        for name, value in zip(("level", "type", "size"), cache, strict=True)
    }
    assert cores.cache_bytes(system(files)) == {1: 48 << 10, 2: 2 << 20}


@pytest.mark.skipif(sys.platform != "linux", reason="needs affinity masks")
@pytest.mark.parametrize(("threads", "pinned"), [(2, True), (1, False)])
def test_threads_get_a_core_each_only_if_they_need_them_all(monkeypatch, threads, pinned):
    masks, done = {}, threading.Event()
    monkeypatch.setattr(cores, "physical_cores", lambda: {"a": [0, 2], "b": [1, 3]})
    monkeypatch.setattr("os.sched_setaffinity", masks.__setitem__)
    other = threading.Thread(target=done.wait)
    with cores.threads_kept_apart(threads):
        other.start()
    done.set()
    expected = {threading.get_native_id(): [0, 2], other.native_id: [1, 3]}
    assert masks == (expected if pinned else {})


NODES = {
    "sys/devices/system/node/node0/cpulist": "0-1,7",
    "sys/devices/system/node/node1/cpulist": "2-6",
}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, range(8)),
        ({"sys/devices/cpu_atom/cpus": "2-7"}, [0, 1]),
        ({"sys/devices/cpu_atom/cpus": "0-7"}, range(8)),
        ({f"{CPUS}/cpu{n}/cpu_capacity": [400, 870, 1024][n // 3] for n in range(8)}, range(3, 8)),
        (NODES, range(2, 7)),
    ],
)
def test_threads_keep_to_the_fast_cores_of_one_node(system, files, expected):
    root = system(files)
    assert cores.default_threads(root) == len(expected)
    assert cores.cpus_for(len(expected), root) == list(expected)
    assert cores.cpus_for(len(expected) + 1, root) == list(range(8))


def test_a_small_pool_stays_on_its_callers_node(system, monkeypatch):
    root = system(NODES)
    for here, expected in ((7, [0, 1, 7]), (3, [2, 3, 4, 5, 6])):
        monkeypatch.setattr(cores.system, "current_cpu", lambda here=here: here)
        assert cores.cpus_for(2, root) == expected
