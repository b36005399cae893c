"""The compiled forward kernel against flax.linen.LayerNorm, and how its compile time scales.

Timings are interleaved, and only ratios within the run are judged. Exits 1 if a target is missed.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import tessella as ts

SHAPES = [(32, 768), (352, 256), (1024, 1024), (2048, 768), (32, 8192), (4096, 4096)]
SPEED_TARGET = 1.5
GROWING_ROWS = [(256, 1024), (4096, 1024), (65536, 1024)]
GROWING_COLUMNS = [(256, 4096), (256, 16384), (256, 65536)]
FLAT_WITHIN = 1.5


def flax_norm(x: jax.Array, gamma: jax.Array, beta: jax.Array) -> jax.Array:
    return nn.LayerNorm(epsilon=1e-5).apply({"params": {"scale": gamma, "bias": beta}}, x)


def seconds(run: Callable[[], object], calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        jax.block_until_ready(run())
    return time.perf_counter() - start


def speed_ratio(shape: tuple[int, int], rounds: int) -> float:
    random = np.random.default_rng(0)
    args = [jnp.asarray(random.standard_normal(s, np.float32)) for s in (shape, *[shape[-1:]] * 2)]
    ours, theirs = (jax.jit(f).lower(*args).compile() for f in (ts.layer_norm, flax_norm))
    if "callback" in ours.as_text():
        raise SystemExit("the compiled program holds a host callback")
    np.testing.assert_allclose(ours(*args), theirs(*args), atol=1e-4)
    calls = max(2, 4_000_000 // args[0].size)
    run_ours, run_theirs = (functools.partial(f, *args) for f in (ours, theirs))
    return statistics.median(
        seconds(run_ours, calls) / seconds(run_theirs, calls) for _ in range(rounds)
    )


def compile_seconds(shape: tuple[int, int]) -> float:
    """Tracing, lowering and compiling."""
    jax.clear_caches()
    args = [jax.ShapeDtypeStruct(s, jnp.float32) for s in (shape, *[shape[-1:]] * 2)]
    return seconds(lambda: jax.jit(ts.layer_norm).lower(*args).compile())


def compile_ratios(shapes: list[tuple[int, int]]) -> list[float]:
    rounds = [[compile_seconds(shape) for shape in shapes] for _ in range(5)]
    return [statistics.median(times[i] / times[0] for times in rounds) for i in range(len(shapes))]


def show(title: str, shapes: list[tuple[int, int]], ratios: list[float]) -> None:
    print(title)
    for (rows, columns), ratio in zip(shapes, ratios, strict=True):
        print(f"  {rows:>6}x{columns:<6} {ratio:.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="p150")
    parser.add_argument("--rounds", type=int, default=31)
    arguments = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.default_backend()}, simulating {arguments.device}")
    with ts.default_device(arguments.device):
        ratios = [speed_ratio(shape, arguments.rounds) for shape in SHAPES]
        show("Run time, as a ratio to flax.linen.LayerNorm", SHAPES, ratios)
        mean = statistics.geometric_mean(ratios)
        print(f"  geometric mean {mean:.2f} (target: at most {SPEED_TARGET})")
        growth = []
        for shapes in (GROWING_ROWS, GROWING_COLUMNS):
            growth += (ratios := compile_ratios(shapes))
            show("Compile time, as a ratio to the first", shapes, ratios)
    return int(mean > SPEED_TARGET or max(growth) > FLAT_WITHIN)


if __name__ == "__main__":
    raise SystemExit(main())
