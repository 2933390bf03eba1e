"""What a benchmark needs to know about the machine that it runs on."""

import os
import platform
from pathlib import Path

import psutil


def _cpu_fact(name: str) -> str:
    """Empty on a system other than Linux."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")


def describe_machine() -> str:
    processor = _cpu_fact("model name") or platform.processor() or platform.machine()
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{processor}, {cpus} CPUs, {psutil.virtual_memory().total / 2**30:.0f} GiB"


def has_fast_bf16() -> bool:
    return "avx512_bf16" in _cpu_fact("flags").split()


def available_memory() -> int:
    return int(psutil.virtual_memory().available)
