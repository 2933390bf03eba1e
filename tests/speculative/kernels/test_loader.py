"""A library that does not match the installed ggml is never loaded."""

import ctypes
import platform
import sys
from pathlib import Path

import llama_cpp
import pytest

from speculative.kernels import loader
from speculative.llama.runtime import installed_kernels

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="they are not built here"
)
GGML = llama_cpp.llama_cpp._lib


@pytest.fixture
def opens_nothing(monkeypatch):
    installed_kernels()
    monkeypatch.setattr(loader, "CDLL", pytest.fail)


def test_every_instruction_set_of_this_cpu_is_usable():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx2": "avx2", "avx-vnni": "avx_vnni", "avx512": "avx512bw", "avx512-vnni": "avx512_vnni"}
    assert installed_kernels().instruction_sets == tuple(name for name, flag in needs.items() if flag in flags)


@pytest.mark.usefixtures("opens_nothing")
@pytest.mark.parametrize(
    ("expectation", "value", "reason"),
    [
        ("BINDINGS", "0.3.1", "need llama-cpp-python 0.3.1"),
        ("_OPS", {28: "MUL_MAT_ID"}, "laid out differently"),
        ("_TENSOR_OVERHEAD", 400, "laid out differently"),
    ],
)
def test_another_ggml_gets_no_kernels(monkeypatch, expectation, value, reason):
    monkeypatch.setattr(loader, expectation, value)
    installed = loader.install(GGML, llama_cpp.__version__)
    assert not installed.instruction_sets
    assert reason in installed.why_none


@pytest.mark.usefixtures("opens_nothing")
def test_a_ggml_that_hides_its_cpu_backend_gets_no_kernels():
    assert "does not export" in loader.install(ctypes.CDLL("libm.so.6"), llama_cpp.__version__).why_none
