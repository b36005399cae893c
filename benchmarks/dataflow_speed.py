"""The time that a tt-lang matmul of 1024x1024x1024 on 64 cores takes to check, time and compute.

    python benchmarks/dataflow_speed.py

It compares with tt-lang-sim's time, so install `tt-lang-sim==1.1.6`, which needs PyTorch.
Exits 1 if a target is missed.
"""

import pathlib
import runpy
import statistics
import time

import jax.numpy as jnp
import numpy as np
import torch
from ttl import sim

import tessella as ts

MOST_SECONDS, MOST_RATIO, SIZE = 10, 1, 1024
KERNELS = runpy.run_path(pathlib.Path(__file__).parent.parent / "tests/ttl_kernels.py")


def seconds(fn):
    start = time.perf_counter()
    fn()
    return time.perf_counter() - start


def main():
    x = np.random.default_rng(0).standard_normal((SIZE, SIZE), np.float32)
    halves, operation = x.astype(jnp.bfloat16), KERNELS["multicast_matmul"](ts.ttl, (8, 8), 4)
    own = ts.ttl.call(operation, halves, "n150")
    checking = seconds(lambda: ts.profile(own)(halves, halves))
    theirs = KERNELS["multicast_matmul"](sim.ttl, (8, 8), 4)
    options = {"dtype": sim.ttnn.bfloat16, "layout": sim.ttnn.TILE_LAYOUT}
    tensors = [sim.ttnn.from_torch(torch.tensor(x), **options) for _ in range(3)]
    calls = lambda: own(halves, halves).block_until_ready(), lambda: theirs(*tensors)
    first, *later = (seconds(calls[0]) / seconds(calls[1]) for _ in range(6))
    ratio = statistics.median(later)
    print(f"timing and checking: {checking:.1f} s (target: at most {MOST_SECONDS})")
    print(f"values: {ratio:.2f} times tt-lang-sim's time (target: at most {MOST_RATIO})")
    print(f"the first call, which compiles: {first:.2f} times")
    return int(checking > MOST_SECONDS or ratio > MOST_RATIO)


if __name__ == "__main__":
    raise SystemExit(main())
