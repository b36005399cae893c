"""A compiled `tile_map` over 1472 tiles against `jax.vmap` of the same function.

Timings are interleaved, and only ratios within the run are judged. Exits 1 if the target is missed.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from timing import ratios, seconds

import tessella as ts

TILES, TARGET, ROUNDS = range(1472), 1.2, 51
CASES = {
    "scaled add of 1024": (lambda a, b: a + 0.5 * b, (1024,), (1024,)),
    "softmax of 16x128": (jax.nn.softmax, (16, 128)),
    "tanh of a 64x32x32 matmul": (lambda x, w: jnp.tanh(x @ w), (64, 32), (32, 32)),
}


def ratio(f, *shapes):
    plain = [jax.random.normal(jax.random.key(0), (len(TILES), *shape)) for shape in shapes]
    placed = [ts.tile_put_sharded(x, TILES, "bow") for x in plain]
    ours = functools.partial(jax.jit(functools.partial(ts.tile_map, f)), *placed)
    theirs = functools.partial(jax.jit(jax.vmap(f)), *plain)
    np.testing.assert_allclose(ours(), theirs(), atol=1e-5)
    return ratios(ours, [theirs], ROUNDS, functools.partial(seconds, calls=3))[0]


def main():
    found = {name: ratio(*case) for name, case in CASES.items()}
    print(f"JAX {jax.__version__}: tile_map as a ratio to vmap (target: at most {TARGET})")
    print(*(f"  {name:28} {each:.2f}" for name, each in found.items()), sep="\n")
    return int(max(found.values()) > TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
