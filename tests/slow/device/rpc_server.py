"""Offers this machine's CPU as a ggml RPC device: `python -m ... BACKEND_LIBRARY HOST:PORT [SPARE_MIB]`.

With SPARE_MIB, allocations beyond that fail, although the device reports all of the machine's memory as free.
"""

import ctypes
import resource
import sys

import psutil

from speculative.llama.ggml import Pointer, bind


def main(library, endpoint, spare_mib=None):
    cpu = Pointer(bind("ggml_backend_dev_by_name", Pointer, ctypes.c_char_p)(b"CPU"))
    start = ctypes.CDLL(library).ggml_backend_rpc_start_server
    if spare_mib:
        limit = psutil.Process().memory_info().vms + (int(spare_mib) << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    one = ctypes.c_size_t(1)
    start(endpoint.encode(), None, one, one, ctypes.byref(cpu))


if __name__ == "__main__":
    main(*sys.argv[1:])
