"""Builds the llama-cpp-python wheel for a backend and a CPU, once for each, and prints its path.

This runs before anything is installed, so it uses the standard library alone.
"""

import argparse
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

# Each backend's switch in llama.cpp.
BACKENDS = {"cpu": None, "cuda": "GGML_CUDA", "metal": "GGML_METAL", "vulkan": "GGML_VULKAN", "hip": "GGML_HIP"}
CPU_TARGETS = ("native", "portable")

# These build the vision library, `mtmd`, with what it needs, and leave out llama.cpp's tools, which halves the work.
# With video on, mtmd would hand any file that it does not know to ffmpeg.
_SHORT_BUILD_ARGS = ("-DLLAVA_BUILD=ON", "-DMTMD_VIDEO=OFF", "-DCMAKE_SKIP_INSTALL_ALL_DEPENDENCY=ON")
_SHORT_BUILD_VARIABLES = {"SKBUILD_BUILD_TARGETS": "mtmd", "SKBUILD_INSTALL_TARGETS": "install/local"}
# With GGML_NATIVE off and these unnamed, a build can end up scalar. Each maps to its names in /proc/cpuinfo.
_PORTABLE = {
    "x86_64": {
        f"{name.upper().replace('_', '')}=ON": name for name in ("sse4_2", "avx", "avx2", "fma", "f16c", "bmi2")
    },
    # Every Mac with Apple's chips has these, as has every Graviton from the second on, and the Raspberry Pi 5.
    "aarch64": {"CPU_ARM_ARCH=armv8.2-a+dotprod+fp16": "asimddp asimdhp"},
}
_VECTOR_FEATURE = re.compile(r"sse4_2|avx.*|amx.*|fma|f16c|bmi2|asimd.*|sve.*|sme2?|i8mm|bf16")
_COMPILER_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS", "CUDACXX")


class BuildError(Exception):
    """The message says what to do."""


@dataclass(frozen=True)
class Machine:
    system: str
    architecture: str
    libc: str
    cpu: str
    features: tuple[str, ...]
    # What `nvcc --version` and `nvidia-smi -L` say of the toolkit and the cards. Empty if there are none.
    nvcc: str
    nvidia_gpus: tuple[str, ...]

    @classmethod
    def this(cls) -> "Machine":
        if sys.platform == "darwin":
            cpu, features = _output("sysctl", "-n", "machdep.cpu.brand_string"), []
        else:
            cpuinfo = Path("/proc/cpuinfo").read_text()
            cpu, features = _field(cpuinfo, "model name|CPU part"), _field(cpuinfo, "flags|Features").split()
        return cls(
            system=platform.system(),
            architecture=platform.machine(),
            libc=" ".join(platform.libc_ver()),
            cpu=cpu,
            features=tuple(sorted(filter(_VECTOR_FEATURE.fullmatch, features))),
            nvcc=_output(nvcc, "--version") if (nvcc := _find_nvcc()) else "",
            nvidia_gpus=tuple(re.findall(r"^GPU \d+: (.+?)(?: \(UUID.*)?$", _output("nvidia-smi", "-L"), re.MULTILINE)),
        )


@dataclass(frozen=True)
class Recipe:
    """All that makes one wheel differ from another."""

    requirement: str
    backend: str
    cmake_args: str
    # The CPU features without which the wheel crashes.
    features: tuple[str, ...]
    environment: tuple[str, ...]

    @property
    def key(self) -> str:
        return f"{self.backend}-{hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()[:16]}"


def choose_backend(backend: str, user_args: str, machine: Machine) -> tuple[str, str]:
    """The backend that `backend` means here, and the reason, for the user."""
    if backend != "auto":
        if backend not in BACKENDS:
            raise BuildError(f"BACKEND={backend} is not known. Use auto, {', '.join(BACKENDS)}.")
        return backend, f"BACKEND={backend}"
    switches = dict(re.findall(r"-D ?(\w+)(?::BOOL)?=(\w+)", user_args.upper()))
    for name, switch in BACKENDS.items():
        if switches.get(switch) in ("ON", "1", "TRUE", "YES"):
            return name, "CMAKE_ARGS asks for it"
    if BACKENDS["cuda"] in switches:
        return "cpu", "CMAKE_ARGS turns CUDA off"
    if machine.system == "Darwin":
        return "metal", "this is a Mac"
    if machine.nvcc and machine.nvidia_gpus:
        return "cuda", f"found nvcc and {machine.nvidia_gpus[0]}"
    if machine.nvcc:
        return "cpu", "found nvcc, but no working NVIDIA driver and card; BACKEND=cuda builds for one anyway"
    if machine.nvidia_gpus:
        return "cpu", f"found {machine.nvidia_gpus[0]}, but no nvcc; install the CUDA toolkit to use it"
    return "cpu", "found no NVIDIA card; BACKEND=vulkan or hip builds for other cards"


