"""The time and the memory that writing BERT-Large's port takes, with real values.

    python benchmarks/port_speed.py [BATCH]

The example has 384 tokens, and one sentence unless a batch is given. Most of the time goes to its
expected results, which have the chip's arithmetic. Exits 1 if a target is missed.
"""

import sys
import tempfile
import time

import jax
import models
import numpy as np
from timing import peak_bytes

import tessella as ts

MOST_SECONDS, MOST_WEIGHTS = 60, 3


def main():
    batch, rng = int(*sys.argv[1:] or [1]), np.random.default_rng(0)
    model, inputs = models.Bert(24, 1024), models.sentences(batch)
    shapes = jax.eval_shape(model.init, jax.random.key(0), *inputs)
    weights = jax.tree.map(lambda x: (rng.random(x.shape, np.float32) - 0.5) / 16, shapes)
    example = rng.integers(0, 30522, (batch, 384), np.int32), np.ones((batch, 384), bool)
    offloaded = ts.offload(model.apply, "n150", policy=models.POLICY, optimize=True)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        ts.port(offloaded, folder)(weights, *example)
        seconds = time.perf_counter() - start
    share = peak_bytes() / sum(x.nbytes for x in jax.tree.leaves(weights))
    print(f"{seconds:.1f} s (target: at most {MOST_SECONDS})")
    print(f"peak memory: {share:.2f} times the weights (target: at most {MOST_WEIGHTS})")
    return int(seconds > MOST_SECONDS or share > MOST_WEIGHTS)


if __name__ == "__main__":
    raise SystemExit(main())
