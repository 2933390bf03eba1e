"""llama.cpp's own figures for what it allocated, read from its log."""

import re
from collections import Counter

_BUFFER = re.compile(r"(CPU|RPC\d)\S* +(model|KV|RS|compute) buffer size = +([\d.]+) MiB")
_KINDS = {"model": "weights", "KV": "kv", "RS": "recurrent", "compute": "compute"}


def logged_mib(log, place="CPU"):
    """By the memory report's names."""
    sizes = Counter()
    # A context that gets an MTP head replaces its compute buffer later, and logs it again.
    contexts = ["".join(text.split("reserving ...")[:2]) for text in log.split("constructing llama_context")]
    for where, kind, size in _BUFFER.findall("".join(contexts)):
        if where == place:
            sizes[_KINDS[kind]] += float(size)
    return sizes
