"""Compiles the CPU kernels. All else is in pyproject.toml."""

import os
import platform
import runpy
import sys
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("speculative/kernels/src")
BUILDS = runpy.run_path("speculative/kernel_builds.py")


def library(part: str, source: str, flags: tuple[str, ...] = ()) -> Extension:
    """A plain shared library, which ctypes loads, and so serves every version of Python."""
    return Extension(
        f"speculative.kernels.{BUILDS['library_name'](part)}",
        [str(SOURCES / source)],
        depends=sorted(map(str, SOURCES.rglob("*.h"))),
        extra_compile_args=[*BUILDS["FLAGS"], *flags],
        py_limited_api=True,
        # With a compiler that is too old for them, Forerun runs on ggml's kernels and says so.
        optional=True,
    )


if sys.platform == "linux" and platform.machine() == "x86_64":
    # Each instruction set needs a source file of its own, or their object files would overwrite each other.
    sets = [library(name, f"sets/{name}.cpp", flags) for name, flags in BUILDS["INSTRUCTION_SETS"].items()]
    setup(
        ext_modules=[library("hook", "hook.cpp"), *sets],
        options={"build_ext": {"parallel": os.cpu_count()}, "bdist_wheel": {"py_limited_api": "cp311"}},
    )
else:
    setup()