def make_recipe(requirement: str, backend: str, cpu_target: str, user_args: str, machine: Machine) -> Recipe:
    if cpu_target not in CPU_TARGETS:
        raise BuildError(f"CPU_TARGET={cpu_target} is not known. Use {' or '.join(CPU_TARGETS)}.")
    args = [*_SHORT_BUILD_ARGS, *([f"-D{BACKENDS[backend]}=ON"] if BACKENDS[backend] else [])]
    environment = [machine.system, machine.architecture, machine.libc]
    environment += [f"{name}={os.environ[name]}" for name in _COMPILER_VARIABLES if os.environ.get(name)]
    if backend == "cuda":
        environment.append(machine.nvcc)
    if cpu_target == "native":
        args.append("-DGGML_NATIVE=ON")
        features = machine.features
        environment += [machine.cpu, *(machine.nvidia_gpus if backend == "cuda" else ())]
    else:
        sets = _PORTABLE.get(machine.architecture, {})
        args += ["-DGGML_NATIVE=OFF", *(f"-DGGML_{switch}" for switch in sets)]
        features = tuple(feature for needed in sets.values() for feature in needed.split())
    # CMake takes the last value of a switch, so the user's own go last.
    return Recipe(requirement, backend, " ".join([*args, user_args]).strip(), features, tuple(environment))


def pinned_requirement(constraints: Path) -> str:
    return next(line for line in constraints.read_text().splitlines() if line.startswith("llama-cpp-python=="))


def wheel_for(recipe: Recipe, python: str) -> Path:
    """Builds with the pip of `python`, unless the user's cache has this recipe's wheel."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "forerun" / "wheels" / recipe.key
    if wheel := next(folder.glob("*.whl"), None):
        return wheel
    _check_tools(recipe.backend)
    folder.mkdir(parents=True, exist_ok=True)
    print("Compiling llama.cpp. This takes some minutes, once.", file=sys.stderr, flush=True)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    variables = {"CMAKE_BUILD_PARALLEL_LEVEL": str(cores), **os.environ, **_SHORT_BUILD_VARIABLES}
    variables["CMAKE_ARGS"] = recipe.cmake_args
    if recipe.backend == "cuda" and (nvcc := _find_nvcc()):
        variables["CUDACXX"] = nvcc
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        # pip's own cache ignores CMAKE_ARGS, and would hand back the wheel of another backend.
        options = ["--no-cache-dir", "--no-deps", "--no-binary", "llama-cpp-python", "--wheel-dir", scratch]
        command = [python, "-m", "pip", "wheel", *options, recipe.requirement]
        if subprocess.run(command, env=variables, stdout=sys.stderr).returncode != 0:
            raise BuildError(f"llama.cpp did not build for {recipe.backend}. The cause is in the output above.")
        built = next(Path(scratch).glob("*.whl"))
        return built.replace(folder / built.name)


def _check_tools(backend: str) -> None:
    for variable, usual in (("CXX", "c++"), ("CC", "cc")):
        # On a Mac these exist as stubs before the tools do, so only running one tells.
        if not _output(*(os.environ.get(variable) or usual).split(), "--version"):
            raise BuildError(
                "Building llama.cpp needs a C and C++ compiler. Install one and run this again:\n"
                "  Debian, Ubuntu:  sudo apt install build-essential\n"
                "  Fedora:          sudo dnf install gcc-c++\n"
                "  macOS:           xcode-select --install"
            )
    if backend == "cuda" and not _find_nvcc():
        raise BuildError("A CUDA build needs nvcc. Install the CUDA toolkit, or set CUDACXX to its nvcc.")


def _find_nvcc() -> str | None:
    # The toolkit's installer does not put it on PATH.
    places = (os.environ.get("CUDACXX"), "nvcc", f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin/nvcc")
    return next(filter(None, (shutil.which(place) for place in places if place)), None)


def _output(*command: str) -> str:
    """Empty if the command is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""


def _field(cpuinfo: str, names: str) -> str:
    match = re.search(rf"^(?:{names})\s*: (.*)$", cpuinfo, re.MULTILINE)
    return match[1] if match else ""


def main() -> None:
    parser = argparse.ArgumentParser(description="Build the llama-cpp-python wheel, and print its path.")
    parser.add_argument("constraints", type=Path, help="a file that pins llama-cpp-python")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--cpu-target", default="native")
    parser.add_argument("--features", type=Path, help="write the CPU features that the wheel needs to this file")
    arguments = parser.parse_args()
    machine, user_args = Machine.this(), os.environ.get("CMAKE_ARGS", "")
    backend, _ = choose_backend(arguments.backend, user_args, machine)
    recipe = make_recipe(pinned_requirement(arguments.constraints), backend, arguments.cpu_target, user_args, machine)
    print(wheel_for(recipe, sys.executable))
    if arguments.features:
        arguments.features.write_text(" ".join(recipe.features) + "\n")


if __name__ == "__main__":
    try:
        main()
    except BuildError as error:
        sys.exit(str(error))
