"""The portable arm64 build, as Docker on a Mac makes it, under qemu-user: `make test-arm`."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path

import pytest

from tests.slow.gpu.bundle import requirements
from tests.support.llama_source import llama_source
from tests.support.servers import ROOT

pytestmark = pytest.mark.timeout(7200)

WORK = ROOT / "build" / "arm"
ENGINE_TESTS = "tests/speculative/engine"
# The random histories are too slow.
ENGINE_FILES = sorted({path.name for path in (ROOT / ENGINE_TESTS).glob("test_*.py")} - {"test_random_histories.py"})
TRIPLE = "aarch64-linux-gnu"
# It has the dot-product instructions, and none of the later ones that the build must not use.
QEMU = ("qemu-aarch64", "-cpu", "neoverse-n1", "-L", f"/usr/{TRIPLE}")
# That Python needs its own, newer C++ library.
QEMU += ("-E", f"LD_LIBRARY_PATH={WORK / 'python' / 'lib'}")


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, **options)


def portable_options():
    sys.path.insert(0, str(ROOT / "scripts"))
    from llama_wheel import Machine, make_recipe

    recipe = make_recipe("", "cpu", "portable", "", replace(Machine.this(), architecture="aarch64"))
    return [option for option in recipe.cmake_args.split() if option.startswith(("-DGGML", "-DMTMD"))]


@pytest.fixture(scope="module")
def python():
    """Runs arm64's Python in a copy of the checkout that has none of this machine's kernels."""
    if not (WORK / "python").exists():
        run(
            "micromamba",
            "create",
            "-qy",
            "-p",
            WORK / "python",
            "--platform=linux-aarch64",
            "-c",
            "conda-forge",
            "python=3.11",
        )
    cross = {"SYSTEM_NAME": "Linux", "SYSTEM_PROCESSOR": "aarch64", "BUILD_TYPE": "Release"}
    cross |= {"C_COMPILER": f"{TRIPLE}-gcc", "CXX_COMPILER": f"{TRIPLE}-g++"}
    options = [*(f"-DCMAKE_{name}={value}" for name, value in cross.items()), *portable_options()]
    options += ["-DBUILD_SHARED_LIBS=ON", "-DLLAMA_BUILD_COMMON=OFF", "-DLLAMA_BUILD_APP=OFF", "-DLLAMA_BUILD_MTMD=ON"]
    run("cmake", "-S", llama_source(), "-B", WORK / "llama", *options)
    run("cmake", "--build", WORK / "llama", "--target", "mtmd", "--parallel", os.cpu_count())

    site = WORK / "site"
    shutil.rmtree(site, ignore_errors=True)
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 36)]
    wheels = ("--only-binary=:all:", "--python-version=3.11", "--platform=manylinux2014_aarch64", *platforms)
    run(sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", *wheels, "--target", site, *requirements())
    installed = Path(distribution("llama-cpp-python").locate_file(""))
    folders = [installed / "llama_cpp", *installed.glob("llama_cpp_python-*"), *installed.glob("forerun-*")]
    for folder in (*folders, ROOT / "server", ROOT / "speculative", ROOT / "tests"):
        shutil.copytree(folder, site / folder.name, ignore=shutil.ignore_patterns("*.so", "*.so.*", "lib"))
    (site / "llama_cpp" / "lib").symlink_to(WORK / "llama" / "bin")
    shutil.copy(ROOT / "pyproject.toml", site)

    command, environment = (*QEMU, WORK / "python/bin/python3.11"), {**os.environ, "PYTHONPATH": str(site)}
    return lambda *arguments, **options: run(*command, *arguments, cwd=site, env=environment, **options)


def test_the_build_multiplies_with_the_dot_product_instructions(python):
    script = "import llama_cpp; print(llama_cpp.llama_print_system_info())"
    assert b"DOTPROD = 1" in python("-c", script, capture_output=True).stdout


def test_a_real_model_answers(python, smollm):
    flags = ("-m", smollm, "-c", 256, "-n", 12, "--temp", 0, "-p", "What is the capital of France?")
    assert b"Paris" in python("-m", "server.cli.main", "generate", *flags, stdout=subprocess.PIPE).stdout


@pytest.mark.parametrize("file", ENGINE_FILES)
def test_the_engines_tests_pass(python, file):
    # Two start Python again, which takes an emulator that the system knows of.
    left_out = "a_script_that_leaves_it_early or a_server_whose_mapped_weights"
    chosen = ("-k", f"not ({left_out})", "-p", "tests.slow.gpu.offline", f"{ENGINE_TESTS}/{file}")
    python("-m", "pytest", "-q", "--timeout=1200", *chosen)
