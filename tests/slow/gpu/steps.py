"""`make test-gpu`: builds for CUDA and tests on the card, with no network. docs/testing.md explains it.

`python3 -m tests.slow.gpu.steps [STEP...]` needs only the standard library. A build that was cut short goes on.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from importlib.util import find_spec
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[3]
BUNDLE = CHECKOUT / ".gpu-bundle"
WORK = Path(os.environ.get("GPU_WORK") or CHECKOUT / "build" / "gpu").resolve()
REPORTS = Path(os.environ.get("GPU_REPORTS") or WORK / "reports").resolve()
SHAPE = os.environ.get("GPU_SHAPE") or "27b"
DEPTH = int(os.environ.get("GPU_DEPTH") or 64000)
BACKEND = os.environ.get("BACKEND") or "cuda"

BINARIES, MODELS, PYTHON = WORK / "build" / "bin", WORK / "models", WORK / "venv" / "bin" / "python"
FORERUN = (PYTHON, "-m", "server.cli.main")
LARGE = MODELS / "qwen35-shaped.gguf"
# The room for a prompt's question and its reply.
TURN_TOKENS = 1024


def run(*command, report=None, check=True):
    """With a `report`, its output is also kept under that name."""
    line = shlex.join(map(str, command))
    print(f"+ {line}", flush=True)
    if report:
        line = f"set -o pipefail; {line} 2>&1 | tee {shlex.quote(str(REPORTS / report))}"
    return subprocess.run(["bash", "-c", line], cwd=CHECKOUT, check=check).returncode


def source():
    if not (WORK / "source").exists():
        with tarfile.open(BUNDLE / "source.tar.xz") as archive:
            archive.extractall(WORK / "unpacking", filter="data")
        next((WORK / "unpacking").iterdir()).rename(WORK / "source")
    return WORK / "source"


def cuda_options():
    """A toolkit from pip keeps cuBLAS in PyTorch's packages, apart from nvcc and with no plain library names."""
    found = WORK / "cuda"
    found.mkdir(exist_ok=True)
    shutil.copy(BUNDLE / "nvml.h", found)
    options, flags = ["-DGGML_CUDA=ON"], [f"-Xcompiler=-idirafter,{found}"]
    packages = find_spec("nvidia")
    for folder in map(Path, packages.submodule_search_locations if packages else ()):
        for header in folder.glob("*/include/cublas_v2.h"):
            flags.append(f"-Xcompiler=-idirafter,{header.parent}")
            for name in ("cublas", "cublasLt"):
                options += [f"-DCUDA_{name}_LIBRARY={each}" for each in header.parents[1].glob(f"lib/lib{name}.so.*")]
    return [*options, f"-DCMAKE_CUDA_FLAGS={' '.join(flags)}"]


def build():
    """One build gives both servers their llama.cpp."""
    off = ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP", "USE_PREBUILT_UI", "OPENSSL")
    options = [*(f"-DLLAMA_{name}=OFF" for name in off), "-DMTMD_VIDEO=OFF", "-DCMAKE_BUILD_TYPE=Release"]
    options += [*(cuda_options() if BACKEND == "cuda" else ()), *shlex.split(os.environ.get("CMAKE_ARGS", ""))]
    run("cmake", "-S", source() / "vendor" / "llama.cpp", "-B", WORK / "build", "-DBUILD_SHARED_LIBS=ON", *options)
    run("cmake", "--build", WORK / "build", "--target", "llama-server", "--parallel", len(os.sched_getaffinity(0)))


def install():
    # Debian's Python cannot give an environment a pip of its own without a further package.
    run(sys.executable, "-m", "venv", "--without-pip", WORK / "venv")
    pip = (sys.executable, "-m", "pip", "--python", PYTHON, "install", "--quiet")
    pip += ("--no-index", "--no-deps", "--no-build-isolation")
    run(*pip, *BUNDLE.glob("wheels/*.whl"))
    run(*pip, "--config-settings=wheel.cmake=false", source())
    libraries = next(WORK.glob("venv/lib/*/site-packages/llama_cpp")) / "lib"
    libraries.unlink(missing_ok=True)
    libraries.symlink_to(BINARIES)
    run(*pip, "--editable", CHECKOUT)
    run(*FORERUN, "serve", "--list-devices", report="devices.txt")


def models():
    run(PYTHON, "-m", "tests.support.models", MODELS)
    run(PYTHON, "-m", "tests.support.models", MODELS, "--shape", SHAPE)


def check():
    lines = {name: ["-m", MODELS / f"{name}.gguf"] for name in ("qwen35", "gemma3", "llama", "mamba2")}
    lines["gemma4"] = ["-m", MODELS / "gemma4.gguf", "-md", MODELS / "gemma4-assistant.gguf"]
    lines["large"] = ["-m", LARGE]
    return max(run(*FORERUN, "check", *flags, report=f"check-{name}.txt", check=False) for name, flags in lines.items())


def suites():
    folders = [f"tests/speculative/{name}" for name in ("engine", "drafters", "llama")] + ["tests/server/slots"]
    options = ("-q", "--tb=short", "--show-capture=no", "-p", "tests.slow.gpu.offline")
    # It needs the protocols' clients, which the bundle has no room for.
    options += ("--ignore=tests/server/slots/test_report.py",)
    return run(PYTHON, "-m", "pytest", *options, *folders, report="suites.txt", check=False)


def bench(depth, clients):
    """The generated model reads a byte as a token, and its head drafts about three tokens in four."""
    notes = (CHECKOUT / "server/bench/workloads/background.md").read_text(encoding="utf-8")
    filler = (notes * (depth // len(notes) + 1))[:depth]
    folder = WORK / f"workloads-{depth}"
    folder.mkdir(exist_ok=True)
    prompts = (json.dumps(f"{filler} Tell story number {number}.") for number in range(8))
    cases = (f'[[case]]\nname = "{n}"\n[[case.turn]]\nprompt = {prompt}\n' for n, prompt in enumerate(prompts))
    (folder / "story.toml").write_text("max_tokens = 256\n" + "".join(cases))
    name = f"bench-{depth}-{clients}"
    run(
        *(*FORERUN, "bench", "http", "-m", LARGE, "--llama-server", BINARIES / "llama-server", "--at-once", 1),
        *("--side", "forerun,llama-server", "--side", "mtp=llama-server --spec-type draft-mtp"),
        *("--workloads", folder, "--categories", "story", "--depths", "shallow", "--repeats", 1 if depth else 2),
        *("--clients", clients, "-c", clients * (depth + TURN_TOKENS), "-o", REPORTS / f"{name}.json"),
        report=f"{name}.txt",
    )


STEPS = {
    "build": build,
    "install": install,
    "models": models,
    "check": check,
    "suites": suites,
    "bench": lambda: bench(0, 1) or bench(0, 4),
    "bench-deep": lambda: bench(DEPTH, 1),
    "bench-deep-four": lambda: bench(DEPTH, 4),
}


def main(names):
    if unknown := set(names) - set(STEPS):
        return f"There is no step {unknown.pop()}: they are {', '.join(STEPS)}."
    if not BUNDLE.exists():
        return f"{BUNDLE.name} is missing. Run `make gpu-bundle` on a machine with a network, and bring it along."
    for folder in (WORK, REPORTS):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        failed = [name for name in names or STEPS if STEPS[name]()]
    except subprocess.CalledProcessError:
        return "The last command failed."
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
