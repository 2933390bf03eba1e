"""Cores and memory, from made-up /sys and /proc trees."""

import os
from types import SimpleNamespace

import pytest

from speculative.fit import machine

GIB = 1 << 30


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Eight cores of two threads each, all allowed, with 32 GiB of which 20 are free, and 4 of swap."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    write({f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    memory = SimpleNamespace(total=32 * GIB, available=20 * GIB, wired=2 * GIB)
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(machine.psutil, "swap_memory", lambda: SimpleNamespace(total=4 * GIB))
    return write


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"sys/devices/cpu_core/cpus": "0-3,8-11"}, 4),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "250000 100000"}, 2),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "3 1", "sys/fs/cgroup/a/b/cpu.max": "5 1"}, 3),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 400000,
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
            },
            4,
        ),
    ],
)
def test_threads_default_to_the_physical_cores_within_the_quota(write, files, cores):
    assert machine.usable_cores("linux", write(files)) == cores


def test_two_threads_of_one_core_count_once_under_affinity(write, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 8, 1})
    assert machine.usable_cores("linux", write({})) == 2


@pytest.mark.parametrize(
    ("files", "free", "limit"),
    [
        ({}, 20, 36),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max"}, 20, 36),
        (
            {
                "proc/self/cgroup": "0::/",
                "sys/fs/cgroup/memory.max": 8 * GIB,
                "sys/fs/cgroup/memory.stat": f"anon {GIB}\nfile {6 * GIB}",
            },
            7,
            8,
        ),
        ({"proc/self/cgroup": "3:memory:/x", "sys/fs/cgroup/memory/x/memory.limit_in_bytes": 4 * GIB}, 4, 4),
        (
            {
                "proc/self/cgroup": "0::/a",
                "sys/fs/cgroup/a/memory.max": "max",
                "sys/fs/cgroup/a/memory.high": 8 * GIB,
                "sys/fs/cgroup/a/memory.stat": f"anon {GIB}\nfile {6 * GIB}\nshmem {2 * GIB}",
            },
            5,
            36,
        ),
        (
            {
                "proc/self/cgroup": "3:memory:/",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
                "sys/fs/cgroup/memory/memory.stat": f"shmem 0\ntotal_rss {GIB}\ntotal_shmem {2 * GIB}",
            },
            1,
            4,
        ),
    ],
)
def test_a_containers_memory_limit_binds(write, files, free, limit):
    assert machine.host_memory("linux", write(files)) == (free * GIB, limit * GIB)


@pytest.mark.parametrize(("answers", "cores"), [({"hw.perflevel0.physicalcpu": 6}, 6), ({}, 10)])
def test_a_mac_uses_its_fast_cores_and_nothing_of_linux(write, monkeypatch, answers, cores):
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.delattr(machine, "_read")
    monkeypatch.setattr(machine, "_sysctl", lambda name: {"hw.physicalcpu": 10, **answers}.get(name, 0))
    assert machine.usable_cores("darwin") == cores
    assert machine.host_memory("darwin") == (32 * GIB * 5 // 6 - 2 * GIB, 64 * GIB)
