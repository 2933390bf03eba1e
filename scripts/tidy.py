"""Runs clang-tidy on the kernels, with the flags that they are built with."""

import subprocess
import sys
from pathlib import Path

from speculative.kernel_builds import FLAGS, INSTRUCTION_SETS

SOURCES = Path(__file__).resolve().parents[1] / "speculative/kernels/src"
# The lowest and the highest instruction set take every branch between them.
UNITS = {"hook.cpp": (), **{f"sets/{name}.cpp": INSTRUCTION_SETS[name] for name in ("avx2", "avx512-vnni")}}

if __name__ == "__main__":
    tidy = Path(sys.executable).with_name("clang-tidy")
    runs = [subprocess.Popen([tidy, "--quiet", SOURCES / unit, "--", *FLAGS, *own]) for unit, own in UNITS.items()]
    sys.exit(max(abs(run.wait()) for run in runs))
