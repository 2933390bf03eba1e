"""The cores and the memory that this process may really use."""

import math
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

MIB = 1 << 20
HOST = "CPU"


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    free: int
    total: int
    # What `--override-tensor` calls its memory.
    buffer: str
    # False for a second way to a card that is already listed, and for an integrated GPU beside a discrete one.
    default: bool = True
    # Whether its memory is a part of the host's.
    shares_ram: bool = False


@dataclass(frozen=True)
class Machine:
    cores: int
    # RAM that can be had now, and the most that could ever be had, swap included.
    free: int
    limit: int
    devices: tuple[Device, ...] = ()
    nvidia_driver: bool = False
    # Whether this build of llama.cpp uses AVX512-BF16.
    bf16: bool = False
    # The instruction sets that our kernels can use here, the fastest last; or why there are none.
    instruction_sets: tuple[str, ...] = ()
    why_no_kernels: str = "they are not installed"


def usable_cores(platform: str = sys.platform, root: Path = Path("/")) -> int:
    """Physical cores: a second thread on a core, or a slow core, holds all the others up."""
    if platform == "darwin":
        return _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu") or 1
    if platform != "linux":
        return psutil.cpu_count(logical=False) or 1
    allowed = os.sched_getaffinity(0)
    # Only Intel's hybrid processors have this file. It lists their fast cores.
    fast = allowed & _cpu_list(_read(root / "sys/devices/cpu_core/cpus")) or allowed
    cpus = root / "sys/devices/system/cpu"
    cores = {_read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu) for cpu in fast}
    return max(1, min([len(cores), *map(math.floor, _cpu_quotas(root))]))


def host_memory(platform: str = sys.platform, root: Path = Path("/")) -> tuple[int, int]:
    """`Machine.free` and `Machine.limit`."""
    memory = psutil.virtual_memory()
    if platform == "darwin":
        # macOS compresses or pages out all but wired memory on demand, and grows its swap as it must.
        # A sixth stays for other programs, which comes to about what Metal lets one program have.
        return max(memory.available, memory.total * 5 // 6 - getattr(memory, "wired", 0)), 2 * memory.total
    free, limit = memory.available, memory.total + psutil.swap_memory().total
    for group in _control_groups(root, "memory") if platform == "linux" else ():
        most = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        # Above `memory.high` a process is not killed, but it is slowed to a crawl.
        if bounds := [int(text) for text in (most, _read(group / "memory.high")) if text.isdigit()]:
            # The rest of a group's usage is file cache, which gives way. Shared memory counts as that, and does not.
            counts = dict(line.partition(" ")[::2] for line in _read(group / "memory.stat").splitlines())
            names = ("anon", "shmem") if "anon" in counts else ("total_rss", "total_shmem")
            free = min(free, max(0, min(bounds) - sum(int(counts.get(name) or 0) for name in names)))
        if most.isdigit():
            limit = min(limit, int(most))
    return free, limit


def has_nvidia_driver() -> bool:
    return shutil.which("nvidia-smi") is not None


def _cpu_quotas(root: Path) -> Iterator[float]:
    for group in _control_groups(root, "cpu"):
        version_1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").partition(" ")[::2] if not version_1[0] else version_1
        if quota.isdigit() and period.isdigit():
            yield int(quota) / int(period)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in either version: the tightest limit binds."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / each for each in (group, *group.parents))


def _cpu_list(text: str) -> set[int]:
    ranges = [part.split("-") for part in text.split(",") if part]
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""


def _sysctl(name: str) -> int:
    with suppress(OSError, ValueError):
        return int(subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, check=False).stdout)
    return 0
