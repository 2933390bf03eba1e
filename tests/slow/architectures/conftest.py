"""llama.cpp's own small model of each architecture, written by its `test-llama-archs` from the pinned source."""

import functools
import subprocess
import tempfile
from pathlib import Path

import gguf
import llama_cpp

from tests.support.llama_source import llama_source


@functools.cache
def fixtures():
    """The folder goes when the process ends."""
    folder = tempfile.TemporaryDirectory(prefix="architectures-")
    source, libraries = llama_source(), Path(llama_cpp.__file__).with_name("lib")
    program = Path(folder.name, "write")
    # It links against the installed llama.cpp, and keeps only what it needs of the `common` library.
    build = [
        *("c++", "-std=c++17", "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections", "-o", program),
        *(f"-I{source / part}" for part in ("include", "ggml/include", "common", "vendor")),
        *(source / part for part in ("tests/test-llama-archs.cpp", "common/log.cpp", "common/common.cpp")),
        *(source / "common/json.cpp", f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama", "-lggml", "-lggml-base"),
    ]
    subprocess.run(build, check=True)
    subprocess.run([program, "--seed", "1", "--out", folder.name], check=True, capture_output=True)
    paths = sorted(Path(folder.name).glob("*.gguf"))
    for path in paths:
        # With norms near 0, the earlier tokens would hardly move a logit, and a wrong state would go unseen.
        for tensor in gguf.GGUFReader(path, "r+").tensors:
            if tensor.name.endswith("norm.weight"):
                tensor.data[...] += 1
    return folder, paths


def pytest_generate_tests(metafunc):
    if "path" in metafunc.fixturenames:
        metafunc.parametrize("path", fixtures()[1], ids=lambda path: path.stem)
