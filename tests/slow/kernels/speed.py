"""Times each kernel beside ggml's: `make bench-kernels`. Words on the command line choose the lines that have them."""

import argparse
import time
from functools import partial

import numpy as np
from gguf import GGMLQuantizationType as Type

from speculative.fit.machine import usable_cores
from speculative.llama.runtime import installed_kernels
from tests.support.operations import WEIGHT_TYPES, Operations, ggml, random_weights

ROWS = (1, 4, 16, 256)
# Each operation runs over so many bytes of different weights or cells that no cache holds them.
BYTES = 128 << 20
DEEP = 32768
# What ggml packs on x86-64, and so is timed in its own packed form.
REPACKED = (Type.Q4_0, Type.Q4_K, Type.IQ4_NL, Type.MXFP4)
rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape, np.float32)


def product(kind, packed, ops, ours):
    weights = random_weights(rng, kind, (4096, 2048))
    buffer = "CPU" if not packed else "CPU_PANELS" if ours else "CPU_REPACK" if kind in REPACKED else "CPU"
    matrices = [ops.tensor(weights, kind, buffer=buffer) for _ in range(BYTES // weights.nbytes)]
    for rows in ROWS:
        x = ops.tensor(floats(rows, 2048))
        yield [ops.op("mul_mat", matrix, x) for matrix in matrices[: 3 if rows > 16 else None]]


def experts(kind, packed, ops, ours):
    buffer = "CPU" if not packed else "CPU_PANELS" if ours else "CPU_REPACK"
    matrices = ops.tensor(np.tile(random_weights(rng, kind, (512, 2048)), (256, 1, 1)), kind, buffer=buffer)
    for rows in ROWS:
        x = ops.tensor(floats(rows, 1, 2048))
        chosen = [rng.random((rows, 256)).argsort()[:, :8].astype(np.int32) for _ in range(max(1, 32 // rows))]
        yield [ops.op("mul_mat_id", matrices, x, ops.tensor(ids)) for ids in chosen]


def attention(heads, kv_heads, width, kind, depth, ops, _):
    cells, layers = [random_weights(rng, kind, (depth, kv_heads, width)) for _ in range(2)], []
    for _ in range(max(2, BYTES // 2 // cells[0].nbytes)):
        keys, values = (ops.tensor(each, kind) for each in cells)
        ops.show_positions(keys, [np.arange(depth)])
        layers.append([ops.op("permute", each, 0, 2, 1, 3) for each in (keys, values)])
    for rows in ROWS:
        q = ops.op("permute", ops.tensor(floats(rows, heads, width)), 0, 2, 1, 3)
        mask = ops.tensor(np.triu(np.full((rows, depth), -np.inf, np.float16), depth - rows + 1))
        used = layers[: 1 + (depth < DEEP) if rows > 16 else None]
        yield [ops.op("flash_attn_ext", q, k, v, mask, width**-0.5, 0.0, 0.0) for k, v in used]


def delta_net(ops, _):
    state = ops.tensor(floats(1, 16, 128, 128))
    for rows in ROWS:
        q, k, v = (ops.tensor(floats(rows, 16, 128) / 12) for _ in range(3))
        gate, beta = (ops.tensor(sign * rng.random((rows, 16, 1), np.float32)) for sign in (-1, 1))
        yield [ops.op("gated_delta_net", q, k, v, gate, beta, state, 1)]


def convolution(ops, _):
    taps = ops.tensor(floats(6144, 4))
    for rows in ROWS:
        yield [ops.op("ssm_conv", ops.tensor(floats(6144, 3 + rows)), taps)]


CASES = {
    **{f"product {name}": partial(product, Type[name.upper()], True) for name in sorted(WEIGHT_TYPES)},
    "product q4_K, unpacked": partial(product, Type.Q4_K, False),
    "product q8_0, unpacked": partial(product, Type.Q8_0, False),
    "experts q4_K": partial(experts, Type.Q4_K, True),
    "experts q4_K, unpacked": partial(experts, Type.Q4_K, False),
    "attention 32/32 x 64 f16": partial(attention, 32, 32, 64, Type.F16, 2048),
    "attention 24/4 x 256 f16": partial(attention, 24, 4, 256, Type.F16, 2048),
    "attention 32/8 x 128 q8_0": partial(attention, 32, 8, 128, Type.Q8_0, 2048),
    # SmolLM3-3B, Qwen3.5-27B and Qwen3.5-35B-A3B.
    "deep 16/4 x 128 f16": partial(attention, 16, 4, 128, Type.F16, DEEP),
    "deep 24/4 x 256 f16": partial(attention, 24, 4, 256, Type.F16, DEEP),
    "deep 16/2 x 256 f16": partial(attention, 16, 2, 256, Type.F16, DEEP),
    "deep 24/4 x 256 q8_0": partial(attention, 24, 4, 256, Type.Q8_0, DEEP),
    "delta net": delta_net,
    "convolution": convolution,
}


def seconds_each(ops, results):
    started = time.perf_counter()
    for result in results:
        ops.compute(result)
    return (time.perf_counter() - started) / len(results)


def main():
    usable = installed_kernels().instruction_sets
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--kernels", choices=usable, default=usable[-1])
    args = parser.parse_args()
    ggml("cpu_init")
    print(f"Milliseconds with {args.kernels}, and how many times faster that is than ggml; the best of several")
    print(f"{'rows':<28}" + "".join(f"{rows:>16}" for rows in ROWS))
    for name, case in CASES.items():
        if args.words and not any(word in name for word in args.words):
            continue
        with Operations(args.kernels, args.threads) as ours, Operations("ggml", args.threads) as theirs:
            cells = []
            for own, other in zip(case(ours, True), case(theirs, False), strict=True):
                turns, deadline = [], time.monotonic() + 2
                while len(turns) < 12 and (not turns or time.monotonic() < deadline):
                    turns.append((seconds_each(ours, own), seconds_each(theirs, other)))
                fast, slow = np.min(turns, axis=0)
                cells.append(f"{1000 * fast:>9.3f} {slow / fast:>5.2f}x")
            print(f"{name:<28}" + "".join(cells), flush=True)


if __name__ == "__main__":
    main()
