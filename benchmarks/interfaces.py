"""How long each feature takes through each interface, for finding the worst gap.

    python benchmarks/interfaces.py [SEED]

Shapes are drawn from the seed, one small and one large. Each op is set beside the same function in
plain jitted JAX. It needs the `torch` extra, and has no targets.
"""

import functools
import pathlib
import runpy
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import torch
from timing import seconds

import tessella as ts
from tessella import rows

KERNELS = runpy.run_path(pathlib.Path(__file__).parent.parent / "tests/ttl_kernels.py")
POLICY = ts.Policy(weights=ts.bfloat8_b, activations=jnp.bfloat16)
COMMAND = "import sys; from tessella.cli import main; sys.exit(main())"
TARGET = """
import jax, jax.numpy as jnp

def target():
    return lambda w, x: jax.nn.gelu(x @ w["w"]), ({"w": jnp.eye(256)}, jnp.eye(256)[:64])
"""


@rows.kernel
def row_softmax(x):
    powers = rows.exp(x - rows.max(x))
    return powers / rows.sum(powers)


def gradient(norm):
    return jax.grad(lambda x, g: norm(x, g, g).astype(jnp.float32).sum(), (0, 1))


def ops(random, most_rows, dtype):
    """Yields each op's name, Tessella's function, JAX's, and the arguments."""

    def drawn(*shape):
        return jnp.asarray(random.standard_normal(shape, np.float32), dtype)

    height, width = int(random.integers(most_rows // 2, most_rows)), int(random.integers(300, 1500))
    x, g, w = drawn(height, width), drawn(width), drawn(width, 500)
    heads, image, window = (
        drawn(1, height, 4, 64),
        drawn(1, height // 8, 32, 32),
        drawn(3, 3, 32, 32),
    )
    yield "layer_norm", ts.layer_norm, ts.reference.layer_norm, (x, g, g)
    yield "its gradient", gradient(ts.layer_norm), gradient(ts.reference.layer_norm), (x, g)
    yield "a row kernel", row_softmax, jax.nn.softmax, (x,)
    yield "softmax", ts.softmax, jax.nn.softmax, (x,)
    yield "matmul", ts.matmul, jnp.matmul, (x, w)
    yield "attention", ts.attention, jax.nn.dot_product_attention, (heads,) * 3
    yield "conv2d", ts.conv2d, ts.reference.conv2d, (image, window)


def least_ms(fn, args):
    """Returns the first call's, and the least of a few more."""
    first, *later = (1e3 * seconds(functools.partial(fn, *args)) for _ in range(5))
    return first, min(later)


def print_ops(random):
    print(f"{'in ms':42}{'first':>9}{'eager':>9}{'jitted':>9}{'JAX':>9}")
    for most_rows in (64, 2048):
        for dtype in ("float32", "bfloat16"):
            for name, ours, plain, args in ops(random, most_rows, dtype):
                jitted = (least_ms(jax.jit(fn), args)[1] for fn in (ours, plain))
                times = "".join(f"{each:9.2f}" for each in (*least_ms(ours, args), *jitted))
                print(f"{name:13}{dtype:9}{args[0].shape!s:20}{times}", flush=True)


def print_tools(random, folder):
    print(f"\n{'in seconds':42}{'first':>9}{'again':>9}")

    def timed(name, run):
        print(f"{name:42}{seconds(run):9.2f}{seconds(run):9.2f}", flush=True)

    for layers, tokens in ((1, int(random.integers(10, 40))), (6, int(random.integers(150, 300)))):
        layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
        module = torch.nn.TransformerEncoder(layer, layers, enable_nested_tensor=False).eval()
        x, size = random.standard_normal((1, tokens, 256), np.float32), f"{layers}x{tokens}x256"
        timed(f"from_torch {size}", lambda: ts.from_torch(module, x)[1])  # noqa: B023
        fn, weights = ts.from_torch(module, x)
        offloaded = ts.offload(fn, "n150", policy=POLICY, optimize=True)
        tools = {
            "the chip's values": offloaded,
            "profile": ts.profile(offloaded),
            "compare": ts.compare(offloaded),
            "tune": ts.tune(fn, "n150", 0.999, progress=False),
            "port": ts.port(offloaded, folder / size),
        }
        for name, tool in tools.items():
            timed(f"{name} {size}", functools.partial(tool, weights, x))
    for side in (256, 1024):
        x = jnp.ones((side, side), jnp.bfloat16)
        call = ts.ttl.call(KERNELS["multicast_matmul"](ts.ttl, (8, 8), 4), x, "n150")
        timed(f"a tt-lang matmul {side}", functools.partial(call, x, x))
    (folder / "model.py").write_text(TARGET)
    port = "port model.py:target --policy activations=bfloat16 -o port"
    for words in ("devices", "norm", "profile model.py:target", "tune model.py:target", port):
        command = [sys.executable, "-c", COMMAND, *words.split()]
        run = functools.partial(
            subprocess.run, command, cwd=folder, check=True, capture_output=True
        )
        timed(f"tessella {words.split()[0]}", run)


def main():
    random = np.random.default_rng(int(*sys.argv[1:]))
    print_ops(random)
    with tempfile.TemporaryDirectory() as folder:
        print_tools(random, pathlib.Path(folder))


if __name__ == "__main__":
    main()
