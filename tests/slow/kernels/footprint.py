"""Seconds until ready, and resident memory after one reply, beside llama-server: the least of three starts."""

import argparse
import asyncio
import time
from pathlib import Path

import numpy as np
import psutil

from server.bench.client import connect
from server.bench.launch import Launcher, launch
from server.bench.sides import LLAMA_SERVER, parse_sides


async def start(launcher, side):
    started = time.perf_counter()
    async with launch(launcher, side, context=4096) as server:
        seconds = time.perf_counter() - started
        async with connect(server.url) as endpoint:
            await endpoint.ask({"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 8})
        return seconds, psutil.Process(server.process.pid).memory_info().rss / 2**20


async def main(llama_server, models):
    sides = parse_sides("forerun,llama-server")
    for model in models:
        launcher = Launcher(model, {LLAMA_SERVER: llama_server})
        turns = [[await start(launcher, side) for side in sides] for _ in range(3)]
        for side, (seconds, mib) in zip(sides, np.min(turns, axis=0), strict=True):
            print(f"{model.name} ({model.stat().st_size / 1e9:.2f} GB), {side.name}: {seconds:.1f} s, {mib:.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    asyncio.run(main(**vars(parser.parse_args())))
