import os
from ctypes import CDLL, c_void_p

import pytest

from speculative.llama.runtime import initialise, installed_kernels


def _builds():
    """Every instruction set that this CPU has, or the special build that `make test-kernels` names."""
    initialise()
    if not (path := os.environ.get("KERNELS_UNDER_TEST")):
        return installed_kernels().instruction_sets
    table = CDLL(path).forerun_kernels
    table.restype = c_void_p
    installed_kernels().tables["special"] = table()
    return ("special",)


@pytest.fixture(scope="session", params=_builds())
def kernels(request):
    return request.param
