"""The kernels' own tests, on builds that no install makes. It needs clang, and SIMDe's headers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from speculative.kernel_builds import FLAGS, INSTRUCTION_SETS
from speculative.kernels.loader import FOLDER
from speculative.llama.runtime import installed_kernels
from tests.support.llama_source import llama_source

HERE, SOURCES = Path(__file__).parent, FOLDER / "src"
PROPERTIES = [f"tests/speculative/kernels/test_{name}.py" for name in ("product", "attention", "recurrent")]

pytestmark = pytest.mark.timeout(1200)


def build(folder, compiler, name, *flags):
    library = folder / "kernels.so"
    subprocess.run(
        [compiler, *FLAGS, *flags, "-shared", "-fPIC", SOURCES / f"sets/{name}.cpp", "-o", library], check=True
    )
    return library


def assert_properties_hold(library, **environment):
    environment = {**os.environ, "KERNELS_UNDER_TEST": str(library), **environment}
    assert (
        subprocess.run(
            [sys.executable, "-m", "pytest", "-xq", "--capture=sys", *PROPERTIES], env=environment
        ).returncode
        == 0
    )


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_each_instruction_set_is_right_and_stays_within_its_memory(tmp_path, name):
    """One that this CPU lacks is emulated."""
    flags = INSTRUCTION_SETS[name]
    if name not in installed_kernels().instruction_sets:
        flags = (*INSTRUCTION_SETS["avx2"], "-DFORERUN_EMULATED", "-Wno-psabi", "-isystem", HERE / "emulation")
    library = build(tmp_path, "g++", name, *flags, "-O0", "-fsanitize=address")
    runtime = [
        subprocess.check_output(["g++", f"-print-file-name={each}"], text=True).strip()
        for each in ("libasan.so", "libstdc++.so")
    ]
    assert_properties_hold(library, LD_PRELOAD=" ".join(runtime), ASAN_OPTIONS="detect_leaks=0")


def test_clang_builds_them_too(tmp_path):
    name = installed_kernels().instruction_sets[-1]
    assert_properties_hold(build(tmp_path, "clang++", name, *INSTRUCTION_SETS[name], "-Werror"))


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_gcc_has_no_warning(tmp_path, name):
    assert build(tmp_path, "g++", name, *INSTRUCTION_SETS[name], "-Werror").exists()


def test_our_declarations_of_ggml_match_its_source(tmp_path):
    enums = re.findall(r"enum class (\w+) : int32_t \{(.*?)\}", (SOURCES / "ggml_abi.h").read_text(), re.DOTALL)
    assert [kind for kind, _ in enums] == ["Type", "Op"]
    lines = [
        f"static_assert(int({kind}::{name}) == GGML_{kind.upper()}_{name});\n"
        for kind, body in enums
        for name in re.findall(r"(\w+) =", body)
    ]
    (tmp_path / "enumerators.h").write_text("".join(lines))
    ggml = llama_source() / "ggml"
    folders = (tmp_path, SOURCES, ggml / "include", ggml / "src", ggml / "src/ggml-cpu")
    subprocess.run(
        ["g++", "-std=c++20", "-O1", *(f"-I{folder}" for folder in folders), HERE / "abi.cpp", "-o", tmp_path / "abi"],
        check=True,
    )
    assert subprocess.run([tmp_path / "abi"]).returncode == 0
